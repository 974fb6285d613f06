"""The MLA kernels compile for every target, with every Triton that we allow, and fit it."""

import pytest
import torch
from fla_bundle import mla_decode_fwd
from support.mla import meta_inputs
from support.targets import NEWEST_TRITON, TARGETS, TRITONS, compile_elsewhere

pytestmark = pytest.mark.targets

SHAPES = {
    "16 heads": {},
    "32 heads": {"heads": 32, "page_size": 64},
    "128 heads": {"heads": 128, "page_size": 480, "dtype": torch.float16},
    "fp8": {"page_size": 16, "cache_dtype": torch.float8_e4m3fn},
    "fp8, 128 heads": {"heads": 128, "page_size": 64, "cache_dtype": torch.float8_e4m3fn},
    "float32": {"dtype": torch.float32},
    "wide": {"latent": 1024, "rope": 128},
    "unaligned": {"latent": 500, "rope": 50},
}
EVERY_TRITON = pytest.mark.parametrize("triton", TRITONS)


def launches(hardware, requests):
    for route, shape in requests:
        mla_decode_fwd(**meta_inputs(**SHAPES[shape]), backend=route)


def compiled(arch, requests, triton):
    """The decode kernel of each request."""
    kernels = compile_elsewhere(arch, launches, requests, triton=triton)
    assert "combine" in {kernel.name for kernel in kernels}
    for kernel in kernels:
        assert kernel.shared <= TARGETS[arch][1] * 1024, kernel.name
    return [kernel for kernel in kernels if kernel.name != "combine"]


@EVERY_TRITON
def test_gfx950_uses_mfma_and_does_not_spill(triton):
    (kernel,) = compile_elsewhere("gfx950", launches, [("gluon", "16 heads")], triton=triton, only="attend")
    assert (kernel.name, kernel.spilled) == ("attend_gfx950", 0) and kernel.shared <= TARGETS["gfx950"][1] * 1024
    assert "v_mfma_f32_16x16x32_bf16" in kernel.assembly and "global_load_lds_dwordx4" in kernel.assembly


@EVERY_TRITON
def test_sm90_uses_wgmma(triton):
    requests = [
        ("gluon", shape)
        for shape in ["128 heads", "fp8, 128 heads", "fp8", "16 heads"] + ["32 heads"] * (triton is None)
    ]
    wide, wide_fp8, fp8, *narrow = kernels = compile_elsewhere("sm90", launches, requests, triton=triton, only="attend")
    assert [kernel.name for kernel in kernels] == ["attend_sm90_wide"] * 2 + ["attend_sm90"] * (len(requests) - 2)
    for kernel in kernels:
        assert "wgmma" in kernel.assembly and "cp.async" in kernel.assembly and not kernel.is_serialised
        assert kernel.shared <= TARGETS["sm90"][1] * 1024
    assert 2 * (fp8.shared + 1024) <= 228 * 1024, "two FP8 programs must fit on an SM"
    assert max(wide.spilled, fp8.spilled) <= 128 and not any(kernel.spilled for kernel in narrow)
    assert wide_fp8.spilled <= 256


@pytest.mark.parametrize(("arch", "triton"), [("sm86", None), ("sm80", "3.7"), ("sm89", "3.8"), ("sm120", "3.9")])
def test_the_kernel_for_mma_sync_fits(arch, triton):
    requests = [("auto", shape) for shape in ["128 heads"] + ["16 heads"] * (triton is None)]
    for kernel in compile_elsewhere(arch, launches, requests, triton=triton, only="attend"):
        assert (kernel.name, kernel.spilled) == ("attend_sm80", 0) and kernel.shared <= TARGETS[arch][1] * 1024


@pytest.mark.parametrize(
    ("arch", "shapes", "triton"),
    [
        ("sm80", ["fp8"], None),
        ("sm89", ["fp8", "float32", "wide", "unaligned"], None),  # the least shared memory
        ("sm90", ["32 heads", "fp8"], None),
        ("sm100", ["128 heads"], None),
        ("sm120", ["fp8"], NEWEST_TRITON),
        ("gfx942", ["128 heads", "float32", "unaligned"], None),
        ("gfx942", ["16 heads"], NEWEST_TRITON),
        ("gfx950", ["fp8"], None),
        ("gfx1100", ["128 heads"], None),
        ("gfx1201", ["fp8"], None),
    ],
)
def test_the_triton_route_fits(arch, shapes, triton):
    kernels = compiled(arch, [("triton", shape) for shape in shapes], triton)
    assert len(kernels) == len(shapes)
    assert ("v_mfma" if arch.startswith("gfx9") else "mma") in kernels[0].assembly
    assert kernels[0].spilled <= (0 if arch in ("sm100", "gfx1100") else 128)
    assert arch != "sm90" or "cp.async" in kernels[0].assembly
