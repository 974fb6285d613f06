"""KDA's `prepare` for unit keys.

The levels below 16 tokens stay within tiles of that many, so each warp takes one tile through them in its registers,
with no barrier. Only the top two levels multiply whole chunks.

A thread loads 8 adjacent channels, and a product gives it 2 in every 8. As any order of the channels will do, the
kernel renames them, and so q, k and the results never pass through shared memory.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ....device.hopper import fence_and_sync, to_shared
from ....device.wgmma import as_left_operand, mask_columns, product, to_16_bits, to_float32, tokens_before, tokens_from
from ..common import levels, records
from ..common.places import CHUNK, find_chunk
from ..common.steps import BETA_GAIN, activate_gate, gate_parameters, inverse_norm, load_beta, with_gain
from ..common.tokens import first_row
from .copies import HALF_HEAD, HEAD
from .square import (
    ROWS,
    SQUARE,
    TILES,
    as_tiles,
    in_a_tile,
    on_the_diagonal,
    store_triangle,
    substitute,
    times,
    times_transpose,
)

_RECORDS_AHEAD = gl.constexpr(160)
_LEFT = gl.constexpr(gl.DotOperandLayout(0, SQUARE.value, 2))


def _linear(registers: list[list[int]], lanes: list[list[int]]) -> gl.constexpr:
    """Of [64, 64], with 16 rows for each warp."""
    return gl.constexpr(gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, 64]))


_MEMORY = _linear([[0, 1], [0, 2], [0, 4], [8, 0], [0, 32]], [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]])
_RIGHT = _linear([[1, 0], [8, 0], [0, 8], [0, 16], [0, 32]], [[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]])  # of a tile


@gluon.jit
def _renamed(x, LAYOUT: gl.constexpr):
    """Between the channels' order in memory and the kernel's own, either way. No register moves."""
    x = x.reshape([CHUNK, 2, 4, 4, 2]).permute((0, 1, 3, 2, 4)).reshape([CHUNK, HALF_HEAD])
    return gl.convert_layout(x, LAYOUT, assert_trivial=True)


@gluon.jit
def _in_memory(half: gl.constexpr):
    """The tokens and channels of one half of a head."""
    token, channel = (
        gl.arange(0, CHUNK, gl.SliceLayout(1, _MEMORY)),
        gl.arange(0, HALF_HEAD, gl.SliceLayout(0, _MEMORY)),
    )
    return token[:, None], HALF_HEAD * half + channel[None, :]


@gluon.jit
def _load(X, at, head, half: gl.constexpr, HEADS: gl.constexpr):
    token, channel = _in_memory(half)
    return gl.load(
        first_row(X, at, head) + token * X.token_stride + channel, (token < at.left) & (channel < HEADS.key_size), 0.0
    )


@gluon.jit
def _prefetch(X, at, head, HEADS: gl.constexpr):
    """Brings a later program's chunk into L2. With two programs on an SM, nothing else hides its wait."""
    LINES: gl.constexpr = 4 if X.base.dtype.element_ty == gl.float32 else 2
    line = gl.arange(0, CHUNK * LINES, gl.BlockedLayout([1], [32], [4], [0]))
    token = gl.maximum(line // LINES - CHUNK * (1 + _RECORDS_AHEAD // HEADS.HV), -at.first)
    p_line = (
        first_row(X, at, head)
        + token.to(gl.int64) * X.token_stride
        + gl.minimum(line % LINES * (HEAD // LINES), HEADS.key_size - 1)
    )
    gl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [p_line.to(gl.int64)], gl.int32, False, 1
    )


@gluon.jit
def _store_tile(Tiles, record, WHICH: gl.constexpr, half: gl.constexpr, x):
    token, channel = _in_memory(half)
    p_tile = Tiles + (record.to(gl.int64) * 3 + WHICH) * (CHUNK * HEAD)
    gl.store(p_tile + token * HEAD + channel, _renamed(x.to(gl.bfloat16), _MEMORY))


@gluon.jit
def _normalise(first, second, ACT: gl.constexpr):
    """Both halves in float16, and the inverse norms."""
    first, second = _renamed(first, SQUARE), _renamed(second, SQUARE)
    zeros = gl.full([4, 16, 16], 0, gl.float32, TILES)
    gram = times_transpose(as_tiles(second), as_tiles(second), times_transpose(as_tiles(first), as_tiles(first), zeros))
    j, i = in_a_tile()
    squares = gl.sum(gl.where(i == j, gram, 0.0), 2).reshape([CHUNK])
    norm = inverse_norm(gl.convert_layout(squares, ROWS, assert_trivial=True), ACT)
    return (
        to_16_bits(to_float32(first) * norm[:, None], HALF=True),
        to_16_bits(to_float32(second) * norm[:, None], HALF=True),
    ), norm


@gluon.jit
def _within_tiles(q, k, gates, beta):
    """T^T and P^T for the pairs within a tile. Each level finds the entries that the inverse's next merge needs."""
    j, i = in_a_tile()
    beta = gl.convert_layout(beta.reshape([4, 16]), gl.SliceLayout(2, TILES))[:, :, None]
    zeros = gl.full([4, 16, 16], 0, gl.float32, TILES)
    q, k = (as_tiles(q[0]), as_tiles(q[1])), (as_tiles(k[0]), as_tiles(k[1]))
    p = gl.where(i == j, times_transpose(k[1], q[1], times_transpose(k[0], q[0], zeros)), 0.0)
    inverse = gl.where(i == j, 1.0, zeros).to(gl.float16)
    transposed = inverse
    for level in tl.range(4, disable_licm=True):
        spans = gl.where((i > j) != (i >= (j >> level | 1) << level), 1.0, zeros).to(gl.float16)
        kk, kq = zeros, zeros
        for half in gl.static_range(2):
            sums = times(
                spans,
                gates[half].load(_RIGHT).reshape([4, 16, HALF_HEAD]),
                gl.full([4, 16, HALF_HEAD], 0, gl.float32, TILES),
            )
            to_anchor = gl.exp2(sums).to(gl.float16)
            k_decayed = k[half] * to_anchor
            kk, kq = times_transpose(k_decayed, k_decayed, kk), times_transpose(k_decayed, q[half] * to_anchor, kq)
        m_level = levels.pairs_at(j, i, level) & (j < i)
        p = gl.where(m_level, kq, p)
        joined = times_transpose(transposed, (kk * gl.where(m_level, -beta, 0.0)).to(gl.float16), zeros)
        joined = joined.to(gl.float16)
        inverse, transposed = (
            times_transpose(inverse, joined, inverse.to(gl.float32)).to(gl.float16),
            times_transpose(joined, inverse, transposed.to(gl.float32)).to(gl.float16),
        )
    return on_the_diagonal(inverse), p.to(gl.float16)


@gluon.jit
def _pairs(writers, readers, level):
    pairs = product(writers[0], readers[0].permute((1, 0)), SQUARE, True)
    pairs = warpgroup_mma_wait(0, (warpgroup_mma(writers[1], readers[1].permute((1, 0)), pairs, is_async=True),))
    writer = gl.arange(0, CHUNK, ROWS)
    anchor = (writer >> level | 1) << level
    return mask_columns(
        mask_columns(pairs.to(gl.float16), "ge", anchor), "lt", gl.where(writer < anchor, anchor + (1 << level), 0)
    )


@gluon.jit
def _between_tiles(q, k, gates, level):
    """A^T and P^T for the pairs that part at `level`."""
    token = gl.arange(0, CHUNK, gl.SliceLayout(1, _LEFT))
    anchor = (token >> level | 1) << level
    spans = mask_columns(
        tokens_from(gl.minimum(token + 1, anchor), gl.float16, _LEFT), "lt", gl.maximum(token + 1, anchor)
    )
    keys, queries = (), ()
    for half in gl.static_range(2):
        to_anchor = gl.exp2(product(spans, gates[half], SQUARE)).to(gl.float16)
        keys, queries = keys + (to_shared(k[half] * to_anchor),), queries + (to_shared(q[half] * to_anchor),)
    fence_and_sync()
    return _pairs(keys, keys, level), _pairs(keys, queries, level)


@gluon.jit(do_not_specialize=["n_tokens"])
def prepare_kda_sm90(
    Q,
    K,
    G,
    ALog,
    DtBias,
    Beta,
    Mixers,
    Inverses,
    Scales,
    Tiles,
    Chunks,
    n_tokens,
    scale,
    HEADS: gl.constexpr,
    ACT: gl.constexpr,
):
    """Grid: one warp group for each record, from the last on: the scan then finds the first ones in L2.

    From strided Q, K, G and Beta by token, it writes the whole workspace. It has no barrier but that of all its
    threads.
    """
    record = gl.num_programs(0) - 1 - gl.program_id(0)
    at, hv = find_chunk(Chunks, record // HEADS.HV, n_tokens), record % HEADS.HV
    if at.left <= 0:
        return
    h, o_token = hv // (HEADS.HV // HEADS.H), gl.arange(0, CHUNK, ROWS)
    raw_gates = _load(G, at, hv, 0, HEADS), _load(G, at, hv, 1, HEADS)
    k, q = (
        (_load(K, at, h, 0, HEADS), _load(K, at, h, 1, HEADS)),
        (_load(Q, at, h, 0, HEADS), _load(Q, at, h, 1, HEADS)),
    )
    beta, gates = load_beta(Beta, at, hv, ACT, o_token), ()
    for half in gl.static_range(2):
        token, channel = _in_memory(half)
        rate, bias = gate_parameters(ALog, DtBias, hv, channel, HEADS)
        g = activate_gate((raw_gates[half].to(gl.float32), rate, bias, token < at.left), ACT)
        gates += (to_shared(_renamed(g.to(gl.float16), SQUARE)),)
    k, k_norm = _normalise(k[0], k[1], ACT)
    q, q_norm = _normalise(q[0], q[1], ACT)
    if Inverses is not None:
        gl.store(records.vector(Scales, record, records.BETA, HEADS, o_token), beta)
        gl.store(records.vector(Scales, record, records.K_NORM, HEADS, o_token), k_norm)
        gl.store(records.vector(Scales, record, records.Q_NORM, HEADS, o_token), q_norm)
    fence_and_sync()

    _prefetch(G, at, hv, HEADS)
    _prefetch(K, at, h, HEADS)
    _prefetch(Q, at, h, HEADS)
    diagonal, p = _within_tiles(q, k, gates, beta)
    diagonal, raised_beta = to_shared(diagonal), with_gain(beta).to(gl.float16)[:, None]
    beta = beta.to(gl.float16)[:, None]
    a, p = gl.full([CHUNK, CHUNK], 0, gl.float16, SQUARE), on_the_diagonal(p)
    for level in tl.range(4, levels.LEVELS, disable_licm=True, loop_unroll_factor=1):
        kk, kq = _between_tiles(q, k, gates, level)
        a, p = a + kk, p + kq
    steps = to_shared(product(as_left_operand(a * -beta, SQUARE), diagonal, SQUARE).to(gl.float16))
    p = to_shared(p * raised_beta)

    row = gl.arange(0, CHUNK, gl.SliceLayout(1, _LEFT))
    from_start = tokens_before(row + 1, gl.float16, _LEFT)
    for half in gl.static_range(2):
        decay = gl.exp2(product(from_start, gates[half], SQUARE))
        token, channel = _in_memory(half)
        p_decay = records.decay_of(Scales, record, HEADS) + 0 * token + channel
        gl.store(p_decay, _renamed(decay, _MEMORY), token == CHUNK - 1)
        _store_tile(Tiles, record, records.READ_KEYS, half, to_float32(k[half]) * decay)
        _store_tile(Tiles, record, records.READ_QUERIES, half, to_float32(q[half]) * (decay * scale))

    to_end, writers = tokens_from(row + 1, gl.float16, _LEFT), ()
    for half in gl.static_range(2):
        writers += (to_shared(k[half] * raised_beta * gl.exp2(product(to_end, gates[half], SQUARE)).to(gl.float16)),)
    fence_and_sync()
    inverse = to_16_bits(substitute(to_float32(diagonal.load(SQUARE)), steps), HALF=True)
    for half in gl.static_range(2):
        raised = product(as_left_operand(inverse, SQUARE), writers[half], SQUARE)
        _store_tile(Tiles, record, records.WRITE_KEYS, half, to_16_bits(raised) * (1 / BETA_GAIN))
    store_triangle(Mixers, record, product(as_left_operand(inverse, SQUARE), p, SQUARE) * (scale / BETA_GAIN))
    if Inverses is not None:
        store_triangle(Inverses, record, inverse)
