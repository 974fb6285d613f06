"""Which calls the chunked kernels take."""

import torch

from ...runtime import hardware
from ...runtime.hardware import Hardware
from ..call import DeltaCall, Variant


def unsupported(call: DeltaCall) -> str | None:
    x, options, card = call.inputs, call.options, call.hardware
    if reason := hardware.triton_unsupported(card, x.q.dtype):
        return reason
    if card.is_rdna and options.backend == "auto":
        return f"needs backend='triton' on {card.arch}, whose registers are too few for these kernels to be fast"
    if options.return_intermediate_states and options.chunk_size != 64:
        return f"returns intermediate states only for chunk_size 64, got {options.chunk_size}"
    if x.q.dtype == torch.float32 and card.has_tensor_memory:
        return f"needs bfloat16 or float16 on {card.arch}, whose tensor memory cannot hold the float32 products"
    most_keys = _most_key_channels(x.q.dtype, card)
    if x.q.shape[3] > most_keys:
        return f"needs a key size of at most {most_keys} for {x.q.dtype} on this device, got {x.q.shape[3]}"
    if x.v.shape[3] > 512:
        return f"needs a value size of at most 512, got {x.v.shape[3]}"
    return None


def gluon_unsupported(call: DeltaCall) -> str | None:
    """Why none of our Gluon kernels can take part in this call."""
    card = call.hardware
    if card.arch != "sm90" and not card.has_mma_sync:
        return f"needs an NVIDIA card other than a Blackwell server, got {card.arch or card.kind}"
    x = call.inputs
    K, V = x.k.shape[3], x.v.shape[3]
    if x.q.dtype not in (torch.bfloat16, torch.float16):
        return f"needs bfloat16 or float16, got {x.q.dtype}"
    if K % 8 or V % 8 or K > 128:
        return f"needs K and V to be multiples of 8, and K at most 128, got K={K} and V={V}"
    return hardware.gluon_unsupported(card) or unsupported(call)


def takes_hoppers_set(call: DeltaCall) -> bool:
    """Any other call on the Gluon route takes the set for `mma.sync`, which Hopper also has."""
    x = call.inputs
    has_values = call.options.variant is Variant.GDN or 64 < x.v.shape[3] <= 128
    return call.hardware.arch == "sm90" and 64 < x.k.shape[3] <= 128 and has_values and x.g.dtype != torch.float64


def _most_key_channels(dtype: torch.dtype, card: Hardware) -> int:
    """A program holds whole keys, so shared memory bounds their size, and on Blackwell tensor memory too."""
    has_room = card.kind == "interpreter" or (card.capability == 90 and dtype != torch.float32)
    return 256 if has_room else 128
