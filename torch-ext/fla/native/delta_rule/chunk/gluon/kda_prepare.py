"""KDA's `prepare` for unit keys, with `wgmma` or with `mma.sync`.

Each warp finds the pairs within one tile of 16 tokens in its registers, with no barrier: see `channel_decay.py`. Only
the top two levels of `common/levels.py` multiply whole chunks.

A thread loads 8 adjacent channels, and a product gives it 2 in every 8. As any order of the channels will do, the
kernel renames them, and so q, k and the results never pass through shared memory.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ....device.hopper import fence_and_sync, product
from ....device.mma_sync import multiply
from ....device.operands import (
    as_left_operand,
    mask_columns,
    prefetch,
    rounded,
    select,
    to_16_bits,
    to_float32,
    to_shared,
    tokens_before,
    tokens_from,
)
from ....device.ordering import keep_order
from ..common import levels, ordinary, records
from ..common.places import CHUNK, find_chunk
from ..common.steps import BETA_GAIN, activate_beta, activate_gate, gate_parameters, inverse_norm, with_gain
from ..common.tokens import first_row, load_raw_scalars
from .channel_decay import GATES, add_pairs, as_triangles, no_pairs
from .square import (
    ROWS,
    SQUARE,
    TILES,
    as_tiles,
    in_a_tile,
    on_the_diagonal,
    squared_lengths,
    store_triangle,
    substitute,
    times_transpose,
)

_HALF = gl.constexpr(64)  # channels. A head has one half or two.
_RECORDS_AHEAD = gl.constexpr(160)
_LEFT = gl.constexpr(gl.DotOperandLayout(0, SQUARE.value, 2))


def _linear(registers: list[list[int]], lanes: list[list[int]]) -> gl.constexpr:
    """Of [64, 64], with 16 rows for each warp."""
    return gl.constexpr(gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, 64]))


_MEMORY = _linear([[0, 1], [0, 2], [0, 4], [8, 0], [0, 32]], [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]])


@gluon.jit
def _renamed(x, LAYOUT: gl.constexpr):
    """Between the channels' order in memory and the kernel's own, either way. No register moves."""
    x = x.reshape([CHUNK, 2, 4, 4, 2]).permute((0, 1, 3, 2, 4)).reshape([CHUNK, _HALF])
    return gl.convert_layout(x, LAYOUT, assert_trivial=True)


@gluon.jit
def _product(a, b, WGMMA: gl.constexpr):
    """Of registers and shared memory."""
    if WGMMA:
        result = product(as_left_operand(a, SQUARE), b, SQUARE)
    else:
        result = gl.convert_layout(multiply(a, b), SQUARE, assert_trivial=True)
    return result


@gluon.jit
def _share(WGMMA: gl.constexpr):
    """Lets every warp's products see what the threads have stored."""
    if WGMMA:
        fence_and_sync()
    else:
        tl.debug_barrier()


@gluon.jit
def _in_memory(half: gl.constexpr):
    """The tokens and channels of one half of a head."""
    token, channel = (
        gl.arange(0, CHUNK, gl.SliceLayout(1, _MEMORY)),
        gl.arange(0, _HALF, gl.SliceLayout(0, _MEMORY)),
    )
    return token[:, None], _HALF * half + channel[None, :]


