"""Where the sequences of a packed batch start, from each way in which transformers and TRL say so.

Tensors are [batch, tokens] unless a docstring says otherwise. `real` is false on padding, or None without a mask.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime import compat
from ...runtime.checks import Checks

DESCRIPTIONS = ("cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


def bounds_in(kwargs: dict[str, Any]) -> Tensor | None:
    bounds = kwargs.get("cu_seqlens")
    return kwargs.get("cu_seq_lens_q") if bounds is None else bounds


def is_traced(like: Tensor) -> bool:
    """Whether this code is being recorded, so that it cannot branch on a tensor's values."""
    return torch.compiler.is_compiling() or (like.is_cuda and torch.cuda.is_current_stream_capturing())


def require(condition: Tensor, message: str, may_wait: bool) -> None:
    """Raise on the host if we may wait for the device, and otherwise assert on the device."""
    if not may_wait:
        compat.assert_on_device(condition, message)
    elif not condition:
        raise ValueError(message)


def real_tokens(mask: Any, tokens: int) -> Tensor | None:
    """From an `attention_mask` in any of transformers' forms."""
    if isinstance(mask, dict):  # one mask for each type of layer
        mask = mask.get("linear_attention", mask.get("conv"))
    if not isinstance(mask, Tensor):
        return None
    if mask.ndim == 4:  # padding is hidden from every query, itself included
        diagonal = mask[:, 0, :, :tokens].diagonal(dim1=1, dim2=2)
        return diagonal > torch.finfo(mask.dtype).min / 2 if mask.is_floating_point() else diagonal != 0
    return mask[:, -tokens:] != 0


def _after_first(changes: Tensor) -> Tensor:
    return F.pad(changes, (1, 0))


def _latest(marked: Tensor) -> Tensor:
    """For each token, the last marked one up to it, or -1."""
    return torch.where(marked, torch.arange(marked.shape[1], device=marked.device), -1).cummax(1).values


def changes_of(labels: Tensor) -> Tensor:
    """True where a token's label is not that of the token before it."""
    return _after_first(labels[:, 1:] != labels[:, :-1])


def starts_from_bounds(bounds: Tensor, like: Tensor, real: Tensor | None, may_wait: bool) -> Tensor:
    """`bounds` count the tokens of all rows, laid end to end. Tokens outside them are a sequence of padding."""
    checks = Checks("a packed batch")
    checks.cu_seqlens(bounds, "cu_seq_lens_q")
    batch, tokens = like.shape
    if may_wait:
        checks.bounds(bounds.tolist(), batch * tokens, "cu_seq_lens_q")
    bounds = bounds.to(like.device, torch.int64)
    index = torch.arange(batch * tokens, device=like.device).view(batch, tokens)
    if real is not None or batch > 1:
        needed = index[-1:, :1] if real is None else torch.where(real, index, -1)
        message = "cu_seq_lens_q ends too soon: it must count every row's tokens, padding included"
        require(needed.max() < bounds[-1], message, may_wait)
    marks = like.new_zeros(batch * tokens + 1, dtype=torch.bool).index_fill(0, bounds.clamp(0, batch * tokens), True)
    return _after_first(marks[:-1].view(batch, tokens)[:, 1:])


def starts_from_positions(positions: Tensor, real: Tensor | None) -> Tensor:
    """A sequence starts where the position fails to rise. A gap is no start, and padding does not count.

    Vision-language models have positions of [3, batch, tokens], for time, height and width, or of [4, …] with the
    text's before those. Within an image the three go up and down, but only a first token has them all zero.
    """
    if positions.ndim == 3 and positions.shape[0] == 3:
        text, falls = positions[0], (positions[:, :, 1:] == 0).all(0)
    else:
        text, falls = positions[0] if positions.ndim == 3 else positions, None
    if real is None:
        return _after_first(text[:, 1:] <= text[:, :-1] if falls is None else falls)
    text, real = torch.broadcast_tensors(text, real)
    previous = _latest(real)[:, :-1]
    if falls is None:
        falls = text[:, 1:] <= text.gather(1, previous.clamp(min=0))
    return _after_first(falls & real[:, 1:] & (previous >= 0))


def with_padding_apart(starts: Tensor, real: Tensor, may_wait: bool) -> Tensor:
    """Makes each run of padding a sequence of its own, so that the batch needs no mask."""
    resumes = changes_of(real) & real & ~starts & (real.cumsum(1) > 1)
    require(~resumes.any(), "attention_mask hides tokens inside a packed sequence: leave them out instead", may_wait)
    return starts | changes_of(real)


def bounds_from_starts(starts: Tensor) -> Tensor:
    """[sequences + 1], over the rows laid end to end. Its length depends on the values, so this waits for them."""
    firsts = F.pad(starts[:, 1:], (1, 0), value=True)
    bounds = F.pad(firsts.flatten(), (0, 1), value=True).nonzero()[:, 0].int()
    compat.assume(bounds.shape[0] > 1)
    return bounds


def restarting_positions(positions: Tensor | None, starts: Tensor) -> Tensor:
    """`positions` if they break at every start, and otherwise each sequence's own from zero. transformers' attention
    masks learn of the packing only through such breaks."""
    fresh = torch.arange(starts.shape[1], device=starts.device) - _latest(starts).clamp(min=0)
    if positions is None:
        return fresh
    if positions.ndim == 3 and positions.shape[0] == 3:
        return torch.cat([fresh[None], positions.expand(3, *starts.shape)])
    text = positions[0] if positions.ndim == 3 else positions
    text = torch.where((starts & _after_first(text.diff() == 1)).any(), fresh, text)
    if positions.ndim == 3 and positions.shape[0] == 4:
        return torch.cat([text[None], positions[1:].expand(3, *starts.shape)])
    return text


def mask_within_sequences(mask: Any, seq_idx: Tensor) -> Any:
    """The `attention_mask` for a batch whose padding has become sequences. A mask for each query still applies."""
    if isinstance(mask, dict):
        return {kind: mask_within_sequences(each, seq_idx) for kind, each in mask.items()}
    if not isinstance(mask, Tensor):
        return mask
    if mask.ndim != 4:
        return None
    same = seq_idx[:, None, :, None] == seq_idx[:, None, None, :]
    return torch.where(same, mask, torch.finfo(mask.dtype).min) if mask.is_floating_point() else same & mask.bool()
