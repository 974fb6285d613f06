"""A launch that repeats with other tensors of the same dtypes, so that only their addresses need looking at."""

from collections.abc import Sequence
from typing import Any

import torch

from .launch import launch


class Relaunch:
    """`kernel` takes tensors first, then `args`, then `constants`."""

    def __init__(self, kernel: Any, device: torch.device, programs: int, *args: Any, **constants: Any) -> None:
        self.kernel, self.device, self.programs, self.args, self.constants = kernel, device, programs, args, constants
        self.index = device.index
        self.compiled: dict[tuple[int, ...], Any] = {}  # by the tensors' alignment, which Triton specialises on

    def __call__(self, tensors: Sequence[torch.Tensor | None]) -> None:
        addresses = [tensor if tensor is None else tensor.data_ptr() for tensor in tensors]
        alignment = tuple([address & 15 for address in addresses if address is not None])
        known = self.compiled.get(alignment)
        if known is None or self.index != torch._C._cuda_getDevice():
            self.compiled[alignment] = launch(
                self.kernel, self.device, (self.programs,), *tensors, *self.args, **self.constants
            )
            return
        compiled, tail = known
        stream = torch._C._cuda_getCurrentRawStream(self.index)
        function, metadata = compiled.function, compiled.packed_metadata
        compiled.run(self.programs, 1, 1, stream, function, metadata, None, None, None, *addresses, *self.args, *tail)
