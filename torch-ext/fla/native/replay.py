"""Repeating a function's allocations and launches, without running the function.

Choosing tiles and building arguments takes longer than a short call runs on the GPU. It depends only on the tensors'
shapes, strides, dtypes, devices and alignment, so the second call with one such signature is recorded, and later ones
replay it.

The function must allocate with `empty`, declare views with `view_of` and start kernels with `launch`. If it uses any
other tensor than its own arguments and those, such as a copy, it is never replayed.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .driver_call import DriverCall, driver_call
from .launch import Launched, arguments, ready, thread

Tensors = Sequence[Tensor | None]
Filler = Callable[[Sequence[Any], Tensors], Any]  # an argument, from what stands for each tensor and the tensors

MAX_SIGNATURES = 256
MAX_PLACEMENTS = 1024
_driver_calls: dict[Hashable, list[DriverCall] | None] = {}  # by replay, stream and addresses; None if seen only once


class _Allocated(NamedTuple):
    tensor: Tensor
    zeros: bool


class _Viewed(NamedTuple):
    base: Tensor
    view: Tensor


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None, zeros: bool = False) -> Tensor:
    """A new tensor on `like`'s device, by default of its dtype."""
    tensor = (like.new_zeros if zeros else like.new_empty)(shape, dtype=dtype)
    if thread.notes is not None:
        thread.notes.append(_Allocated(tensor, zeros))
    return tensor


def view_of(base: Tensor, view: Tensor) -> Tensor:
    """Returns `view`, which a kernel may then take as a pointer."""
    if thread.notes is not None:
        thread.notes.append(_Viewed(base, view))
    return view


def _tensors_in(arg: Any) -> list[Tensor]:
    if isinstance(arg, tuple):
        return [tensor for item in arg for tensor in _tensors_in(item)]
    return [arg] if isinstance(arg, Tensor) else [arg.base] if hasattr(arg, "block_shape") else []


def _filler(arg: Any, places: dict[int, int]) -> Filler:
    """For an argument that holds tensors. It keeps none of them alive."""
    if isinstance(arg, Tensor):
        place = places[id(arg)]
        return lambda handles, _: handles[place]
    if isinstance(arg, tuple):
        fillers = [(n, _filler(item, places)) for n, item in enumerate(arg) if _tensors_in(item)]
        constant, make = [None if _tensors_in(item) else item for item in arg], getattr(arg, "_make", tuple)

        def fill_tuple(handles: Sequence[Any], tensors: Tensors) -> Any:
            items = constant.copy()
            for n, fill in fillers:
                items[n] = fill(handles, tensors)
            return make(items)

        return fill_tuple
    kind, fields, place = type(arg), {**vars(arg), "base": None}, places[id(arg.base)]

    def fill_descriptor(_: Sequence[Any], tensors: Tensors) -> Any:
        descriptor = object.__new__(kind)
        vars(descriptor).update(fields, base=tensors[place])
        return descriptor

    return fill_descriptor


def _allocation(like: Tensor, zeros: bool) -> Callable[[], Tensor]:
    return functools.partial(torch.zeros if zeros else torch.empty, like.shape, dtype=like.dtype, device=like.device)


class _Launches:
    """Starts the recorded kernels on other tensors."""

    def __init__(self, launches: list[Launched], views: list[_Viewed], places: dict[int, int]) -> None:
        # Each one's base and offset. An empty tensor's address is always 0.
        self.views = [(places[id(b)], v.data_ptr() - b.data_ptr() if v.numel() else None) for b, v in views]
        self.steps = [(launched._replace(args=()), _filler(launched.args, places)) for launched in launches]
        self.device, self.compiled = launches[0].device, launches[0].compiled is not None

    def __call__(self, tensors: Tensors) -> None:
        if not self.compiled:
            for launched, fill in self.steps:
                launched.kernel[launched.grid](*fill(tensors, tensors), **launched.constants)
            return
        stream = torch._C._cuda_getCurrentRawStream(self.device.index)
        addresses: list[Any] = [tensor if tensor is None else tensor.data_ptr() for tensor in tensors]
        key = self, stream, *addresses
        calls = _driver_calls.get(key)
        if calls is None:
            for place, offset in self.views:
                addresses.append(0 if offset is None else addresses[place] + offset)
            calls = [
                (known[0].run, arguments(known, stream, launched.grid, fill(addresses, tensors)))
                for launched, fill in self.steps
                if (known := launched.compiled)
            ]
            if key in _driver_calls:  # the allocator has come back to these addresses, as it does in a loop
                direct = [call for run, args in calls if (call := driver_call(run, args))]
                if len(direct) == len(calls):
                    calls = _driver_calls[key] = direct
            else:
                if len(_driver_calls) >= MAX_PLACEMENTS:
                    _driver_calls.clear()
                _driver_calls[key] = None
        for function, args in calls:
            function(*args)


def _replay_of(inputs: Tensors, notes: list[Any], results: Tensors) -> Callable[[Tensors], Tensors] | None:
    launches = [note for note in notes if isinstance(note, Launched)]
    allocated = [note for note in notes if isinstance(note, _Allocated)]
    views = [note for note in notes if isinstance(note, _Viewed)]
    if not launches or (views and launches[0].compiled is None):  # the interpreter takes no addresses
        return None
    known = [*inputs, *(tensor for tensor, _ in allocated), *(view for _, view in views)]
    places = {id(tensor): place for place, tensor in enumerate(known) if tensor is not None}
    used = _tensors_in((*results, *(launched.args for launched in launches), *views))
    if any(id(tensor) not in places for tensor in used):
        return None
    allocations, start = [_allocation(*note) for note in allocated], _Launches(launches, views, places)
    returned = [None if result is None else places[id(result)] for result in results]

    def replay(inputs: Tensors) -> Tensors:
        tensors = [*inputs, *[allocate() for allocate in allocations]]
        start(tensors)
        return [None if place is None else tensors[place] for place in returned]

    return replay


_NEW, _SEEN_ONCE = object(), object()
_replays: dict[Hashable, Any] = {}  # None where the function cannot be replayed


def replayed(function: Callable[..., Tensors], tensors: Tensors, *settings: Hashable) -> Tensors:
    """`function(tensors, *settings)`. The first tensor is not None, and the kernels run on its device."""
    assert tensors[0] is not None
    traits = [t if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15) for t in tensors]
    key = function, *settings, *traits
    replay = _replays.get(key, _NEW)
    if replay is _NEW:
        if len(_replays) >= MAX_SIGNATURES:
            _replays.clear()
        _replays[key] = _SEEN_ONCE
    elif replay is _SEEN_ONCE:
        # One tensor may be given twice now, and two the next time.
        distinct = [tensor if tensor is None else tensor.detach() for tensor in tensors]
        notes: list[Any] = []
        thread.notes = notes
        try:
            results = function(distinct, *settings)
        finally:
            thread.notes = None
        _replays[key] = _replay_of(distinct, notes, results)
        return results
    elif replay is not None and ready(tensors[0].device):
        return replay(tensors)  # type: ignore[no-any-return]
    return function(tensors, *settings)
