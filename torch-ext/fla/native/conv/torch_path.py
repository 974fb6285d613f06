"""The convolution in plain torch, differentiated by autograd."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tensors import widened
from .sequences import INVALID, PADDING


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    seq_idx: Tensor | None,
    activation: str,
    dilation: int,
) -> Tensor:
    tokens, span = x.shape[2], (weight.shape[1] - 1) * dilation
    rows = widened(x).mT
    joined = F.pad(rows, (0, 0, span, 0)) if history is None else torch.cat([history.mT.to(rows.dtype), rows], 1)
    sequence = None
    if seq_idx is not None and tokens > 0:
        sequence = F.pad((seq_idx[:, 1:] != seq_idx[:, :-1]).cumsum(1), (span + 1, 0))[..., None]
        is_real = seq_idx[..., None] != PADDING
    taps = weight.to(rows.dtype).mT.contiguous()
    z = rows.new_zeros(rows.shape)
    for j, tap in enumerate(taps.unbind()):
        under = slice(j * dilation, j * dilation + tokens)
        inputs = joined[:, under]
        if sequence is not None:
            inputs = torch.where((sequence[:, under] == sequence[:, span:]) & is_real, inputs, 0)
        z = torch.addcmul(z, inputs, tap)
    if bias is not None:
        z = z + bias.to(z.dtype)
    y = F.silu(z) if activation == "silu" else z
    if seq_idx is not None:
        y = torch.where(seq_idx[..., None] == PADDING, 0, y) * torch.where(seq_idx[..., None] == INVALID, torch.nan, 1)
    return y.to(x.dtype).mT
