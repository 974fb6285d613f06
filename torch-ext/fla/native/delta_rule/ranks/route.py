"""One rank's share of a call.

The sequences that stay on the rank are an ordinary call. Each other one is a piece of its own, which waits for the
exchange after its summary.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...context import CPContext, check_context
from ...runtime import hardware
from ...runtime.autograd import differentiable, gradients
from ...runtime.checks import Checks
from ...runtime.eager import needs_grad
from ...runtime.op import lazily
from ...runtime.replay import run_kernels
from ...runtime.routing import Call, Route, choose, takes_anything
from .. import derived, torch_route
from ..call import DeltaCall, Inputs, Options, Result
from ..checks import check, check_qkv
from ..ops import CHUNKED
from . import exchange

_STAGES = {
    name: lazily(__package__, "..chunk.crossing", name)
    for name in ("begin", "finish", "prepare", "begin_backward", "replay", "finish_backward")
}
_ROUTES = [
    replace(route, unsupported=lambda _: "does not take a cp_context") if route.name == "upstream" else route
    for route in CHUNKED.routes
]


class _Piece(NamedTuple):
    """Some of this rank's sequences. If one comes from the slot before, or goes on in the next, it is alone."""

    call: DeltaCall
    tokens: slice
    part: int
    enters: bool
    leaves: bool

    @property
    def crosses(self) -> bool:
        return self.enters or self.leaves

    def in_layout(self, states: Tensor) -> Tensor:
        """Its own of [HV, parts, K, V], as its call has states."""
        state = states[None, :, self.part]
        return state.mT if self.call.options.state_v_first else state

    def starting_from(self, entering: Tensor) -> "_Piece":
        inputs = self.call.inputs._replace(initial_state=self.in_layout(entering) if self.enters else None)
        return self._replace(call=replace(self.call, inputs=inputs))

    def run(self, stage: str, *tensors: Tensor | None) -> Any:
        return run_kernels(_STAGES[stage], self.call, *tensors)


def _pieces(call: DeltaCall, context: CPContext) -> Iterator[_Piece]:
    """In the order of their tokens."""
    bounds = context.cu_seqlens_cpu.tolist()
    for n, part in enumerate(context.parts):
        enters, leaves = (context.tokens_before(slot) > 0 for slot in (part.slot, part.slot + 1))
        cuts = sorted({part.first, part.first + enters, part.last + 1 - leaves, part.last + 1})
        for first, end in itertools.pairwise(cuts):
            tokens = slice(bounds[first], bounds[end])
            ends = enters and first == part.first, leaves and end > part.last
            q, k, v, g, beta = (tensor[:, tokens] for tensor in call.inputs.by_token)
            cu_seqlens = None if any(ends) else context.cu_seqlens[first : end + 1] - bounds[first]
            inputs = call.inputs._replace(q=q, k=k, v=v, g=g, beta=beta, cu_seqlens=cu_seqlens)
            yield _Piece(replace(call, inputs=inputs), tokens, n, *ends)


def _new_entries(call: DeltaCall, context: CPContext, width: int) -> Tensor:
    """[HV, parts, K, width] of zeros."""
    x = call.inputs
    shape = x.v.shape[2], len(context.parts), x.k.shape[3], width
    return x.v.new_zeros(shape, dtype=torch.promote_types(x.v.dtype, torch.float32))


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), 1)


@functools.cache
def _partner(main: torch.cuda.Stream) -> Any:
    """It always starts by waiting for `main`, so neither can be given memory that the other still uses."""
    return torch.cuda.Stream(main.device, priority=-1)  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def _beside(device: torch.device, waits: contextlib.ExitStack) -> Iterator[None]:
    """On a GPU, the work started within this runs beside whatever follows, until `waits` is closed."""
    if device.type != "cuda":
        yield
        return
    main = torch.cuda.current_stream(device)
    side = _partner(main)
    side.wait_stream(main)
    waits.callback(main.wait_stream, side)
    with torch.cuda.stream(side):
        yield