@gluon.jit
def _load(X, at, head, HEADS: gl.constexpr):
    """Its halves."""
    halves = ()
    for half in gl.static_range(HEADS.padded_key_size // _HALF):
        token, channel = _in_memory(half)
        p_half = first_row(X, at, head) + token * X.token_stride + channel
        halves += (gl.load(p_half, (token < at.left) & (channel < HEADS.key_size), 0.0),)
    return halves


@gluon.jit
def _prefetch(X, at, head, HEADS: gl.constexpr):
    """Brings a later program's chunk into L2. With two programs on an SM, nothing else hides its wait."""
    LINES: gl.constexpr = 4 if X.base.dtype.element_ty == gl.float32 else 2
    line = gl.arange(0, CHUNK * LINES, gl.BlockedLayout([1], [32], [4], [0]))
    token = gl.maximum(line // LINES - CHUNK * (1 + _RECORDS_AHEAD // HEADS.HV), -at.first)
    p_line = (
        first_row(X, at, head)
        + token.to(gl.int64) * X.token_stride
        + gl.minimum(line % LINES * (HEADS.padded_key_size // LINES), HEADS.key_size - 1)
    )
    prefetch(p_line)


@gluon.jit
def _store_tile(Tiles, record, WHICH: gl.constexpr, half: gl.constexpr, x, HEADS: gl.constexpr):
    token, channel = _in_memory(half)
    p_tile = Tiles + (record.to(gl.int64) * 3 + WHICH) * (CHUNK * HEADS.padded_key_size)
    gl.store(p_tile + token * HEADS.padded_key_size + channel, _renamed(x.to(Tiles.dtype.element_ty), _MEMORY))


@gluon.jit
def _normalise(loaded, ACT: gl.constexpr):
    """The halves in float16, and the squared lengths that they had."""
    halves, unit = (), ()
    for half in gl.static_range(len(loaded)):
        halves += (_renamed(loaded[half], SQUARE),)
    squares = squared_lengths(halves)
    for half in gl.static_range(len(loaded)):
        unit += (to_16_bits(to_float32(halves[half]) * inverse_norm(squares, ACT)[:, None], HALF=True),)
    return unit, squares


@gluon.jit
def _only(keeps, halves):
    kept = ()
    for half in gl.static_range(len(halves)):
        kept += (select(keeps[:, None], halves[half], gl.zeros([CHUNK, _HALF], gl.float16, SQUARE)),)
    return kept


@gluon.jit
def _within_tiles(q, k, gates, beta):
    """T^T and P^T for the pairs within a tile. The inverse merges blocks of 1, 2, 4 and then 8 tokens."""
    pairs = no_pairs()
    for half in gl.static_range(len(k)):
        own_gates = gates[half].load(GATES).reshape([4, 16, _HALF])
        # The signs cancel. Without them, ptxas would spill these numbers for the end, which widens q and k again.
        pairs = add_pairs(pairs, as_tiles(to_float32(-q[half])), as_tiles(to_float32(-k[half])), own_gates)
        keep_order()
    kk, qk = as_triangles(pairs)
    row, column = in_a_tile()
    zeros = gl.full([4, 16, 16], 0, gl.float32, TILES)
    eye = gl.where(row == column, 1.0, zeros).to(gl.float16)
    p = times_transpose(eye, gl.where(column <= row, qk, 0.0).to(gl.float16), zeros)
    a = times_transpose(eye, gl.where(column < row, kk, 0.0).to(gl.float16), zeros)
    a *= -gl.convert_layout(beta.reshape([4, 16]), gl.SliceLayout(2, TILES))[:, :, None]
    inverse, transposed = eye, eye
    for level in gl.static_range(4):
        joined = times_transpose(
            transposed, gl.where(levels.pairs_at(row, column, level), a, 0.0).to(gl.float16), zeros
        )
        joined = joined.to(gl.float16)
        inverse, transposed = (
            times_transpose(inverse, joined, inverse.to(gl.float32)).to(gl.float16),
            times_transpose(joined, inverse, transposed.to(gl.float32)).to(gl.float16),
        )
    return inverse, p.to(gl.float16)


@gluon.jit
def _pairs(writers, readers, level, WGMMA: gl.constexpr):
    """`wgmma` reads the writers from shared memory, and `mma.sync` from the registers."""
    if WGMMA:
        pairs = product(writers[0], readers[0].permute((1, 0)), SQUARE, True)
        if len(writers) == 2:
            pairs = warpgroup_mma(writers[1], readers[1].permute((1, 0)), pairs, is_async=True)
        pairs = warpgroup_mma_wait(0, (pairs,))
    else:
        pairs = multiply(writers[0], readers[0].permute((1, 0)))
        if len(writers) == 2:
            pairs = multiply(writers[1], readers[1].permute((1, 0)), pairs)
        pairs = gl.convert_layout(pairs, SQUARE, assert_trivial=True)
    writer = gl.arange(0, CHUNK, ROWS)
    anchor = (writer >> level | 1) << level
    return mask_columns(
        mask_columns(pairs.to(gl.float16), "ge", anchor), "lt", gl.where(writer < anchor, anchor + (1 << level), 0)
    )


@gluon.jit
def _between_tiles(q, k, gates, level, WGMMA: gl.constexpr):
    """A^T and P^T for the pairs that part at `level`."""
    token = gl.arange(0, CHUNK, gl.SliceLayout(1, _LEFT))
    anchor = (token >> level | 1) << level
    spans = mask_columns(
        tokens_from(gl.minimum(token + 1, anchor), gl.float16, _LEFT), "lt", gl.maximum(token + 1, anchor)
    )
    writers, keys, queries = (), (), ()
    for half in gl.static_range(len(k)):
        to_anchor = gl.exp2(_product(spans, gates[half], WGMMA)).to(gl.float16)
        keys, queries = keys + (to_shared(k[half] * to_anchor),), queries + (to_shared(q[half] * to_anchor),)
        writers += (keys[half] if WGMMA else k[half] * to_anchor,)
    _share(WGMMA)
    return _pairs(writers, keys, level, WGMMA), _pairs(writers, queries, level, WGMMA)


@gluon.jit(do_not_specialize=["n_tokens"])
def prepare_kda_gluon(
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
    Irregular,
    Chunks,
    n_tokens,
    scale,
    HEADS: gl.constexpr,
    ACT: gl.constexpr,
    WGMMA: gl.constexpr,
):
    """Grid: one warp group for each record, from the last on: the scan then finds the first ones in L2.

    From strided Q, K, G and Beta by token, it writes the whole workspace. Irregular is as in `ordinary.py`,
    or None if the keys are known to have length 1.
    """
    record = gl.num_programs(0) - 1 - gl.program_id(0)
    at, hv = find_chunk(Chunks, record // HEADS.HV, n_tokens), record % HEADS.HV
    if at.left <= 0:
        if Irregular is not None:
            gl.store(Irregular + record, 0)
        return
    h, o_token = hv // (HEADS.HV // HEADS.H), gl.arange(0, CHUNK, ROWS)
    raw_beta = load_raw_scalars(Beta, at, hv, o_token)  # After the tiles, it would not start until they have come.
    raw_gates, k, q = _load(G, at, hv, HEADS), _load(K, at, h, HEADS), _load(Q, at, h, HEADS)
    beta, gates = activate_beta(raw_beta, at, o_token, ACT), ()
    for half in gl.static_range(len(k)):
        token, channel = _in_memory(half)
        rate, bias = gate_parameters(ALog, DtBias, hv, channel, HEADS)
        g = activate_gate((raw_gates[half].to(gl.float32), rate, bias, token < at.left), ACT)
        gates += (to_shared(_renamed(g.to(gl.float16), SQUARE)),)
    k, k_squares = _normalise(k, ACT)
    q, q_squares = _normalise(q, ACT)
    if Inverses is not None:
        gl.store(records.vector(Scales, record, records.BETA, HEADS, o_token), beta)
        gl.store(records.vector(Scales, record, records.K_NORM, HEADS, o_token), inverse_norm(k_squares, ACT))
        gl.store(records.vector(Scales, record, records.Q_NORM, HEADS, o_token), inverse_norm(q_squares, ACT))
    if Irregular is not None:
        keeps = ordinary.is_ordinary(k_squares, q_squares, beta)
        ordinary.count_irregular(Irregular, record, keeps, o_token)
        q, k, beta = _only(keeps, q), _only(keeps, k), gl.where(keeps, beta, 0.0)
    _share(WGMMA)

    _prefetch(G, at, hv, HEADS)
    _prefetch(K, at, h, HEADS)
    _prefetch(Q, at, h, HEADS)
    diagonal, p = _within_tiles(q, k, gates, beta)
    raised_beta = with_gain(beta).to(gl.float16)[:, None]
    beta = beta.to(gl.float16)[:, None]
    a, p = gl.full([CHUNK, CHUNK], 0, gl.float16, SQUARE), on_the_diagonal(p)
    for level in tl.range(4, levels.LEVELS, disable_licm=True, loop_unroll_factor=1):
        kk, kq = _between_tiles(q, k, gates, level, WGMMA)
        a, p = a + kk, p + kq
    blocks = to_shared(on_the_diagonal(diagonal))
    _share(WGMMA)
    steps = to_shared(_product(a * -beta, blocks, WGMMA).to(gl.float16))
    p = to_shared(p * raised_beta)

    row = gl.arange(0, CHUNK, gl.SliceLayout(1, _LEFT))
    from_start, to_end, writers = tokens_before(row + 1, gl.float16, _LEFT), tokens_from(row + 1, gl.float16, _LEFT), ()
    for half in gl.static_range(len(k)):
        decay = gl.exp2(_product(from_start, gates[half], WGMMA))
        token, channel = _in_memory(half)
        p_decay = records.decay_of(Scales, record, HEADS) + 0 * token + channel
        gl.store(p_decay, _renamed(decay, _MEMORY), token == CHUNK - 1)
        _store_tile(Tiles, record, records.READ_KEYS, half, to_float32(k[half]) * decay, HEADS)
        _store_tile(Tiles, record, records.READ_QUERIES, half, to_float32(q[half]) * (decay * scale), HEADS)
        writers += (to_shared(k[half] * raised_beta * gl.exp2(_product(to_end, gates[half], WGMMA)).to(gl.float16)),)
    _share(WGMMA)
    inverse = to_16_bits(substitute(to_float32(on_the_diagonal(diagonal)), steps, WGMMA), HALF=True)
    for half in gl.static_range(len(k)):
        written = _product(inverse, writers[half], WGMMA) * (1 / BETA_GAIN)
        _store_tile(Tiles, record, records.WRITE_KEYS, half, rounded(written, Tiles.dtype.element_ty), HEADS)
    store_triangle(Mixers, record, _product(inverse, p, WGMMA) * (scale / BETA_GAIN))
    if Inverses is not None:
        store_triangle(Inverses, record, inverse)
