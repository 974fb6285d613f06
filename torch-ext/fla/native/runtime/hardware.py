"""What routes and launch settings need to know about a device, as a plain value that tests can make up."""

import functools
import importlib.util
import os
from dataclasses import dataclass

import torch

from . import compat


@dataclass(frozen=True)
class Hardware:
    kind: str  # "cuda", "rocm", "interpreter" (CPU tensors under TRITON_INTERPRET=1), or torch's device type
    arch: str = ""  # "sm90", "gfx950"
    sm_count: int = 1  # streaming multiprocessors, or AMD's compute units
    shared_bytes: int = 0  # the most that one program may use
    triton: tuple[int, int] | None = None  # major and minor version; None where it is not installed

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, 90 for Hopper; 0 on other hardware."""
        return int(self.arch[2:]) if self.kind == "cuda" else 0

    @property
    def has_mma_sync(self) -> bool:
        """Whether that is its only matrix instruction, as on NVIDIA from sm80, but for Hopper and Blackwell servers."""
        return self.arch.startswith(("sm8", "sm12"))

    @property
    def has_tensor_memory(self) -> bool:
        """Whether it is a Blackwell server, whose products accumulate there."""
        return 100 <= self.capability < 120

    @property
    def is_rdna(self) -> bool:
        """Whether it is one of AMD's graphics cards, whose warps have half the lanes, and so half the registers."""
        return self.arch.startswith(("gfx10", "gfx11", "gfx120"))

    @property
    def is_accelerator(self) -> bool:
        return self.kind not in ("cpu", "interpreter", "meta")

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= 90

    @property
    def has_tma(self) -> bool:
        return self.capability >= 90


def _triton_version() -> tuple[int, int] | None:
    return None if importlib.util.find_spec("triton") is None else compat.triton_version()


@functools.cache
def describe(device: torch.device) -> Hardware:
    if device.type == "cpu":
        if os.environ.get("TRITON_INTERPRET") == "1":
            # A few SMs, so that the interpreter also takes the paths that split work among them.
            return Hardware("interpreter", sm_count=16, shared_bytes=1 << 30, triton=_triton_version())
        return Hardware("cpu")
    if device.type != "cuda":
        return Hardware(device.type, triton=_triton_version())
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        arch = card.gcnArchName.partition(":")[0]
        shared = (160 if arch == "gfx950" else 64) * 1024
        return Hardware("rocm", arch, card.multi_processor_count, shared, _triton_version())
    shared = card.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Hardware("cuda", f"sm{card.major}{card.minor}", card.multi_processor_count, shared, _triton_version())


def triton_unsupported(hardware: Hardware, dtype: torch.dtype) -> str | None:
    """Why none of our Triton kernels can run on this hardware with inputs of this type."""
    if hardware.kind not in ("cuda", "rocm", "interpreter"):
        hint = " (CPU tensors need TRITON_INTERPRET=1)" if hardware.kind == "cpu" else ""
        return f"needs an NVIDIA or AMD GPU, got {hardware.kind}{hint}"
    if hardware.triton is None:
        return "needs Triton, which is not installed"
    if hardware.triton < compat.OLDEST_TRITON:
        return f"needs Triton 3.6 or later, got {hardware.triton[0]}.{hardware.triton[1]}"
    if hardware.kind == "cuda" and hardware.capability < 80:
        return f"needs sm80 or later, got {hardware.arch}"
    if hardware.kind == "interpreter" and dtype != torch.float32:
        return f"needs float32 in Triton's interpreter, got {dtype}"
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return f"needs bfloat16, float16 or float32, got {dtype}"
    return None


def gluon_unsupported(hardware: Hardware) -> str | None:
    """Gluon's API moves between releases, so its kernels run only on those that the tests compile them with."""
    if hardware.triton is None or not compat.OLDEST_TRITON <= hardware.triton <= compat.NEWEST_TRITON:
        return f"needs Triton 3.6 to 3.9, got {'.'.join(map(str, hardware.triton or ['none']))}"
    return None
