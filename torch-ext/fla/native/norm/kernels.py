"""Triton kernels of the gated RMS norm.

    n = x / sqrt(mean(x²) + eps)        y = (n · weight + bias) · activation(g)

x, g, y and their gradients: [N, D], channels contiguous. weight, bias: [D].
"""

import triton
import triton.language as tl

from ..device.activations import activate


@triton.jit
def _load_tile(p: tl.tensor, stride: tl.tensor, o_n: tl.tensor, o_d: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(p + o_n * stride + o_d, mask, 0).to(tl.float32)


@triton.jit
def _normalise(
    b_x: tl.tensor, b_weight: tl.tensor, bias: tl.tensor | None, o_d: tl.tensor, eps: tl.tensor, D: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """1 / rms, n, and n · weight + bias."""
    b_scale = tl.rsqrt(tl.sum(b_x * b_x, 1, keep_dims=True) * (1 / D) + eps)
    b_normed = b_x * b_scale
    b_affine = b_normed * b_weight
    if bias is not None:
        b_affine += tl.load(bias + o_d, o_d < D, 0).to(tl.float32)
    return b_scale, b_normed, b_affine


@triton.jit(do_not_specialize=["N"])
def norm_forward_kernel(
    x: tl.tensor,
    g: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    y: tl.tensor,
    x_stride: tl.tensor,
    g_stride: tl.tensor,
    N: tl.tensor,
    eps: tl.tensor,
    D: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BN: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    """One program for each BN rows."""
    o_n = tl.program_id(0).to(tl.int64) * BN + tl.arange(0, BN)[:, None]
    o_d = tl.arange(0, BD)[None, :]
    mask = (o_n < N) & (o_d < D)
    b_x, b_g = _load_tile(x, x_stride, o_n, o_d, mask), _load_tile(g, g_stride, o_n, o_d, mask)
    b_weight = tl.load(weight + o_d, o_d < D, 0).to(tl.float32)
    b_affine = _normalise(b_x, b_weight, bias, o_d, eps, D)[2]
    tl.store(y + o_n * D + o_d, b_affine * activate(b_g, ACTIVATION)[0], mask)


@triton.jit(do_not_specialize=["N"])
def norm_backward_kernel(
    x: tl.tensor,
    g: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    dy: tl.tensor,
    dx: tl.tensor,
    dg: tl.tensor,
    partials: tl.tensor,
    x_stride: tl.tensor,
    g_stride: tl.tensor,
    dy_stride: tl.tensor,
    N: tl.tensor,
    eps: tl.tensor,
    D: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BN: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    """The programs take turns at tiles of BN rows.

    partials: [programs, 1 or 2, D], each one's share of the gradients of the weight and, if there is one, the bias.
    """
    o_d = tl.arange(0, BD)[None, :]
    b_weight = tl.load(weight + o_d, o_d < D, 0).to(tl.float32)
    b_dweight, b_dbias = tl.zeros((BN, BD), tl.float32), tl.zeros((BN, BD), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(N, BN), tl.num_programs(0)):
        o_n = tl.full((1, 1), BN, tl.int64) * tile + tl.arange(0, BN)[:, None]
        mask = (o_n < N) & (o_d < D)
        b_x, b_g = _load_tile(x, x_stride, o_n, o_d, mask), _load_tile(g, g_stride, o_n, o_d, mask)
        b_dy = _load_tile(dy, dy_stride, o_n, o_d, mask)
        # With eps = 0, the zeros that stand for rows past the end would put NaN in the sums.
        b_scale, b_normed, b_affine = _normalise(b_x, b_weight, bias, o_d, tl.where(o_n < N, eps, 1.0), D)
        b_gate, b_slope = activate(b_g, ACTIVATION)
        tl.store(dg + o_n * D + o_d, b_dy * b_affine * b_slope, mask)
        b_daffine = b_dy * b_gate
        b_dweight += b_daffine * b_normed
        b_dbias += b_daffine
        b_dnormed = b_daffine * b_weight
        b_along = tl.sum(b_dnormed * b_normed, 1, keep_dims=True) * (1 / D)
        tl.store(dx + o_n * D + o_d, (b_dnormed - b_normed * b_along) * b_scale, mask)

    p_partials = partials + tl.program_id(0) * (D if bias is None else 2 * D) + o_d
    tl.store(p_partials, tl.sum(b_dweight, 0, keep_dims=True), o_d < D)
    if bias is not None:
        tl.store(p_partials + D, tl.sum(b_dbias, 0, keep_dims=True), o_d < D)
