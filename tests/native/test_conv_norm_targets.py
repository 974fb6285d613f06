"""The convolution and the norm compile for every target, without spills, and for no new length."""

import fla_bundle as fla
import pytest
import torch
from fla_bundle.native.conv import call, ops
from fla_bundle.native.runtime.hardware import Hardware
from support.cards import route_of
from support.targets import NEWEST_TRITON, TARGETS, compile_elsewhere, hardware_of, meta

pytestmark = pytest.mark.targets


def model_launches(hardware, lengths):
    for tokens in lengths:
        x, weight = meta(1, tokens, 8192).mT.requires_grad_(), meta(8192, 4)
        packed_after_a_rank = call.Inputs(
            x, weight, meta(8192), meta(1, 8192, 3), None, meta(1, tokens, dtype=torch.int32)
        )
        (y,) = ops.CONVOLVE(packed_after_a_rank, call.Options("test", "silu"))
        y.backward(meta(1, 8192, tokens + 4)[:, :, :tokens])
        fla.causal_conv1d_update(x.detach()[:, :, :1], meta(1, 8192, 4), weight, None, "silu")
        rows = meta(tokens, 128).requires_grad_()
        fla.rms_norm_gated(rows, rows, meta(128)).backward(meta(tokens, 128))


@pytest.mark.parametrize(
    ("arch", "triton"),
    [*((arch, None) for arch in TARGETS), ("sm90", NEWEST_TRITON), ("gfx950", NEWEST_TRITON)],
    ids=str,
)
def test_each_kernel_compiles_once_and_fits(arch, triton):
    kernels = compile_elsewhere(arch, model_launches, [8192, 1, 77], triton=triton)
    assert len(kernels) == 6, [kernel.name for kernel in kernels]
    for kernel in kernels:
        assert kernel.spilled == 0, kernel.name
        assert kernel.shared <= hardware_of(arch).shared_bytes, kernel.name


@pytest.mark.parametrize(
    ("hardware", "dtype", "route"),
    [
        (Hardware("cuda", "sm80", triton=(3, 6)), torch.bfloat16, "triton"),
        (Hardware("rocm", "gfx942", triton=(3, 9)), torch.float16, "triton"),
        (Hardware("cuda", "sm90", triton=(3, 6)), torch.float64, "torch"),
        (Hardware("cuda", "sm75", triton=(3, 6)), torch.float16, "torch"),
        (Hardware("xpu", triton=(3, 6)), torch.bfloat16, "torch"),
        (Hardware("cpu"), torch.float32, "torch"),
    ],
)
@pytest.mark.filterwarnings("ignore:rms_norm_gated runs on")
def test_auto_takes_the_kernel_wherever_it_runs(hardware, dtype, route):
    assert route_of(hardware, fla.rms_norm_gated, *[meta(8, dtype=dtype)] * 3) == route
