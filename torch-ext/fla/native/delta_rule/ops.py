"""The delta rule's three ops and their routes. The "gluon" route is the "triton" route with a card's own kernel set."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..runtime import hardware
from ..runtime.checks import Checks
from ..runtime.op import Op, lazily
from ..runtime.routing import Route, takes_anything
from . import derived, torch_route, upstream_route
from .call import DeltaCall, Inputs, Options, empty_results, sequence_count
from .checks import check, check_update
from .chunk import support

MOST_DECODE_KEY_SIZE = 512


def _decode_unsupported(call: DeltaCall) -> str | None:
    q = call.inputs.q
    if q.shape[3] > MOST_DECODE_KEY_SIZE:
        return f"needs K of at most {MOST_DECODE_KEY_SIZE}, got {q.shape[3]}"
    return hardware.triton_unsupported(call.hardware, q.dtype)


def chunk_pipeline(name: str) -> Callable[..., Any]:
    return lazily(__package__, ".chunk.pipeline", name)


def _check_bounds(call: DeltaCall) -> None:
    Checks(call.options.function).bounds_on_host(call.inputs.cu_seqlens, call.inputs.q.shape[1])


def _op(name: str, routes: Sequence[Route], **settings: Any) -> Op:
    defaults: dict[str, Any] = {"check": check, "empty_results": empty_results, "result_count": 3}
    return Op(
        name,
        Inputs,
        Options,
        routes=routes,
        check_values=_check_bounds,
        option_types=lambda options: type(options.scale),
        is_trivial=lambda call: call.inputs.q.shape[1] == 0 or sequence_count(call.inputs) == 0,
        **defaults | settings,
    )


_STAGES = chunk_pipeline("forward"), chunk_pipeline("backward"), chunk_pipeline("forward_saving")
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
        Route("triton", _decode_unsupported, lazily(__package__, ".decode", "recurrent")),
        Route("upstream", upstream_route.unsupported, upstream_route.recurrent),
        _TORCH,
    ),
    with_gradients=CHUNKED,
)
UPDATE = _op(
    "delta_rule_update",
    routes=(
        Route("triton", _decode_unsupported, lazily(__package__, ".decode", "update")),
        Route("upstream", upstream_route.unsupported, functools.partial(derived.update, upstream_route.recurrent)),
        Route("torch", takes_anything, functools.partial(derived.update, torch_route.forward)),
    ),
    check=check_update,
    empty_results=lambda x, _: [x.v.new_empty(x.v.shape)],
    result_count=1,
    writes="initial_state",
)
