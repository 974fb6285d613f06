"""Runs a kernel's partitions of warps one at a time. Each gets as far ahead of the others as its waits allow."""

import threading
from concurrent.futures import ThreadPoolExecutor


class Turns:
    def __init__(self):
        self.current, self.running, self.stuck = 0, [0], 0
        self.changed = threading.Condition()

    def _pass_on(self):
        self.current = next((n for n in self.running if n > self.current), min(self.running, default=0))
        self.changed.notify_all()

    def wait_until(self, holds):
        me, self.stuck = self.current, 0
        while not holds():
            self.stuck += 1
            assert self.stuck <= len(self.running), "deadlock"
            with self.changed:
                self._pass_on()
                self.changed.wait_for(lambda: self.current == me)
        self.stuck = 0

    def run(self, partitions):
        errors = []

        def take_turns(me):
            with self.changed:
                self.changed.wait_for(lambda: self.current == me)
                try:
                    partitions[me]()
                except Exception as error:
                    errors.append(error)
                self.running.remove(me)
                self.stuck = 0
                self._pass_on()

        self.running = list(range(len(partitions)))
        with ThreadPoolExecutor(len(partitions)) as pool:
            list(pool.map(take_turns, range(len(partitions))))
        self.running = [0]
        if errors:
            raise errors[0]
