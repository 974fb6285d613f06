"""Repeating a function's allocations and launches, without running the function.

Choosing tiles and building arguments takes longer than a short call runs on the GPU. It depends only on the tensors'
shapes, strides, dtypes and alignment, so the second call with one such signature is recorded, and later ones replay it.

The function must allocate with `empty` and start kernels with `launch`. If it uses any other tensor than its own
arguments and those, such as a copy or a view, it is never replayed.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .launch import Launched, ready, start, thread

Tensors = Sequence[Tensor | None]
Filler = Callable[[Sequence[Any], Tensors], Any]  # an argument, from what stands for each tensor and the tensors
Step = Callable[[list[Any], list[Tensor | None]], None]

MAX_SIGNATURES = 256


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None, zeros: bool = False) -> Tensor:
    """A new tensor on `like`'s device, by default of its dtype."""
    tensor = (like.new_zeros if zeros else like.new_empty)(shape, dtype=dtype)
    if thread.notes is not None:
        thread.notes.append((tensor, zeros))
    return tensor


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


def _allocation(note: tuple[Tensor, bool], handle: Callable[[Tensor], Any]) -> Step:
    like, zeros = note
    allocate, shape, dtype, device = torch.zeros if zeros else torch.empty, like.shape, like.dtype, like.device

    def step(handles: list[Any], tensors: list[Tensor | None]) -> None:
        tensor = allocate(shape, dtype=dtype, device=device)
        tensors.append(tensor)
        handles.append(handle(tensor))

    return step


def _launch(launched: Launched, places: dict[int, int]) -> Step:
    kernel, device, grid, args, constants, compiled = launched
    fill = _filler(args, places)
    if compiled is None:
        return lambda handles, tensors: kernel[grid](*fill(handles, tensors), **constants)
    return lambda handles, tensors: start(compiled, device, grid, fill(handles, tensors))


def _replay_of(inputs: Tensors, notes: list[Any], results: Tensors) -> Callable[[Tensors], Tensors] | None:
    launches = [note for note in notes if isinstance(note, Launched)]
    known = [*inputs, *(note[0] for note in notes if not isinstance(note, Launched))]
    places = {id(tensor): place for place, tensor in enumerate(known) if tensor is not None}
    used = _tensors_in((*results, *(launched.args for launched in launches)))
    if not launches or any(id(tensor) not in places for tensor in used):
        return None
    handle = Tensor.data_ptr if launches[0].compiled else lambda tensor: tensor
    steps = [_launch(note, places) if isinstance(note, Launched) else _allocation(note, handle) for note in notes]
    returned = [None if result is None else places[id(result)] for result in results]

    def replay(inputs: Tensors) -> Tensors:
        tensors = list(inputs)
        handles = [tensor if tensor is None else handle(tensor) for tensor in inputs]
        for step in steps:
            step(handles, tensors)
        return [None if place is None else tensors[place] for place in returned]

    return replay


_NEW, _SEEN_ONCE = object(), object()
_replays: dict[Hashable, Any] = {}  # None where the function cannot be replayed


def replayed(function: Callable[..., Tensors], tensors: Tensors, *settings: Hashable) -> Tensors:
    """`function(tensors, *settings)`. The first tensor is not None, and all are on its device."""
    assert tensors[0] is not None
    device = tensors[0].device
    traits = [t if t is None else (t.shape, t.stride(), t.dtype, t.data_ptr() & 15) for t in tensors]
    key = function, device, *settings, *traits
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
    elif replay is not None and ready(device):
        return replay(tensors)  # type: ignore[no-any-return]
    return function(tensors, *settings)
