"""GDN's forward on Hopper as one Gluon kernel: T and W go from a producer to the scan through shared memory.

One program serves a sequence and a value head with three warp groups. The producer loads a chunk and prepares it, while
two consumers scan the chunk before it, each with half of the state's value channels. Device memory sees only the inputs
and the outputs. It takes unit keys in 16 bits, and heads of 128 channels.
"""

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ...hardware import Hardware
from ...launch import launch
from ..activations import write_strength
from ..call import Inputs, Options
from .plan import make_plan
from .scan import dense_where_needed
from .steps import activate_gate
from .tokens import axis_strides, first_row, strided

_SQUARE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))  # a [64, 64] accumulator
_STATE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
_ROWS = gl.constexpr(gl.SliceLayout(1, _SQUARE.value))
_COLUMNS = gl.constexpr(gl.SliceLayout(0, _SQUARE.value))
_TOKENS = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))  # every warp has all 64, so a scan needs no barrier
_MATRIX = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_TILE = gl.NVMMASharedLayout(128, 16, rank=4)
_STAGES = gl.constexpr(3)  # of q and k: one loading, one being prepared, one being scanned
# Their names changed after Triton 3.6.
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@gluon.jit
def _product(a, b, DTYPE: gl.constexpr = gl.float32, is_async: gl.constexpr = False):
    """[64, 64]. `b` is in shared memory, and `a` there too or in registers."""
    if isinstance(a, gl.tensor):
        a = gl.convert_layout(a, gl.DotOperandLayout(0, _SQUARE, 2), assert_trivial=True)
    return warpgroup_mma(a, b, gl.zeros([64, 64], DTYPE, _SQUARE), use_acc=False, is_async=is_async)


@gluon.jit
def _publish():
    """Makes the warp group's stores to shared memory visible to the tensor cores and the copy engine."""
    fence_async_shared()
    tl.debug_barrier()


@gluon.jit
def _pair_levels():
    """For each entry above the diagonal, the level at which its row and column part; 6 on the diagonal, -1 below."""
    row, column = gl.arange(0, 64, _ROWS)[:, None], gl.arange(0, 64, _COLUMNS)[None, :]
    exponent = ((row ^ column).to(gl.float32).to(gl.int32, bitcast=True) >> 23) - 127
    return gl.where(column > row, exponent, gl.where(column == row, 6, -1)).to(gl.float16)


@gluon.jit
def _keep(x, levels, COMPARISON: gl.constexpr, level: gl.constexpr):
    """`x` where its level compares with `level`, and 0 elsewhere. Two entries an instruction; `gl.where` takes five."""
    return gl.inline_asm_elementwise(
        "{ .reg .b32 mask; set." + COMPARISON + ".u32.f16x2 mask, $2, $3; and.b32 $0, $1, mask; }",
        "=r,r,r,r",
        [x, levels, gl.full_like(levels, level)],
        gl.float16,
        is_pure=True,
        pack=2,
    )


@gluon.jit
def _diagonal(matrix):
    return gl.sum(gl.where(gl.arange(0, 64, _ROWS)[:, None] == gl.arange(0, 64, _COLUMNS)[None, :], matrix, 0.0), 1)


@gluon.jit
def _load_keys(Q, K, keys, loaded, batch, h, chunk, wanted):
    stage = chunk % _STAGES
    mbarrier.expect(loaded.index(stage), 2 * 64 * 128 * 2, pred=wanted)
    _tma_load(K, [batch, 64 * chunk, h, 0], loaded.index(stage), keys.index(2 * stage), pred=wanted)
    _tma_load(Q, [batch, 64 * chunk, h, 0], loaded.index(stage), keys.index(2 * stage + 1), pred=wanted)


@gluon.jit
def _load_gates(G, Beta, batch, hv, chunk, T):
    o_token, at = gl.arange(0, 64, _TOKENS), (batch, 64 * chunk, 0)
    real = o_token < T - 64 * chunk
    g = gl.load(first_row(G, at, hv) + o_token * G[3], real, 0.0)
    return g, gl.load(first_row(Beta, at, hv) + o_token * Beta[3], real, 0.0)


