"""Inputs and peers that the delta-rule suites share."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .cases import Request

REGIMES = {"short memory": 1.0, "long memory": 1e-3}  # the log-gate's size: some kernels drop history that has decayed


@dataclass(frozen=True)
class Shape:
    kda: bool
    batch: int
    length: int
    heads: int
    value_heads: int
    key_size: int = 128
    value_size: int = 128
    packed: tuple[int, ...] = ()  # the lengths of sequences that share one row
    views: bool = False  # q, k and v are slices of one buffer
    resets: bool = False  # every other channel's log-gate is near -20, which makes KDA's backward take all its levels
    normalised: bool = False  # q and k have length 1 already, and the kernel's norm is off

    def __str__(self) -> str:
        label = f"{self.batch}×{self.length}, {self.heads}/{self.value_heads}"
        if (self.key_size, self.value_size) != (128, 128):
            label += f", K={self.key_size}, V={self.value_size}"
        label += f", {len(self.packed)} packed" if self.packed else ""
        label += f", the longest {max(self.packed)}" if len(set(self.packed)) > 1 else ""
        return label + ", views" * self.views + ", strong gates" * self.resets + ", normalised" * self.normalised

    def asked(self, request: Request) -> "Shape":
        """This shape with the command line's sizes."""
        sizes = {name: size for name, size in vars(request).items() if size and name in vars(self)}
        if request.heads and not request.value_heads:
            sizes["value_heads"] = request.heads * (self.value_heads // self.heads)
        shape = replace(self, **sizes)
        if shape.value_heads % shape.heads:
            raise ValueError(f"--value-heads must be a multiple of --heads, got {shape.value_heads} and {shape.heads}")
        return shape

    def cu_seqlens(self, device: torch.device) -> Tensor | None:
        return torch.tensor([0, *accumulate(self.packed)], dtype=torch.int32, device=device) if self.packed else None


def make_inputs(shape: Shape, decay: float, device: torch.device) -> dict[str, Tensor]:
    """bfloat16 q, k, v and beta, and a float32 log-gate. The CPU gets float32, which the interpreter needs."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    tokens, H, HV = (shape.batch, shape.length), shape.heads, shape.value_heads
    widths = [H * shape.key_size, H * shape.key_size, HV * shape.value_size]
    if shape.views:
        q, k, v = torch.randn(*tokens, sum(widths), dtype=dtype, device=device).split(widths, -1)
    else:
        q, k, v = (torch.randn(*tokens, width, dtype=dtype, device=device) for width in widths)
    decays = torch.full([shape.key_size] if shape.kda else [], decay, device=device)
    if shape.resets:
        decays[::2] = 20
    q, k = q.unflatten(2, (H, -1)), k.unflatten(2, (H, -1))
    if shape.normalised:
        q, k = (tensor.copy_(F.normalize(tensor.float(), dim=-1)) for tensor in (q, k))
    return {
        "q": q,
        "k": k,
        "v": v.unflatten(2, (HV, -1)),
        "g": -decays * (0.5 + torch.rand(*tokens, HV, *decays.shape, device=device)),
        "beta": torch.randn(*tokens, HV, dtype=dtype, device=device).sigmoid(),
    }


def worst_error(results: Any, references: Any) -> float:
    """The largest ‖result − reference‖ / ‖reference‖, and NaN if any is."""
    errors = [(a.float() - b).norm() / b.norm() for a, b in zip(results, references, strict=True)]
    return float(torch.stack(errors).max())


Forward = Callable[..., tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Peer:
    """Another library's kernel. Its inputs are put in the form that it wants before the clock starts."""

    inputs: list[Tensor]
    forward: Forward
    has_backward: bool = True


def _bounds(shape: Shape, device: torch.device) -> Tensor:
    """For a peer that has no batch axis."""
    lengths = shape.packed or [shape.length] * shape.batch
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def _flash_infer(shape: Shape, x: list[Tensor]) -> Peer:
    options = {"cu_seqlens": _bounds(shape, x[2].device), "max_seqlen": max(shape.packed or [shape.length])}

    def forward(*inputs: Tensor) -> tuple[Tensor, Tensor]:
        op = importlib.import_module("flashinfer.gdn_prefill").chunk_gated_delta_rule
        o, state = op(*inputs, output_final_state=True, **options)
        return o.view(x[2].shape), state.mT

    return Peer([tensor.flatten(0, 1) for tensor in (*x[:3], x[3].exp(), x[4])], forward, has_backward=False)


def _flash_qla(shape: Shape, x: list[Tensor]) -> Peer:
    cu_seqlens = shape.cu_seqlens(x[2].device)

    def forward(*inputs: Tensor) -> tuple[Tensor, Tensor]:
        op = importlib.import_module("flash_qla").chunk_gated_delta_rule
        return op(*inputs, output_final_state=True, cu_seqlens=cu_seqlens)  # type: ignore[no-any-return]

    return Peer(x, forward)


def _cudnn(shape: Shape, x: list[Tensor]) -> Peer:
    B, T, HV, _ = x[2].shape
    cu_seqlens = _bounds(shape, x[2].device)
    name, plan = ("kimi_delta_attention", "kda") if x[3].ndim == 4 else ("gated_delta_net", "gdn")
    hopper = {"plan_name": f"{plan}_hopper_cuda"} if torch.cuda.get_device_capability() == (9, 0) else {}

    def forward(*inputs: Tensor) -> tuple[Tensor, Tensor]:
        op = getattr(importlib.import_module("cudnn.linear_attention"), name)
        o, state = op(*(tensor.flatten(0, 1) for tensor in inputs), cu_seqlens, output_final_state=True, **hopper)
        return o.unflatten(0, (B, T)), state.mT

    # Its Hopper engine has no grouped heads.
    return Peer([tensor.repeat_interleave(HV // tensor.shape[2], 2) for tensor in x[:2]] + x[2:], forward)


def _flash_kda(shape: Shape, x: list[Tensor]) -> Peer:
    B, _, HV, K = x[3].shape
    packing = {"cu_seqlens": _bounds(shape, x[2].device).long()} if shape.packed else {}
    A_log, dt_bias, lower_bound = x[3].new_zeros(HV), x[3].new_zeros(HV, K), -5.0

    def forward(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        o, state = torch.empty_like(v), A_log.new_empty(len(shape.packed) or B, HV, K, K)
        op = importlib.import_module("flash_kda").fwd
        op(q, k, v, g, beta, K**-0.5, o, A_log, dt_bias, lower_bound, final_state=state, **packing)
        return o, state.mT

    logits = [torch.logit(tensor).to(x[2].dtype) for tensor in (x[3] / lower_bound, x[4])]
    return Peer(x[:3] + logits, forward, has_backward=False)


def installed_peers(shape: Shape, inputs: dict[str, Tensor]) -> dict[str, Peer]:
    """They run only where q and k come normalised, as not all of them have the norm."""
    makers = {"FlashKDA": ("flash_kda", _flash_kda)} if shape.kda else {"FlashInfer": ("flashinfer", _flash_infer)}
    makers |= {"cuDNN": ("cudnn", _cudnn)} | ({} if shape.kda else {"FlashQLA": ("flash_qla", _flash_qla)})
    if not shape.normalised or shape.views or (shape.key_size, shape.value_size) != (128, 128):
        return {}
    q, k, v, g, beta = inputs.values()
    found = {name: make for name, (module, make) in makers.items() if importlib.util.find_spec(module)}
    return {name: make(shape, [q, k, v, g, beta.float()]) for name, make in found.items()}
