"""The step's arguments, their checks, and the calls of the three ops that it stands for."""

from typing import NamedTuple

from torch import Tensor

from ..conv import call as conv
from ..delta_rule import call as delta_rule
from ..delta_rule.call import Variant
from ..delta_rule.checks import check_update
from ..norm import call as norm
from ..runtime.checks import FLOATS, INDICES, Checks
from ..runtime.routing import Call


class Inputs(NamedTuple):
    x: Tensor  # [B, T, 2 H K + HV V]: q, k and v before the convolution
    z: Tensor  # [B, T, HV, V], the norm's gate
    g: Tensor  # [B, T, HV] for GDN, [B, T, HV, K] for KDA
    beta: Tensor  # [B, T, HV]
    conv_state: Tensor
    state: Tensor
    conv_weight: Tensor
    norm_weight: Tensor
    A_log: Tensor | None
    dt_bias: Tensor | None
    state_indices: Tensor | None
    conv_bias: Tensor | None
    cu_seqlens: Tensor | None
    conv_state_indices: Tensor | None
    num_accepted_tokens: Tensor | None
    token_state_indices: Tensor | None


class Options(NamedTuple):
    function: str
    variant: Variant
    backend: str
    scale: float | None
    conv_activation: str | None
    norm_activation: str
    eps: float
    lower_bound: float | None
    allow_neg_eigval: bool
    state_v_first: bool


StepCall = Call[Inputs, Options]


def head_sizes(inputs: Inputs, options: Options) -> tuple[int, int, int]:
    """HV, K and V."""
    _, HV, rows, columns = inputs.state.shape
    return (HV, columns, rows) if options.state_v_first else (HV, rows, columns)


def _by_head(checks: Checks, name: str, tensor: Tensor, shape: tuple[int, int, int, int], axes: str) -> Tensor:
    """A projection leaves the heads and their channels in one axis."""
    if checks.tensor(name, tensor, FLOATS).ndim == 3:
        checks.shape(name, tensor, (*shape[:2], shape[2] * shape[3]), f"B, T, HV * {axes}")
        return tensor.view(shape)
    checks.shape(name, tensor, shape, f"B, T, HV, {axes}")
    return tensor


def check(inputs: Inputs, options: Options, needs_grad: bool) -> tuple[Inputs, Options]:
    """With those of all three calls, so that a refusal comes before the first write."""
    checks = Checks(options.function)
    B, T, channels = checks.tensor("x", inputs.x, FLOATS, ("B", "T", "channels")).shape
    checks.tensor("state", inputs.state, FLOATS, ("rows", "HV", *("VK" if options.state_v_first else "KV")))
    HV, K, V = head_sizes(inputs, options)
    keys = channels - HV * V
    if min(keys, HV, K, V) <= 0 or keys % (2 * K) or HV % (keys // (2 * K)):
        expected = f"have 2 * H * K + HV * V channels, with state's HV={HV}, K={K} and V={V}, and an H that divides HV"
        checks.refuse("x", expected, channels)
    z = _by_head(checks, "z", inputs.z, (B, T, HV, V), "V")
    g = _by_head(checks, "g", inputs.g, (B, T, HV, K), "K") if options.variant is Variant.KDA else inputs.g
    weight = checks.tensor("conv_weight", inputs.conv_weight, FLOATS)
    if weight.ndim == 3 and weight.shape[1] == 1:  # This is how `nn.Conv1d` keeps it.
        weight = weight[:, 0]
    checks.shape("conv_weight", weight, (channels, "width"), "x's channels, width")
    checks.tensor("norm_weight", inputs.norm_weight, FLOATS, (V,), "V")
    if inputs.conv_bias is not None:
        checks.tensor("conv_bias", inputs.conv_bias, FLOATS, (channels,), "x's channels")
    if inputs.conv_state_indices is not None:
        sequences = B if inputs.cu_seqlens is None else checks.cu_seqlens(inputs.cu_seqlens).shape[0] - 1
        checks.tensor("conv_state_indices", inputs.conv_state_indices, INDICES, (sequences,), "N")
    if needs_grad:
        checks.fail("a step in place gives no gradients; call it under torch.no_grad()")
    inputs = inputs._replace(z=z, g=g, conv_weight=weight)
    recurrence, settled = check_update(*recurrence_of(inputs, options, inputs.x), needs_grad)
    conv.check_update(*convolution_of(inputs, options), needs_grad)
    normed = norm.check(*norm_of(inputs, options, z), needs_grad)[1]
    return inputs._replace(A_log=recurrence.A_log, dt_bias=recurrence.dt_bias), options._replace(
        scale=settled.scale,
        norm_activation=normed.activation,
        eps=normed.eps,
        lower_bound=settled.lower_bound,
        allow_neg_eigval=settled.allow_neg_eigval,
        state_v_first=settled.state_v_first,
    )


def convolution_of(x: Inputs, options: Options) -> tuple[conv.UpdateInputs, conv.Options]:
    rows = x.state_indices if x.conv_state_indices is None else x.conv_state_indices
    inputs = conv.UpdateInputs(
        x.x.mT, x.conv_weight, x.conv_bias, x.conv_state, x.cu_seqlens, rows, num_accepted_tokens=x.num_accepted_tokens
    )
    return inputs, conv.Options(options.function, options.conv_activation, 1, options.backend)


def recurrence_of(x: Inputs, options: Options, convolved: Tensor) -> tuple[delta_rule.UpdateInputs, delta_rule.Options]:
    """`convolved` has x's shape."""
    (B, T, channels), (HV, K, V) = convolved.shape, head_sizes(x, options)
    H = (channels - HV * V) // (2 * K)
    q, k, v = convolved.split_with_sizes((H * K, H * K, HV * V), 2)
    tokens = q.view((B, T, H, K)), k.view((B, T, H, K)), v.view((B, T, HV, V)), x.g, x.beta
    inputs = delta_rule.UpdateInputs(
        *tokens, x.A_log, x.dt_bias, x.state, x.cu_seqlens, x.state_indices, token_state_indices=x.token_state_indices
    )
    return inputs, delta_rule.Options(
        options.function,
        options.variant,
        options.backend,
        options.scale,
        l2norm=True,
        gate_activation=True,
        lower_bound=options.lower_bound,
        beta_sigmoid=True,
        allow_neg_eigval=options.allow_neg_eigval,
        state_v_first=options.state_v_first,
    )


def norm_of(x: Inputs, options: Options, o: Tensor) -> tuple[norm.Inputs, norm.Options]:
    settings = options.norm_activation, options.eps, options.backend, options.function
    return norm.Inputs(o, x.z, x.norm_weight), norm.Options(*settings)
