"""Float64 references of the convolution and the gated norm, and what their tests share."""

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BOUNDS = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 4e-3}
ROUTES = [
    ("torch", torch.float32),
    ("torch", torch.bfloat16),
    ("triton", torch.float32),
    pytest.param("triton", torch.bfloat16, marks=pytest.mark.gpu),
    pytest.param("triton", torch.float16, marks=pytest.mark.gpu),
]


def sample(*shape, dtype=torch.float32):
    """A random view with NaN on both sides of every row."""
    buffer = torch.full((*shape[:-1], shape[-1] + 32), torch.nan, dtype=dtype, device=DEVICE)
    return buffer[..., 16:-16].normal_()


def relative_error(got, expected):
    assert got.shape == expected.shape
    return ((got.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)).item()


def with_gradients(function, inputs, cotangent, dtype=None):
    """The output and the gradient of every input that is a tensor, by name."""
    leaves = {name: x.detach().to(dtype or x.dtype).requires_grad_() for name, x in inputs.items() if x is not None}
    y = function(**{**inputs, **leaves})
    gradients = torch.autograd.grad(y, list(leaves.values()), cotangent.to(y.dtype), materialize_grads=True)
    return {"output": y.detach(), **dict(zip(leaves, gradients, strict=True))}


def assert_matches(function, reference, inputs, cotangent):
    got = with_gradients(function, inputs, cotangent)
    for name, expected in with_gradients(reference, inputs, cotangent, torch.float64).items():
        assert got[name].dtype == inputs.get(name, inputs["x"]).dtype
        assert relative_error(got[name], expected) < BOUNDS[inputs["x"].dtype], name
    return got


def convolution(x, weight, bias=None, initial_state=None, activation=None, dilation=1, lengths=None):
    if lengths is not None:
        return torch.cat(
            [convolution(part, weight, bias, None, activation, dilation) for part in x.split(lengths, 2)], 2
        )
    span = (weight.shape[1] - 1) * dilation
    joined = torch.cat([x.new_zeros(*x.shape[:2], span + 1), *([] if initial_state is None else [initial_state]), x], 2)
    z = torch.conv1d(joined, weight[:, None], bias, dilation=dilation, groups=x.shape[1])
    z = z[:, :, z.shape[2] - x.shape[2] :]
    return z * z.sigmoid() if activation else z


def gated_norm(x, g, weight, bias=None, activation="silu", eps=1e-6):
    normed = torch.nn.functional.rms_norm(x, x.shape[-1:], weight, eps)
    return (normed if bias is None else normed + bias) * g.sigmoid() * (1 if activation == "sigmoid" else g)
