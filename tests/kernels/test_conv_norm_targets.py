"""The convolution and the norm compile for every target, without spills, and for no new length."""

import pytest
import torch
from fla_bundle.native.hardware import Hardware
from fla_bundle.native.portable import choose_route
from support.targets import NEWEST_TRITON, TARGETS, compile_elsewhere, hardware_of, meta

pytestmark = pytest.mark.targets


def model_launches(hardware, lengths):
    from fla_bundle.native.conv import kernels as conv
    from fla_bundle.native.norm import kernels as norm

    for tokens in lengths:
        x, weight = meta(1, tokens, 8192).mT, meta(8192, 4)
        packed_after_a_rank = meta(8192), meta(1, 8192, 3), meta(1, tokens, dtype=torch.int32)
        conv.forward(hardware, x, weight, *packed_after_a_rank, "silu", 1)
        conv.backward(hardware, meta(1, 8192, tokens + 4)[:, :, :tokens], x, weight, *packed_after_a_rank, "silu", 1)
        conv.update(hardware, x[:, :, :1], meta(1, 8192, 4), weight, None, "silu")
        rows = meta(tokens, 128)
        norm.forward(rows, rows, meta(128), None, "silu", 1e-6)
        norm.backward(hardware, rows, rows, rows, meta(128), None, "sigmoid", 1e-6)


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
def test_auto_takes_the_kernel_wherever_it_runs(hardware, dtype, route):
    assert choose_route("op", "auto", hardware, dtype, None) == route
