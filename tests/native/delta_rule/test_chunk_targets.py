"""The chunked kernels compile for each target, use its matrix instructions, and fit its memories."""

import pytest
import torch
from fla_bundle.native.delta_rule.chunk import plan
from support.cards import route_of
from support.delta_rule import CHUNK, UPDATE
from support.targets import (
    NEWEST_TRITON,
    TARGETS,
    compile_elsewhere,
    hardware_of,
    is_serialised,
    meta,
    swizzles,
    unset_registers,
)

pytestmark = pytest.mark.targets

MATRIX_INSTRUCTION = {"sm8": "mma.sync", "sm90": "wgmma.mma_async", "sm100": "tcgen05.mma", "sm12": "mma.sync"}
MATRIX_INSTRUCTION |= {"gfx9": "v_mfma", "gfx1": "v_wmma"}
# The bytes that each thread of a kernel may spill. A kernel that is not named may spill none.
_MMA_SYNC = {"prepare_kda_gluon": 256, "scan_sm80": 160, "summarise_sm80": 160, "gdn_gradients_sm80": 192}
MOST_SPILLED = {
    **{arch: _MMA_SYNC | {"gradients": 640} for arch in ("sm80", "sm86", "sm120")},
    "sm90": {"prepare_kda": 256, "gradients": 1536},
    "sm100": {},
    "gfx942": {"prepare_kda": 256, "gradients": 256},
    "gfx950": {"scan": 384, "summarise": 384, "gradients": 768},
}


def launches(hardware, kda, dtype, K, V, HV, packed, lengths=(4096,), train=True, backend="triton"):
    def empty(*shape, kind=dtype):
        return torch.empty(shape, dtype=getattr(torch, kind), device="meta")

    for T in lengths:
        x = [empty(1, T, heads, size).requires_grad_(train) for heads, size in ((HV // 2, K), (HV // 2, K), (HV, V))]
        x += [empty(1, T, HV, *([K] if kda else []), kind="float32"), empty(1, T, HV)]
        options = {"A_log": empty(HV), "dt_bias": empty(HV * (K if kda else 1)), "backend": backend}
        options |= dict.fromkeys(["use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"], True)
        o = CHUNK["kda" if kda else "gdn"](*x, cu_seqlens=empty(4, kind="int32") if packed else None, **options)[0]
        if train:
            o.backward(torch.empty_like(o))


def check(arch, kernels):
    assert all(any(stage in kernel.name for kernel in kernels) for stage in ("scan", "gradients"))
    (instruction,) = (name for family, name in MATRIX_INSTRUCTION.items() if arch.startswith(family))
    for kernel in kernels:
        assert kernel.shared <= TARGETS[arch][1] * 1024, kernel.name
        assert kernel.tensor_memory <= 512, kernel.name
        if any(stage in kernel.name for stage in ("scan", "summarise", "prepare_kda", "gradients")):
            assert instruction in kernel.assembly, kernel.name


EACH_TARGET = [(arch, kda) for arch in ("sm86", "sm90", "sm100", "gfx942", "gfx950") for kda in (False, True)]


@pytest.mark.parametrize(("arch", "kda"), [*EACH_TARGET, ("sm80", False), ("sm120", False)])  # Those share sm86's set.
def test_compiles_for_each_target(arch, kda):
    """With the kernels that the card gets by default. Hopper's own have their tests, so it gets the portable ones."""
    few_heads = arch == "sm86" or (arch, kda) in [("sm100", False), ("gfx950", True)]  # for the time split's kernels
    call = kda, "bfloat16", 128, 128, 4 if few_heads else 128, kda, [4096], True, "triton" if arch == "sm90" else "auto"
    kernels = compile_elsewhere(arch, launches, *call, once=arch not in ("sm86", "sm100", "gfx942"))
    check(arch, kernels)
    names = {kernel.name for kernel in kernels}
    assert ("chain" in names, "scan_sm80" in names) == (few_heads, hardware_of(arch).has_mma_sync)
    assert not {
        kernel.name: kernel.spilled for kernel in kernels if kernel.spilled > MOST_SPILLED[arch].get(kernel.name, 0)
    }
    for kernel in kernels:
        if kernel.name == "scan" and arch.startswith("sm"):
            assert "cp.async.bulk.tensor" in kernel.assembly


@pytest.mark.filterwarnings("ignore:chunk_.* runs on the upstream route")
@pytest.mark.parametrize("kind", CHUNK)
@pytest.mark.parametrize("arch", ["gfx1100", "gfx1201"])
def test_rdna_takes_upstreams_kernels_unless_ours_are_asked_for(arch, kind):
    like = torch.empty(1, 64, 1, 128, dtype=torch.bfloat16, device="meta")
    x = like, like, like, like if kind == "kda" else like[..., 0], like[..., 0]
    assert route_of(hardware_of(arch), CHUNK[kind], *x) == "upstream"
    assert route_of(hardware_of(arch), CHUNK[kind], *x, backend="triton") == "triton"


def prompts(hardware):
    for kind, update in UPDATE.items():
        q, pool = meta(1, 4096, 16, 128), meta(4, 16, 128, 128, dtype=torch.float32)
        update(q, q, q, q if kind == "kda" else q[..., 0], q[..., 0], pool, meta(1, dtype=torch.int32))


@pytest.mark.parametrize("arch", ["gfx1100", "gfx1201"])
def test_rdna_takes_a_servers_prompts_on_the_decode_kernel_which_does_not_spill(arch):
    kernels = compile_elsewhere(arch, prompts)
    assert [(kernel.name, kernel.spilled) for kernel in kernels] == [("decode_kernel", 0)] * 2


@pytest.mark.parametrize(("arch", "kda"), [("sm100", True), ("gfx950", False)])
def test_compiles_with_the_newest_triton(arch, kda):
    check(arch, compile_elsewhere(arch, launches, kda, "bfloat16", 128, 128, 4, kda, triton=NEWEST_TRITON, once=True))


@pytest.mark.parametrize(
    ("arch", "kda", "dtype", "K"),
    [("sm90", True, "float16", 256), ("sm89", False, "float32", 64)],
)
def test_other_dtypes_and_key_sizes_fit(arch, kda, dtype, K):
    """The most channels, and the widest type in the least shared memory."""
    check(arch, compile_elsewhere(arch, launches, kda, dtype, K, 64, 128, False, once=True))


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


def with_and_without_leads(hardware):
    for leads in False, True:
        with plan.override(leads=leads):
            launches(hardware, False, "bfloat16", 128, 128, 4, False, backend="gluon")


def test_one_chain_for_each_direction_serves_a_split_with_leads_and_without():
    """The batch size decides which of the two a call gets."""
    assert len(compile_elsewhere("sm90", with_and_without_leads, only="chain")) == 2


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


def test_serialised_products_are_noticed():
    last = "/*0020*/ HGMMA.64x64x16.F32.BF16 R88, R44, gdesc[UR12], R88, gsb0 ;\n"
    assert is_serialised(last * 2) and not is_serialised(last.replace(", gsb0", "") + last) and not is_serialised("")
