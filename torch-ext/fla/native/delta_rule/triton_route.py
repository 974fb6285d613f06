"""Our own kernels, which are imported only when they run.

The "gluon" route is the "triton" route with `Options.gluon` set: Hopper's kernels then take the stages they can.
"""

from typing import Any

import torch
from torch import Tensor

from ..eager import needs_grad
from ..hardware import triton_unsupported
from .call import Call, Inputs, Result
from .chunk import support

MAX_DECODE_KEY_SIZE = 512


def unsupported(call: Call) -> str | None:
    x = call.x
    if not call.recurrent:
        return support.unsupported(x, call.options, call.hardware)
    if x.k.shape[3] > MAX_DECODE_KEY_SIZE:
        return f"needs K of at most {MAX_DECODE_KEY_SIZE}, got {x.k.shape[3]}"
    return triton_unsupported(call.hardware, x.q.dtype)


def gluon_unsupported(call: Call) -> str | None:
    return support.sm90_unsupported(call.x, call.options, call.hardware)


def backward(call: Call, d_o: Tensor, d_final: Tensor | None) -> Inputs:
    from .chunk.backward import backward

    return backward(call.x, call.options, call.hardware, d_o, d_final)


def maps(call: Call) -> tuple[Tensor, Tensor]:
    from .chunk.forward import maps

    return maps(call.x, call.options, call.hardware)


def state_gradient(call: Call, d_o: Tensor) -> Tensor:
    from .chunk.backward import state_gradient

    return state_gradient(call.x, call.options, call.hardware, d_o)


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *x: Tensor | None) -> tuple[Tensor | None, ...]:
        from .chunk.forward import forward, worth_keeping

        result, kept = forward(call.x, call.options, call.hardware, keep=worth_keeping(call.x, call.options))
        ctx.options, ctx.hardware = call.options, call.hardware
        ctx.save_for_backward(*x, *kept)
        ctx.set_materialize_grads(False)
        return tuple(result)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_o: Tensor | None, d_final: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        from .chunk.backward import backward

        saved, count = ctx.saved_tensors, len(Inputs._fields)
        x, kept = Inputs(*saved[:count]), saved[count:]
        if d_o is None:
            d_o = torch.zeros_like(x.v)
        return None, *backward(x, ctx.options, ctx.hardware, d_o, d_final, kept)


def forward(call: Call) -> Result:
    if call.recurrent:
        from .decode import Decoder

        return Result(*Decoder(call)(call.x))
    if needs_grad(*call.x):
        return Result(*_Chunked.apply(call, *call.x))
    from .chunk.forward import forward

    return forward(call.x, call.options, call.hardware)[0]
