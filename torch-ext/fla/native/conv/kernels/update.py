"""The convolution's decode step."""

import triton
import triton.language as tl

from ...device.activations import activate
from ...device.dependent_launch import wait_for_previous_kernel


@triton.jit
def _columns(b_tile: tl.tensor, o_l: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """A thread loads its channel's row at once, so picking a column costs nothing. Shifted loads are far slower."""
    columns = ()
    for j in tl.static_range(COUNT):
        columns = columns + (tl.sum(tl.where(o_l == j, b_tile.to(tl.float32), 0.0), 1),)
    return columns


@triton.jit(do_not_specialize=["T"])
def conv_update_kernel(
    x: tl.tensor,
    state: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    y: tl.tensor,
    x_strides: tl.tuple,
    state_strides: tl.tuple,
    T: tl.tensor,
    D: tl.tensor,
    L: tl.constexpr,
    W: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BD: tl.constexpr,
    BL: tl.constexpr,
    DENSE_STATE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Grid: one program for each sequence and BD channels.

    x and y are [B, D, T], a few tokens. `state` [B, D, L] has the last L inputs, and moves on in place. Any strides.
    """
    blocks = tl.cdiv(D, BD)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    o_d, o_l = tl.program_id(0) % blocks * BD + tl.arange(0, BD), tl.arange(0, BL)[None, :]
    m_d = o_d < D
    m_state = m_d[:, None] & (o_l < L)
    p_x, p_y = x + row * x_strides[0] + o_d.to(tl.int64) * x_strides[1], y + row * T * D + o_d
    if DENSE_STATE:  # strides known at compile time make a channel's row one access
        o_state = o_d[:, None] * L + o_l
    else:
        o_state = o_d[:, None].to(tl.int64) * state_strides[1] + o_l.to(tl.int64) * state_strides[2]
    p_state = state + row * state_strides[0] + o_state
    wait_for_previous_kernel(OVERLAP)
    b_state, b_x = tl.load(p_state, m_state, 0).to(tl.float32), tl.load(p_x, m_d & (T > 0), 0)
    taps = _columns(tl.load(weight + o_d[:, None] * W + o_l, m_d[:, None] & (o_l < W), 0), o_l, W)
    past = _columns(b_state, o_l, L)

    for t in range(T):
        window = past + (b_x.to(tl.float32),)
        p_x += x_strides[2]
        b_x = tl.load(p_x, m_d & (t + 1 < T), 0)
        b_z = tl.zeros((BD,), tl.float32)
        if bias is not None:
            b_z = tl.load(bias + o_d, m_d, 0).to(tl.float32)
        for j in tl.static_range(W):
            b_z = tl.fma(taps[j], window[L + 1 - W + j], b_z)
        tl.store(p_y, activate(b_z, ACTIVATION)[0], m_d)
        p_y += D
        past = window[1:]

    for j in tl.static_range(L):
        b_state = tl.where(o_l == j, past[j][:, None], b_state)
    tl.debug_barrier()  # in some layouts, the thread that stores a column is not the only one that read it
    tl.store(p_state, b_state, m_state)
