"""Stands in for the GPU's driver, in a process of `targets.compile_elsewhere`. The tensors are on the CPU."""

import contextlib
import functools
from typing import NamedTuple
from unittest import mock

import torch
from fla_bundle.native.runtime import compat, launch


class Launch(NamedTuple):
    name: str
    specialisation: str  # What Triton tells its compilations apart by.
    grid: tuple
    arguments: list  # An address stands as the number of its allocation, and an offset.


class StandInDriver(contextlib.ExitStack):
    def __enter__(self):
        self.programs, self.launches, self.went_through_triton = {}, [], False
        self.enter_context(mock.patch.object(launch, "start", self._start))
        self.enter_context(mock.patch.object(compat, "launcher_of", lambda compiled: compiled))
        self.enter_context(mock.patch.object(compat, "cuda_getters", lambda: (lambda: None, lambda index: 0)))
        self.enter_context(mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: False))
        self.enter_context(mock.patch.object(torch.Tensor, "data_ptr", lambda tensor: self._address(tensor)))
        self._storages = []
        return self

    def _address(self, tensor):
        """A made-up one, aligned like the real one, that no other storage gets while this step runs."""
        storage = tensor.untyped_storage()
        if not any(storage is known for known in self._storages):
            self._storages.append(storage)
        place = next(n for n, known in enumerate(self._storages) if known is storage)
        return (place + 1 << 48) + tensor.storage_offset() * tensor.itemsize

    def launches_of(self, step):
        self.launches, self._storages, self.went_through_triton, numbers = [], [], False, {}
        step()

        def plain(arg):
            if isinstance(arg, (tuple, list)):
                return [plain(item) for item in arg]
            if type(arg) is int and arg >> 48:
                return numbers.setdefault(arg >> 48, len(numbers)), arg % 2**48
            return repr(arg)

        return [launch._replace(arguments=plain(launch.arguments)) for launch in self.launches]

    def _start(self, kernel, device, grid, args, constants):
        binder = kernel.device_caches["stand-in"][-1]
        _, specialisation, options = binder(*map(launch._for_triton, args), **constants)
        note = functools.partial(self._note, kernel.__name__, f"{specialisation} {options}")
        if grid[0]:
            self.went_through_triton = True
            tail = [constants[name] for name in kernel.arg_names[len(args) :]]
            note(*(*grid, 1, 1)[:3], 0, [*(item for arg in args for item in self._lowered(arg)), *tail])
        encoding = compat.TmaEncoding(lambda *given: given, ())
        return compat.Launcher(note, (), takes_a_list=True, encodings=[encoding] * len(args))

    def _lowered(self, arg):
        if isinstance(arg, launch.Descriptor):
            return [(arg.base.data_ptr(), arg.shape, arg.strides, 0), *arg.shape, *arg.strides]
        if isinstance(arg, tuple):
            return [[lowered for item in arg for lowered in self._lowered(item)]]
        return [arg.data_ptr() if torch.is_tensor(arg) else arg]

    def _note(self, name, specialisation, x, y, z, stream, arguments):
        self.launches.append(Launch(name, specialisation, (x, y, z), arguments))
