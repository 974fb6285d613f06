"""For `kernels benchmark`. The reference that it checks and times beside each op is the bundle's own in plain torch."""

import torch
import torch.nn.functional as F
from kernels.benchmark import Benchmark
from torch import Tensor


class DeltaRule(Benchmark):
    """One sequence's prefill, with Qwen3.5's and Kimi Linear's heads. On a CPU it is far shorter."""

    seed = 0

    def _draw(self, heads: int, gate_channels: list[int]) -> None:
        def normal(*shape: int) -> Tensor:
            return torch.randn(1, 64 if self.device == "cpu" else 8192, *shape, device=self.device)

        q, k, v = normal(heads, 128).bfloat16(), normal(heads, 128).bfloat16(), normal(32, 128).bfloat16()
        self.inputs = q, k, v, -F.softplus(normal(32, *gate_channels) - 4), normal(32).sigmoid()

    def _run(self, op: str, backend: str) -> Tensor:
        return getattr(self.kernel, op)(*self.inputs, use_qk_l2norm_in_kernel=True, backend=backend)[0]

    def setup_gdn(self) -> None:
        self._draw(16, [])

    def benchmark_gdn(self) -> None:
        self.out = self._run("chunk_gated_delta_rule", "auto")

    def verify_gdn(self) -> Tensor:
        return self._run("chunk_gated_delta_rule", "torch")

    def setup_kda(self) -> None:
        self._draw(32, [128])

    def benchmark_kda(self) -> None:
        self.out = self._run("chunk_kda", "auto")

    def verify_kda(self) -> Tensor:
        return self._run("chunk_kda", "torch")
