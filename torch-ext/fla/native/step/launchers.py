"""The step in two launches: the convolution's, and the decode kernel's with the gates and the norm in it."""

from typing import Any

from ..conv.launchers import update_into
from ..delta_rule import decode
from ..delta_rule.call import may_be_long
from ..runtime.routing import Call
from ..runtime.tracing import untraced
from .call import StepCall, convolution_of, head_sizes, recurrence_of
from .composed import in_turn


def step(call: StepCall) -> Any:
    x, options = call.inputs, call.options
    convolved, (HV, K, V) = x.x.new_empty(x.x.shape), head_sizes(x, options)
    recurrence = Call(*recurrence_of(x, options, convolved), call.hardware)
    if may_be_long(recurrence.inputs) or not decode.holds_a_head(int(K), int(V)):
        return untraced(in_turn, x, options)
    o = x.x.new_empty((*x.x.shape[:2], HV * V))
    norm = decode.GatedNorm(x.z, x.norm_weight.contiguous(), options.eps, options.norm_activation)
    update_into(Call(*convolution_of(x, options), call.hardware), convolved)
    decode.update(recurrence, o, norm=norm)
    return (o,)