def _forward(local: Route, context: CPContext, call: DeltaCall) -> tuple[Result, tuple[Tensor | None, ...]]:
    """It saves the entering states, the M of the heads that this rank owns, and as much for each piece that crosses."""
    K, (HV, V), pieces = call.inputs.k.shape[3], call.inputs.v.shape[2:], list(_pieces(call, context))
    mine, begun = _new_entries(call, context, V + K), {}
    for n, piece in enumerate(pieces):
        if piece.crosses and local.has_kernels:
            constant, matrix, *begun[n] = piece.run("begin")
        elif piece.leaves:
            constant, matrix = derived.maps(torch_route.forward, piece.call)
        if piece.leaves:
            mine[:, piece.part, :, :V] = constant[0]
        if piece.leaves and piece.enters:
            mine[:, piece.part, :, V:] = matrix[0]

    outputs, saved = {}, []
    with contextlib.ExitStack() as waits:
        with _beside(mine.device, waits):
            constants, maps = exchange.to_owners(context, mine).split([V, K], -1)
            entering = exchange.from_owners(context, exchange.chain(call, context, constants, maps), HV)
        for n, piece in enumerate(pieces):
            if local.has_kernels and not piece.crosses:
                outputs[n] = run_kernels(local.forward, piece.call)[0]
    for n, piece in enumerate(pieces):
        if n in begun:
            outputs[n], *kept = piece.starting_from(entering).run("finish", *begun[n])
            saved += kept
        elif n not in outputs:
            outputs[n] = local.forward(piece.starting_from(entering).call).o
    return Result(_joined([outputs[n] for n in sorted(outputs)]), None, None), (entering, maps, *saved)


def _backward(local: Route, context: CPContext, call: DeltaCall, d_o: Tensor, _: None, __: None, *saved: Any) -> Inputs:
    (HV, V), (entering, maps, *saved_by_pieces) = call.inputs.v.shape[2:], saved
    pieces = [piece.starting_from(entering) for piece in _pieces(call, context)]
    crossing = [n for n, piece in enumerate(pieces) if piece.crosses and local.has_kernels]
    size = len(saved_by_pieces) // max(len(crossing), 1)
    kept = {n: pieces[n].run("prepare", *saved_by_pieces[size * i : size * (i + 1)]) for i, n in enumerate(crossing)}

    found, summaries, replays = {}, {}, {}
    with contextlib.ExitStack() as waits:
        with _beside(d_o.device, waits):
            mine = _new_entries(call, context, V)
            for n, piece in enumerate(pieces):
                if n in kept:
                    own, summaries[n] = piece.run("begin_backward", d_o[:, piece.tokens], *kept[n])
                elif piece.enters:
                    own = derived.state_gradient(torch_route.forward, piece.call, d_o[:, piece.tokens])
                if piece.enters:
                    mine[:, piece.part] = own[0]
            chained = exchange.chain(call, context, exchange.to_owners(context, mine), maps, reverse=True)
            leaving = exchange.from_owners(context, chained, HV)
        for n, piece in enumerate(pieces):
            if n in kept:
                replays[n] = piece.run("replay", *kept[n])
            elif not piece.crosses:
                found[n] = gradients(local, piece.call, (d_o[:, piece.tokens], None, None))
    for n, piece in enumerate(pieces):
        slopes = d_o[:, piece.tokens], piece.in_layout(leaving) if piece.leaves else None
        if n in kept:
            found[n] = piece.run("finish_backward", *slopes, summaries[n], *replays.pop(n), *kept[n])
        elif piece.crosses:
            with_state = replace(piece.call, options=call.options._replace(output_final_state=True))
            found[n] = gradients(local, with_state, (*slopes, None))

    by_input = list(zip(*(found[n] for n in sorted(found)), strict=True))
    q, k, v, g, beta = map(_joined, by_input[:5])
    A_log, dt_bias = (None if shares[0] is None else sum(shares[1:], shares[0]) for shares in by_input[5:7])
    return Inputs(q, k, v, g, beta, A_log, dt_bias)


def forward(x: Inputs, options: Options, context: CPContext) -> Result:
    """Whatever can be refused is refused before the first collective."""
    checks, wants_gradients = Checks(options.function), needs_grad(*x)
    check_qkv(checks, x.q, x.k, x.v)
    check_context(checks, context, "q", x.q.shape[1])
    if x.initial_state is not None:
        checks.fail("initial_state cannot be used with cp_context")
    if options.output_final_state:
        checks.fail("output_final_state=True cannot be used with cp_context")
    x, options = check(x._replace(cu_seqlens=context.cu_seqlens), options, wants_gradients)
    call = Call(x, options, hardware.describe(x.q.device), wants_gradients)
    local = choose(_ROUTES, call)
    stages = (functools.partial(stage, local, context) for stage in (_backward, _forward))
    route = Route("context parallel", takes_anything, local.forward, *stages)
    return Result(*differentiable(route, replace(call, route=local.name)))
