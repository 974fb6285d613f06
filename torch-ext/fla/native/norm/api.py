"""The public gated norm."""

from torch import Tensor

from .call import Inputs, Options
from .ops import NORM


def rms_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str = "silu",
    *,
    eps: float = 1e-6,
    backend: str = "auto",
) -> Tensor:
    """`(x / sqrt(mean(x²) + eps) * weight + bias) * activation(g)` over the last axis, computed in float32.

    Args:
        x, g: `[..., channels]`, of one shape.
        weight, bias: `[channels]`.
        activation: "silu" ("swish" is the same) or "sigmoid".
        eps: added to the mean square.
        backend: "auto", "triton" or "torch".

    Returns:
        A contiguous tensor of x's shape and dtype.
    """
    return NORM(Inputs(x, g, weight, bias), Options(activation, eps, backend))[0]  # type: ignore[no-any-return]
