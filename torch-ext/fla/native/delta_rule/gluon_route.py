"""GDN's fused forward for Hopper. Its gradients are the Triton route's."""

from .call import Call, Result
from .chunk import support
from .triton_route import differentiable


def unsupported(call: Call) -> str | None:
    if call.recurrent:
        return "serves only the chunk ops"
    return support.sm90_unsupported(call.x, call.options, call.hardware)


def _run(call: Call) -> Result:
    from .chunk.sm90 import forward

    return Result(*forward(call.x, call.options, call.hardware))


def forward(call: Call) -> Result:
    return differentiable(_run, call)
