"""An update on our kernels. The decode kernel takes the short sequences, and hands the long ones over."""

import dataclasses

import torch
from torch import Tensor

from ..runtime.pool import delivered, is_ready_for_output
from . import decode
from .call import DeltaCall, UpdateCall, may_be_long, plain_call, sequence_count
from .chunk import pipeline, support
from .chunk.common.pool import FIELDS


def _for_chunks(call: UpdateCall) -> DeltaCall | None:
    """The call that the chunked kernels get, or None if the decode kernel takes every sequence."""
    if not may_be_long(call.inputs):
        return None
    pool, options = call.inputs.state, call.options
    (_, _, height, width), (_, head, down, across) = pool.shape, pool.stride()
    if (down, across) == (1, height):  # It is the transpose of a pool in the other layout.
        options = options._replace(state_v_first=not options.state_v_first)
    elif (down, across) != (width, 1):
        return None
    chunked = dataclasses.replace(plain_call(call), options=options)
    return None if head != height * width or support.unsupported(chunked) else chunked


def update(call: UpdateCall) -> tuple[Tensor | None]:
    x, chunked, handover = call.inputs, _for_chunks(call), None
    o = x.out if x.out is not None and is_ready_for_output(x.out, x.v) else x.v.new_empty(x.v.shape)
    if chunked is not None:
        handover = o.new_empty((sequence_count(x.plain) * FIELDS.value,), dtype=torch.int32)
    decode.update(call, o, handover)
    if chunked is not None and handover is not None:
        pipeline.in_place(chunked, handover, o)
    return delivered(o, x.out)
