"""The delta rule's three ops and their routes. The "gluon" route is the "triton" route with a card's own kernel set."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..runtime import hardware
from ..runtime.checks import Checks
from ..runtime.op import Op, lazily
from ..runtime.routing import Route, takes_anything
from . import gathered, torch_route, upstream_route
from .call import (
    DeltaCall,
    Inputs,
    Options,
    UpdateCall,
    UpdateInputs,
    empty_results,
    may_be_long,
    plain_call,
    sequence_count,
)
from .checks import check, check_update
from .chunk import support

MOST_DECODE_KEY_SIZE = 512


def decode_unsupported(call: DeltaCall | UpdateCall) -> str | None:
    q = call.inputs.q
    if q.shape[3] > MOST_DECODE_KEY_SIZE:
        return f"needs K of at most {MOST_DECODE_KEY_SIZE}, got {q.shape[3]}"
    return hardware.triton_unsupported(call.hardware, q.dtype)


def _gluon_update_unsupported(call: UpdateCall) -> str | None:
    if not may_be_long(call.inputs):
        return "has kernels only for prompts, and these sequences are short"
    return support.gluon_unsupported(plain_call(call))


def _pipeline(name: str) -> Callable[..., Any]:
    return lazily(__package__, ".chunk.pipeline", name)


def _check_bounds(call: DeltaCall) -> None:
    Checks(call.options.function).bounds_on_host(call.inputs.cu_seqlens, call.inputs.q.shape[1])


def _op(name: str, routes: Sequence[Route], **settings: Any) -> Op:
    defaults: dict[str, Any] = {
        "inputs_type": Inputs,
        "check": check,
        "empty_results": empty_results,
        "result_count": 3,
    }
    return Op(
        name,
        options_type=Options,
        routes=routes,
        check_values=_check_bounds,
        option_types=lambda options: type(options.scale),
        is_trivial=lambda call: call.inputs.q.shape[1] == 0 or sequence_count(call.inputs) == 0,
        **defaults | settings,
    )


_STAGES = _pipeline("forward"), _pipeline("backward"), _pipeline("forward_saving")
_TORCH = Route("torch", takes_anything, torch_route.forward)

CHUNKED = _op(
    "delta_rule",
    routes=(
        Route("gluon", support.gluon_unsupported, *_STAGES),
        Route("triton", support.unsupported, *_STAGES),
        Route("upstream", upstream_route.chunked_unsupported, upstream_route.chunked),
        _TORCH,
    ),
)
RECURRENT = _op(
    "delta_rule_recurrent",
    routes=(
        Route("triton", decode_unsupported, lazily(__package__, ".decode", "recurrent")),
        Route("upstream", upstream_route.unsupported, upstream_route.recurrent),
        _TORCH,
    ),
    with_gradients=CHUNKED,
)
_IN_PLACE = lazily(__package__, ".serving", "update")
UPDATE = _op(
    "delta_rule_update",
    routes=(
        Route("gluon", _gluon_update_unsupported, _IN_PLACE),
        Route("triton", decode_unsupported, _IN_PLACE),
        Route(
            "upstream",
            lambda call: upstream_route.unsupported(plain_call(call)),
            functools.partial(gathered.update, upstream_route.for_any_length),
        ),
        Route("torch", takes_anything, functools.partial(gathered.update, torch_route.forward)),
    ),
    inputs_type=UpdateInputs,
    check=check_update,
    empty_results=lambda x, _: [x.v.new_empty(x.v.shape) if x.out is None else None],
    result_count=1,
    writes=("state", "out"),
)
