"""Whether a call may skip its custom op, which costs more host time than a decode step runs for."""

import torch

_PLAIN = (torch.Tensor, torch.nn.Parameter, type(None))


def is_plain_eager(*tensors: torch.Tensor | None) -> bool:
    """True if nothing is tracing or intercepting this call, so that a kernel may be launched directly.

    Autograd is left to the caller: see `needs_grad`.
    """
    if torch.compiler.is_compiling():
        return False
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active() or torch._C._is_tracing():
        return False
    for tensor in tensors:  # noqa: SIM110 (a generator costs a microsecond)
        if type(tensor) not in _PLAIN:
            return False
    return True


def needs_grad(*tensors: torch.Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False
