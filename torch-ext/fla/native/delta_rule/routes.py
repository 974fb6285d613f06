"""Which route takes a call, and the few things that every route can be asked to do."""

from dataclasses import replace

from torch import Tensor

from ..routing import choose
from . import derived, torch_route, triton_route, upstream_route
from .call import Call, Inputs, Pool, Result, sequence_count
from .checks import check_boundaries

_RECURRENT = {
    "triton": triton_route.unsupported,
    "upstream": upstream_route.unsupported,
    "torch": torch_route.unsupported,
}
_CHUNKED = {"gluon": triton_route.gluon_unsupported, **_RECURRENT}
_OTHERS = {"upstream": upstream_route.forward, "torch": torch_route.forward}


def pick(call: Call, backend: str) -> str:
    x = call.x
    if x.cu_seqlens is not None and x.cu_seqlens.is_cpu:
        check_boundaries(call.op, "cu_seqlens", x.cu_seqlens.tolist(), x.q.shape[1])
    route = choose(call.op, backend, _RECURRENT if call.recurrent else _CHUNKED, call)
    return route if x.q.shape[1] and sequence_count(x) else "torch"


def _on(route: str, call: Call) -> Call:
    return call._replace(options=replace(call.options, gluon=True)) if route == "gluon" else call


def forward(route: str, call: Call) -> Result:
    """Differentiable, unless the call is recurrent."""
    return _OTHERS[route](call) if route in _OTHERS else triton_route.forward(_on(route, call))


def backward(route: str, call: Call, d_o: Tensor, d_final: Tensor | None) -> Inputs:
    if route in _OTHERS:
        return derived.backward(_OTHERS[route], call, d_o, d_final)
    return triton_route.backward(_on(route, call), d_o, d_final)


def maps(route: str, call: Call) -> tuple[Tensor, Tensor]:
    return derived.maps(_OTHERS[route], call) if route in _OTHERS else triton_route.maps(_on(route, call))


def state_gradient(route: str, call: Call, d_o: Tensor) -> Tensor:
    if route in _OTHERS:
        return derived.state_gradient(_OTHERS[route], call, d_o)
    return triton_route.state_gradient(_on(route, call), d_o)


def update(route: str, call: Call, pool: Pool) -> Tensor:
    if route in _OTHERS:
        return derived.update(_OTHERS[route], call, pool)
    from .decode import Decoder

    return Decoder(call, pool)(call.x, pool)[0]
