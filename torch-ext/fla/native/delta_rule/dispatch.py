"""From a public function to a route: directly in plain eager mode, and through a custom op under a tracer."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..eager import is_plain_eager, needs_grad
from ..hardware import describe
from . import context_parallel, custom_ops, routes
from .call import Call, Inputs, Options, Pool, Result, sequence_count
from .checks import Keywords, check_boundaries, checked, host_boundaries, is_autocast
from .cp_context import CPContext

MAX_DECODERS = 1024
_decoders: dict[tuple[Any, ...], Any] = {}  # by call signature: the checks passed, and this `Decoder` takes it


def _like_values(o: Tensor, v: Tensor) -> Tensor:
    """The output has the type in which v came, though the call may have run in q's wider one."""
    return o if o.dtype == v.dtype or is_autocast(v) else o.to(v.dtype)


def _forward(given: Keywords, x: Inputs, options: Options, recurrent: bool) -> Result:
    if not is_plain_eager(*x):
        return custom_ops.forward(given.op, x, options, recurrent, given.backend)
    call = Call(given.op, x, options, describe(x.q.device), recurrent)
    return routes.forward(routes.pick(call, given.backend), call)


def chunked(
    x: Inputs,
    given: Keywords,
    cu_seqlens_cpu: Tensor | None,
    cp_context: CPContext | None,
    use_graph: bool,
    max_num_seqs: int | None,
) -> tuple[Any, ...]:
    op, v = given.op, x.v
    if cp_context is not None:
        if not isinstance(cp_context, CPContext):
            raise ValueError(f"{op}: cp_context must come from build_cp_context, got {type(cp_context).__name__}")
        if use_graph:
            raise ValueError(f"{op}: use_graph=True cannot be used with cp_context")
        x, cu_seqlens_cpu = Inputs(*x[:-1], cp_context.cu_seqlens), cp_context.cu_seqlens_cpu
    x, options = checked(x, given)
    if use_graph and x.cu_seqlens is not None and max_num_seqs is not None and max_num_seqs != sequence_count(x):
        raise ValueError(f"{op}: cu_seqlens must hold max_num_seqs={max_num_seqs} sequences, got {sequence_count(x)}")
    if options.return_intermediate_states and needs_grad(*x):
        raise ValueError(f"{op}: return_intermediate_states=True gives no gradients; call it under torch.no_grad()")

    if cp_context is None:
        o, final, states = _forward(given, x, options, recurrent=False)
    else:
        run = context_parallel.forward
        run = torch.compiler.disable(run) if torch.compiler.is_compiling() else run
        o, final, states = run(op, x, options, given.backend, cp_context)
    o = _like_values(o, v)
    if states is None:
        return o, final
    if x.cu_seqlens is not None and not use_graph:
        bounds = host_boundaries(op, x.cu_seqlens, cu_seqlens_cpu)
        states = states[:, : sum(-((start - end) // options.chunk_size) for start, end in pairwise(bounds))]
    return o, final, states


def _decode(x: Inputs, given: Keywords, pool: Pool | None) -> tuple[Tensor, Tensor | None]:
    """A plain eager call with no gradients. A step runs for microseconds, so a signature is checked only once."""
    tensors = x if pool is None else x + pool
    key = (given, *[t if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in tensors])
    try:
        decoder = _decoders.get(key)
    except TypeError:  # an option that cannot be hashed, which the checks will name
        decoder = None
    if decoder is not None:
        if x.cu_seqlens is not None and x.cu_seqlens.is_cpu:
            check_boundaries(given.op, "cu_seqlens", x.cu_seqlens.tolist(), x.q.shape[1])
        return decoder(x, pool)  # type: ignore[no-any-return]

    uncast = x
    x, options = checked(x, given, pool)
    call = Call(given.op, x, options, describe(x.q.device), recurrent=True)
    route = routes.pick(call, given.backend)
    if route != "triton":
        return routes.forward(route, call)[:2] if pool is None else (routes.update(route, call, pool), None)
    from .decode import Decoder

    decoder = Decoder(call, pool)
    if uncast.q.dtype == uncast.k.dtype == uncast.v.dtype:
        if len(_decoders) >= MAX_DECODERS:
            _decoders.clear()
        _decoders[key] = decoder
    return decoder(x, pool)


def recurrent(x: Inputs, given: Keywords) -> tuple[Tensor, Tensor | None]:
    if is_plain_eager(*x) and not needs_grad(*x):
        o, final = _decode(x, given, None)
    else:
        o, final, _ = _forward(given, *checked(x, given), recurrent=not needs_grad(*x))
    return _like_values(o, x.v), final


def update(x: Inputs, given: Keywords, pool: Pool) -> Tensor:
    if is_plain_eager(*x, *pool) and not needs_grad(*x):
        return _like_values(_decode(x, given, pool)[0], x.v)
    v, (x, options) = x.v, checked(x, given, pool)
    if needs_grad(*x):
        raise ValueError(f"{given.op}: an update in place gives no gradients; call it under torch.no_grad()")
    return _like_values(custom_ops.update(given.op, x, options, pool, given.backend), v)