@gluon.jit
def _add(a, b):
    return a + b


@gluon.jit
def _invert(levels, corners, a_shared, inverses):
    """T^T without the gate, by `prepare`'s merges. `a_shared` holds -(A beta)^T, and `corners` its level 0.

    T is block-diagonal before each merge, so masking T a keeps just the entries that join two blocks."""
    inverse = corners + _keep(gl.full_like(levels, 1), levels, "eq", 6)
    for level in gl.static_range(1, 6):
        inverses[level % 2].store(inverse)
        _publish()
        joined = _keep(_product(inverse, a_shared, gl.float16), levels, "eq", level)
        joined = gl.convert_layout(joined, gl.DotOperandLayout(0, _SQUARE, 2), assert_trivial=True)
        inverse = warpgroup_mma(joined, inverses[level % 2], inverse)
    return inverse


@gluon.jit
def _produce(Q, K, V, G, ALog, DtBias, Beta, shared, barriers, T, scale, HEADS: gl.constexpr, ACT: gl.constexpr):
    keys, values, triangles, scales = shared
    loaded, ready, done = barriers
    batch, hv, chunks = gl.program_id(0) // HEADS.HV, gl.program_id(0) % HEADS.HV, gl.cdiv(T, 64)
    h = hv // (HEADS.HV // HEADS.H)
    _load_keys(Q, K, keys, loaded, batch, h, 0, True)
    a_shared = gl.allocate_shared_memory(gl.float16, [64, 64], _MATRIX)
    p_shared = gl.allocate_shared_memory(gl.float16, [64, 64], _MATRIX)
    inverses = (
        gl.allocate_shared_memory(gl.float16, [64, 64], _MATRIX),
        gl.allocate_shared_memory(gl.float16, [64, 64], _MATRIX),
    )
    gates = gl.allocate_shared_memory(gl.float32, [64], _VECTOR)
    betas = gl.allocate_shared_memory(gl.float32, [64], _VECTOR)
    k_norms = gl.allocate_shared_memory(gl.float32, [64], _VECTOR)
    q_norms = gl.allocate_shared_memory(gl.float32, [64], _VECTOR)
    rate, bias = 1.0, 0.0
    if ALog is not None:
        rate = gl.exp(gl.load(ALog + hv).to(gl.float32))
    if DtBias is not None:
        bias = gl.load(DtBias + hv).to(gl.float32)
    # Read again for each chunk. From registers, every mask would be hoisted out of the loop, and spill.
    pair_levels = gl.allocate_shared_memory(gl.float16, [64, 64], _MATRIX, _pair_levels())
    g_next, beta_next = _load_gates(G, Beta, batch, hv, 0, T)
    for chunk in range(chunks):
        stage, slot = chunk % _STAGES, chunk % 2
        # The chunk before the last is scanned: its q and k may go, and its slot for v, the triangles and the scales.
        mbarrier.wait(done.index(slot), (chunk // 2 & 1) ^ 1)
        mbarrier.wait(loaded.index(stage), chunk // _STAGES & 1)
        k, q = keys.index(2 * stage).reshape([64, 128]), keys.index(2 * stage + 1).reshape([64, 128])
        qq = _product(q, q.permute((1, 0)), is_async=True)
        kk = _product(k, k.permute((1, 0)), is_async=True)
        _load_keys(Q, K, keys, loaded, batch, h, chunk + 1, chunk + 1 < chunks)
        mbarrier.expect(ready.index(slot), 64 * 128 * 2)
        for half in gl.static_range(2):
            v = values.index(2 * slot + half)
            _tma_load(V, [batch, 64 * chunk, hv, 64 * half], ready.index(slot), v)

        real = gl.arange(0, 64, _TOKENS) < T - 64 * chunk
        gate = gl.associative_scan(activate_gate((g_next.to(gl.float32), rate, bias, real), ACT), 0, _add)
        total = gl.sum(gl.where(gl.arange(0, 64, _TOKENS) == 63, gate, 0.0), 0)
        gates.store(gate)
        betas.store(gl.where(real, write_strength(beta_next.to(gl.float32), ACT.beta_sigmoid), 0.0))
        g_next, beta_next = _load_gates(G, Beta, batch, hv, chunk + 1, T)

        qq, kk = warpgroup_mma_wait(0, (qq, kk))
        q_norm = gl.rsqrt(_diagonal(qq) + 1e-6)
        kq = _product(k, q.permute((1, 0)), is_async=True)
        k_norm = gl.rsqrt(_diagonal(kk) + 1e-6)
        q_norms.store(q_norm)
        k_norms.store(k_norm)
        writer = (k_norm * betas.load(_ROWS))[:, None]
        a = (kk * -writer * k_norms.load(_COLUMNS)[None, :]).to(gl.float16)
        a_shared.store(a)
        levels = pair_levels.load(_SQUARE)
        corners = _keep(a, levels, "eq", 0)
        p = warpgroup_mma_wait(0, (kq,)) * writer * q_norms.load(_COLUMNS)[None, :]
        p_shared.store(_keep(p.to(gl.float16), levels, "ge", 0))

        inverse = _invert(levels, corners, a_shared, inverses)
        mixer = _product(inverse, p_shared, is_async=True)
        gate_rows = gates.load(_ROWS)
        tail = (k_norms.load(_COLUMNS) * betas.load(_COLUMNS))[None, :] * gl.exp2(total - gate_rows)[:, None]
        triangles.index(2 * slot).store((inverse * tail).to(triangles.dtype))
        # The zeros below the diagonal must stay zeros, so their decay only has to be finite.
        decay = gl.exp2(gl.minimum(gates.load(_COLUMNS)[None, :] - gate_rows[:, None], 120.0))
        triangles.index(2 * slot + 1).store((warpgroup_mma_wait(0, (mixer,)) * scale * decay).to(triangles.dtype))
        scales.index(3 * slot).store(gl.exp2(gate_rows) * k_norm)
        scales.index(3 * slot + 1).store(gl.exp2(gate_rows) * q_norm * scale)
        scales.index(3 * slot + 2).store(gl.full_like(gate_rows, gl.exp2(total)))
        _publish()
        mbarrier.arrive(ready.index(slot))


@gluon.jit
def _state(States, half, V_FIRST: gl.constexpr):
    o_value = 64 * half + gl.arange(0, 64, gl.SliceLayout(1, _STATE))[:, None]
    o_key = gl.arange(0, 128, gl.SliceLayout(0, _STATE))[None, :]
    return (
        States
        + gl.program_id(0).to(gl.int64) * (128 * 128)
        + o_value * (128 if V_FIRST else 1)
        + o_key * (1 if V_FIRST else 128)
    )


@gluon.jit
def _consume(O, Start, End, shared, barriers, T, has_start, has_end, half, HEADS: gl.constexpr, V_FIRST: gl.constexpr):
    keys, values, triangles, scales = shared
    loaded, ready, done = barriers
    batch, hv = gl.program_id(0) // HEADS.HV, gl.program_id(0) % HEADS.HV
    output = gl.allocate_shared_memory(O.dtype, [1, 64, 1, 64], O.layout)
    s = gl.zeros([64, 128], gl.float32, _STATE)
    if has_start:
        s = gl.load(_state(Start, half, V_FIRST))
    for chunk in range(gl.cdiv(T, 64)):
        stage, slot = chunk % _STAGES, chunk % 2
        s_low = s.to(O.dtype)
        mbarrier.wait(loaded.index(stage), chunk // _STAGES & 1)
        k, q = keys.index(2 * stage).reshape([64, 128]), keys.index(2 * stage + 1).reshape([64, 128])
        x = _product(s_low, k.permute((1, 0)))
        mbarrier.wait(ready.index(slot), chunk // 2 & 1)
        v = values.index(2 * slot + half).reshape([64, 64]).permute((1, 0)).load(_SQUARE)
        x = (v - x * scales.index(3 * slot).load(_COLUMNS)[None, :]).to(O.dtype)
        x = gl.convert_layout(x, gl.DotOperandLayout(0, _SQUARE, 2), assert_trivial=True)
        o = _product(s_low, q.permute((1, 0))) * scales.index(3 * slot + 1).load(_COLUMNS)[None, :]
        o = warpgroup_mma(x, triangles.index(2 * slot + 1), o, is_async=True)
        z = _product(x, triangles.index(2 * slot), is_async=True)
        s *= scales.index(3 * slot + 2).load(gl.SliceLayout(1, _STATE))[:, None]
        o, z = warpgroup_mma_wait(0, (o, z))
        z = gl.convert_layout(z.to(O.dtype), gl.DotOperandLayout(0, _STATE, 2), assert_trivial=True)
        update = warpgroup_mma(z, k, s, is_async=True)
        tma.store_wait(0)
        tl.debug_barrier()
        output.reshape([64, 64]).permute((1, 0)).store(o.to(O.dtype))
        s = warpgroup_mma_wait(0, (update,))
        _publish()
        mbarrier.arrive(done.index(slot))
        _tma_store(O, [batch, 64 * chunk, hv, 64 * half], output)
    if has_end:
        gl.store(_state(End, half, V_FIRST), s)
    tma.store_wait(0)


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit(do_not_specialize=["T", "has_start", "has_end"])
def gdn_forward_sm90(
    Q,
    K,
    V,
    O,
    G,
    ALog,
    DtBias,
    Beta,
    Start,
    End,
    T,
    scale,
    has_start,
    has_end,
    HEADS: gl.constexpr,
    ACT: gl.constexpr,
    V_FIRST: gl.constexpr,
):
    shared = (
        gl.allocate_shared_memory(K.dtype, [2 * _STAGES, 1, 64, 1, 128], K.layout),  # k, q
        gl.allocate_shared_memory(K.dtype, [4, 1, 64, 1, 64], V.layout),  # two slots of v's halves
        gl.allocate_shared_memory(K.dtype, [4, 64, 64], _MATRIX),  # of T^T with the tail scale, and W^T
        gl.allocate_shared_memory(gl.float32, [6, 64], _VECTOR),  # of k's scale, q's scale and the decay
    )
    # q and k have landed; v has, and the producer is through; both consumers are.
    barriers = _barriers(_STAGES, 1), _barriers(2, 2), _barriers(2, 2)
    _publish()
    gl.warp_specialize(
        [
            (_produce, (Q, K, V, G, ALog, DtBias, Beta, shared, barriers, T, scale, HEADS, ACT)),
            (_consume, (O, Start, End, shared, barriers, T, has_start, has_end, gl.constexpr(0), HEADS, V_FIRST)),
            (_consume, (O, Start, End, shared, barriers, T, has_start, has_end, gl.constexpr(1), HEADS, V_FIRST)),
        ],
        [4, 4],
        [176, 176],
    )


def _tiles(x: torch.Tensor, width: int) -> TensorDescriptor:
    return TensorDescriptor(x, x.shape, (*axis_strides(x), 1), [1, 64, 1, width], _TILE)


def forward(x: Inputs, options: Options, hardware: Hardware) -> tuple[torch.Tensor, torch.Tensor | None, None]:
    x = dense_where_needed(x, options)
    plan, (B, T, HV, _) = make_plan(x, options, hardware), x.v.shape
    o = x.v.new_empty(x.v.shape)
    final = o.new_empty((B if options.output_final_state else 0, HV, 128, 128), dtype=torch.float32)
    launch(
        gdn_forward_sm90,
        o.device,
        (B * HV,),
        _tiles(x.q, 128),
        _tiles(x.k, 128),
        _tiles(x.v, 64),
        _tiles(o, 64),
        strided(x.g),
        x.A_log,
        x.dt_bias,
        strided(x.beta),
        final if x.initial_state is None else x.initial_state,
        final,
        T,
        float(options.scale),
        int(x.initial_state is not None),
        int(options.output_final_state),
        HEADS=plan.heads,
        ACT=plan.activations,
        V_FIRST=options.state_v_first,
        num_warps=4,
        maxnreg=168,
    )
    return o, final if options.output_final_state else None, None
