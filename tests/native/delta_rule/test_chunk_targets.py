"""The chunked kernels compile for each target, use its matrix instructions, and fit its memories."""

import pytest
import torch
from support.cards import route_of
from support.delta_rule import CHUNK
from support.targets import NEWEST_TRITON, TARGETS, compile_elsewhere, hardware_of, swizzles, unset_registers

pytestmark = pytest.mark.targets

MATRIX_INSTRUCTION = {
    "sm80": "mma.sync",
    "sm89": "mma.sync",
    "sm90": "wgmma.mma_async",
    "sm100": "tcgen05.mma",
    "sm120": "mma.sync",
    "gfx942": "v_mfma",
    "gfx950": "v_mfma",
}


def launches(hardware, kda, dtype, K, V, HV, packed, lengths=(4096,), train=True):
    def empty(*shape, kind=dtype):
        return torch.empty(shape, dtype=getattr(torch, kind), device="meta")

    for T in lengths:
        x = [empty(1, T, heads, size).requires_grad_(train) for heads, size in ((HV // 2, K), (HV // 2, K), (HV, V))]
        x += [empty(1, T, HV, *([K] if kda else []), kind="float32"), empty(1, T, HV)]
        options = {"A_log": empty(HV), "dt_bias": empty(HV * (K if kda else 1)), "backend": "triton"}
        options |= dict.fromkeys(["use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"], True)
        o = CHUNK["kda" if kda else "gdn"](*x, cu_seqlens=empty(4, kind="int32") if packed else None, **options)[0]
        if train:
            o.backward(torch.empty_like(o))


def check(arch, kernels):
    names = {kernel.name for kernel in kernels}
    assert {"scan", "gradients"} <= names
    for kernel in kernels:
        assert kernel.shared <= TARGETS[arch][1] * 1024, kernel.name
        assert kernel.tensor_memory <= 512, kernel.name
        if kernel.name in ("scan", "summarise", "prepare_kda", "gradients"):
            assert MATRIX_INSTRUCTION[arch] in kernel.assembly, kernel.name


@pytest.mark.parametrize("kda", [False, True], ids=["gdn", "kda"])
@pytest.mark.parametrize("arch", ["sm80", "sm89", "sm90", "sm100", "gfx942", "gfx950"])
def test_compiles_for_each_target(arch, kda):
    few_heads = arch in ("sm89", "sm100", "gfx950")  # so that the time split's kernels are built too
    kernels = compile_elsewhere(arch, launches, kda, "bfloat16", 128, 128, 4 if few_heads else 128, kda)
    check(arch, kernels)
    assert ("chain" in {kernel.name for kernel in kernels}) == few_heads
    for kernel in kernels:
        if kernel.name == "scan" and arch.startswith("sm"):
            assert ("cp.async.bulk.tensor" in kernel.assembly) == (arch in ("sm90", "sm100"))
            assert kernel.spilled == 0 or arch != "sm90"


@pytest.mark.parametrize(("arch", "kda"), [("sm90", False), ("sm100", True), ("gfx950", False)])
def test_compiles_with_the_newest_triton(arch, kda):
    check(arch, compile_elsewhere(arch, launches, kda, "bfloat16", 128, 128, 4, kda, triton=NEWEST_TRITON, once=True))


@pytest.mark.parametrize(
    ("arch", "kda", "dtype", "K"),
    [("sm90", True, "float16", 256), ("sm90", True, "float32", 64), ("sm120", False, "float32", 64)],
)
def test_other_dtypes_and_key_sizes_fit(arch, kda, dtype, K):
    check(arch, compile_elsewhere(arch, launches, kda, dtype, K, 64, 128, False))


@pytest.mark.parametrize(
    ("arch", "dtype", "K", "reason"),
    [
        ("sm100", torch.float32, 128, "tensor memory"),
        ("sm100", torch.bfloat16, 256, "at most 128"),
        ("sm90", torch.float32, 256, "at most 128"),
    ],
)
def test_what_would_not_fit_is_refused(arch, dtype, K, reason):
    like = torch.empty(1, 64, 1, K, dtype=dtype, device="meta")
    with pytest.raises(ValueError, match=reason):
        route_of(hardware_of(arch), CHUNK["kda"], like, like, like, like, like[..., 0], backend="triton")


def test_a_new_length_compiles_nothing():
    """The first call is too short to be split, and its odd sizes change what each stride is a multiple of."""
    shape = False, "bfloat16", 60, 20, 2, False
    first = compile_elsewhere("sm90", launches, *shape, [3], False)
    later = compile_elsewhere("sm90", launches, *shape, [3, 1, 16, 64, 65, 4096, 100_001], False)
    assert [kernel.name for kernel in later] == [kernel.name for kernel in first]
    assert "summarise" in {kernel.name for kernel in first}


def test_mixed_swizzles_are_noticed():
    wide = "or.b64 \t%rd7, %rd5, 4611686293305294848;\nadd.s64 \t%rd8, %rd5, 4611686293305294850;\n"
    assert swizzles(wide + "add.s64 \t%rd1, %rd2, -64;\n") == {1}
    assert swizzles(wide + "add.s64 \t%rd9, %rd5, -9223371899415822272;\n") == {1, 2}


def test_a_register_that_was_never_written_is_noticed():
    written = "/*0010*/ UMOV UR31, URZ ;\n/*0020*/ ULDC.64 UR8, c[0x0][0x208] ;\n"
    used = "/*0030*/ UIADD3.X UR11, UR31, -0x7fffffe0, URZ, UP0, !UPT ;\n"
    used += "/*0040*/ UIADD3.X UR5, UR9, URZ, URZ, UP0, !UPT ;\n"
    assert unset_registers(used) == {9, 31}
    assert unset_registers(written + used) == set()
