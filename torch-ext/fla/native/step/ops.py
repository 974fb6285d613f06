"""The step's routes."""

from ..conv.ops import update_unsupported
from ..delta_rule.ops import decode_unsupported
from ..runtime.checks import Checks
from ..runtime.op import Op, lazily
from ..runtime.routing import Call, Route, takes_anything
from .call import Inputs, Options, StepCall, check, convolution_of, recurrence_of
from .composed import in_turn


def _unsupported(call: StepCall) -> str | None:
    x, options = call.inputs, call.options
    reason = update_unsupported(Call(*convolution_of(x, options), call.hardware))
    return reason or decode_unsupported(Call(*recurrence_of(x, options, x.x), call.hardware))


STEP = Op(
    "block_step",
    Inputs,
    Options,
    check,
    routes=(
        Route("triton", _unsupported, lazily(__package__, ".launchers", "step")),
        Route("torch", takes_anything, lambda call: in_turn(call.inputs, call.options)),
    ),
    empty_results=lambda x, _: [x.x.new_empty((*x.z.shape[:2], x.z.shape[2] * x.z.shape[3]))],
    writes=("conv_state", "state"),
    check_values=lambda call: Checks(call.options.function).bounds_on_host(
        call.inputs.cu_seqlens, call.inputs.x.shape[1]
    ),
    is_trivial=lambda call: call.inputs.x.numel() == 0,
)
