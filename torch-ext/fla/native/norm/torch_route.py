"""The gated norm in plain torch, differentiated by autograd."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .call import NormCall


def forward(call: NormCall) -> tuple[Tensor]:
    (x, g, weight, bias), options = call.inputs, call.options
    wide, gate = (tensor.to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in (x, g))
    y = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + options.eps) * weight
    if bias is not None:
        y = y + bias
    gate = F.silu(gate) if options.activation == "silu" else torch.sigmoid(gate)
    return ((y * gate).to(x.dtype).contiguous(),)
