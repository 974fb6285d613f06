"""The decode kernel compiles for every target, without spills, and for no new length or batch size."""

import pytest
import torch
from fla_bundle.native.delta_rule.call import Call, Inputs, Options, Pool
from fla_bundle.native.delta_rule.decode import Decoder
from support.targets import NEWEST_TRITON, TARGETS, compile_elsewhere, hardware_of, meta

pytestmark = pytest.mark.targets


def decode(hardware, x, options, pool=None):
    Decoder(Call("test", x, options, hardware, recurrent=True), pool)(x, pool)


def decode_steps(hardware):
    for B, T in [(64, 3), (1, 4), (7, 16)]:
        qkv = meta(B, T, 2, 128), meta(B, T, 2, 128), meta(B, T, 4, 128)
        state = meta(B, 4, 128, 128, dtype=torch.float32)
        x = Inputs(*qkv, meta(B, T, 4), meta(B, T, 4), initial_state=state)
        decode(hardware, x, Options(1.0, output_final_state=True))

        qkv = meta(1, T, 2, 96), meta(1, T, 2, 96), meta(1, T, 4, 192)
        rest = meta(4), meta(4 * 96), meta(9, 4, 192, 96), meta(B + 1, dtype=torch.int32)
        fused = Options(1.0, l2norm=True, gate_activation=True, lower_bound=-5.0, beta_sigmoid=1.0, state_v_first=True)
        pool = Pool(meta(B, dtype=torch.int32), meta(1, T, dtype=torch.int64))
        decode(hardware, Inputs(*qkv, meta(1, T, 4, 96), meta(1, T, 4), *rest), fused, pool)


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
        x = Inputs(keys, keys, meta(2, T, 4, V), keys.float(), meta(2, T, 4), initial_state=state)
        decode(hardware, x, Options(1.0, l2norm=True, output_final_state=True))


@pytest.mark.parametrize("arch", TARGETS)
def test_a_state_that_is_not_loaded_in_vectors_stays_in_registers(arch):
    assert [kernel.spilled for kernel in compile_elsewhere(arch, steps_with_no_vectors_to_load)] == [0] * 4
