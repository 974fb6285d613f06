"""The MLA kernels compile for every target, with the oldest and the newest Triton, and fit it."""

import pytest
import torch
from support.mla import meta_call, meta_inputs
from support.targets import NEWEST_TRITON, TARGETS, compile_elsewhere

pytestmark = pytest.mark.targets

SHAPES = {
    "16 heads": {},
    "32 heads": {"heads": 32, "page_size": 64},
    "128 heads": {"heads": 128, "page_size": 480, "dtype": torch.float16},
    "fp8": {"page_size": 16, "cache_dtype": torch.float8_e4m3fn},
    "float32": {"dtype": torch.float32},
    "wide": {"latent": 1024, "rope": 128},
    "unaligned": {"latent": 500, "rope": 50},
}
BOTH_TRITONS = pytest.mark.parametrize("newest", [False, True], ids=["oldest", "newest"])


def launches(hardware, requests):
    from fla_bundle.native.mla import launcher
    from fla_bundle.native.mla.routes import choose_route

    for route, shape in requests:
        call = meta_call(**meta_inputs(**SHAPES[shape]))
        launcher.decode(choose_route(route, call, hardware), call, hardware)


def compiled(arch, requests, newest):
    """The decode kernel of each request."""
    if newest and not NEWEST_TRITON.is_dir():
        pytest.skip("the newest Triton is not installed; `make test` does that")
    kernels = compile_elsewhere(arch, launches, requests, newest_triton=newest)
    assert "combine" in {kernel.name for kernel in kernels}
    for kernel in kernels:
        assert kernel.shared <= TARGETS[arch][1] * 1024, kernel.name
    return [kernel for kernel in kernels if kernel.name != "combine"]


@BOTH_TRITONS
def test_gfx950_uses_mfma_and_does_not_spill(newest):
    gluon, portable = compiled("gfx950", [("gluon", "16 heads"), ("triton", "fp8")], newest)
    assert (gluon.name, gluon.spilled) == ("attend_gfx950", 0)
    assert "v_mfma_f32_16x16x32_bf16" in gluon.assembly and "global_load_lds_dwordx4" in gluon.assembly
    assert "v_mfma" in portable.assembly


@BOTH_TRITONS
def test_sm90_uses_wgmma(newest):
    requests = [("gluon", shape) for shape in ("16 heads", "32 heads", "fp8", "128 heads")]
    *gluon, portable = compiled("sm90", [*requests, ("triton", "32 heads")], newest)
    assert [kernel.name for kernel in gluon] == ["attend_sm90"] * 3 + ["attend_sm90_wide"]
    for kernel in gluon:
        assert "wgmma" in kernel.assembly and "cp.async" in kernel.assembly and kernel.spilled <= 128
    assert 2 * (gluon[2].shared + 1024) <= 228 * 1024, "two FP8 programs must fit on a processor"
    assert gluon[0].spilled == gluon[1].spilled == 0
    assert "cp.async" in portable.assembly


@pytest.mark.parametrize(
    ("arch", "shapes", "newest"),
    [
        ("sm80", ["16 heads", "fp8"], False),
        ("sm89", ["128 heads", "fp8", "float32", "wide", "unaligned"], False),  # the least shared memory
        ("sm90", ["fp8"], False),
        ("sm100", ["128 heads"], False),
        ("sm120", ["16 heads"], True),
        ("gfx942", ["128 heads", "float32", "unaligned"], False),
        ("gfx942", ["16 heads"], True),
    ],
)
def test_the_triton_route_fits(arch, shapes, newest):
    kernels = compiled(arch, [("triton", shape) for shape in shapes], newest)
    assert len(kernels) == len(shapes)
    assert ("mma" if arch.startswith("sm") else "v_mfma") in kernels[0].assembly
