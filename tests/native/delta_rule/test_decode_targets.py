"""The decode kernel compiles for every target, without spills, and for no new length or batch size."""

import pytest
import torch
from support.delta_rule import FUSED, RECURRENT, UPDATE
from support.targets import NEWEST_TRITON, TARGETS, compile_elsewhere, hardware_of, meta

pytestmark = pytest.mark.targets


def decode_steps(hardware):
    for B, T in [(64, 3), (1, 4), (7, 16)]:
        qkv = meta(B, T, 2, 128), meta(B, T, 2, 128), meta(B, T, 4, 128)
        state = meta(B, 4, 128, 128, dtype=torch.float32)
        RECURRENT["gdn"](*qkv, meta(B, T, 4), beta=meta(B, T, 4), initial_state=state, output_final_state=True)

        qkv = meta(1, T, 2, 96), meta(1, T, 2, 96), meta(1, T, 4, 192)
        pool = meta(9, 4, 192, 96), meta(B, dtype=torch.int32)
        gates = {"A_log": meta(4), "dt_bias": meta(4 * 96), "lower_bound": -5.0, "use_qk_l2norm_in_kernel": True}
        indices = {"cu_seqlens": meta(B + 1, dtype=torch.int32), "token_state_indices": meta(1, T, dtype=torch.int64)}
        UPDATE["kda"](*qkv, meta(1, T, 4, 96), meta(1, T, 4), *pool, **gates, **indices, **FUSED)


@pytest.mark.parametrize(("arch", "triton"), [*((arch, None) for arch in TARGETS), ("sm90", NEWEST_TRITON)], ids=str)
def test_each_signature_compiles_once_and_fits(arch, triton):
    kernels = compile_elsewhere(arch, decode_steps, triton=triton)
    assert len(kernels) == 2
    for kernel in kernels:
        assert kernel.spilled == 0
        assert kernel.shared <= hardware_of(arch).shared_bytes


def steps_with_no_vectors_to_load(hardware):
    """No state, rows of an odd size, and rows with gaps."""
    odd, gaps = meta(2, 4, 128, 100, dtype=torch.float32), meta(2, 4, 128, 256, dtype=torch.float32)[..., ::2]
    for T, V, state in (4, 128, None), (1, 100, None), (4, 100, odd), (4, 128, gaps):
        keys = meta(2, T, 4, 128)
        x = keys, keys, meta(2, T, 4, V), keys.float(), meta(2, T, 4)
        RECURRENT["kda"](*x, initial_state=state, use_qk_l2norm_in_kernel=True, output_final_state=True)


@pytest.mark.parametrize("arch", TARGETS)
def test_a_state_that_is_not_loaded_in_vectors_stays_in_registers(arch):
    assert [kernel.spilled for kernel in compile_elsewhere(arch, steps_with_no_vectors_to_load)] == [0] * 4
