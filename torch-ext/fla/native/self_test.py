"""`fla.self_test()`: every op on this device, beside the torch route in float32."""

import contextlib
import dataclasses
import math
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import vendored
from .conv.api import causal_conv1d_fn, causal_conv1d_update
from .delta_rule import api as delta_rule
from .mla.api import mla_decode_fwd
from .norm.api import rms_norm_gated
from .runtime import compat, hardware, replay
from .runtime.routing import chosen_routes
from .step.api import gated_delta_net_step, kda_step

BOUND = 8e-3  # On the error by norm.
Run = Callable[[Sequence[Tensor], str], Sequence[Tensor]]  # From some inputs and a backend, to the results.


class Outcome(NamedTuple):
    op: str
    route: str
    error: float  # The worst of its results.
    first_seconds: float  # It includes compiling.
    later_seconds: float
    failure: str | None = None  # The exception that it raised.

    @property
    def passed(self) -> bool:
        return self.error <= BOUND

    def __str__(self) -> str:
        if self.failure:
            return f"{self.op:36}{self.route:10}FAILED: {self.failure}"
        times = f"{self.first_seconds:10.2f} s{self.later_seconds * 1e3:11.2f} ms"
        return f"{self.op:36}{self.route:10}{self.error:8.1e}{times}{'' if self.passed else '  WRONG'}"


@dataclasses.dataclass(frozen=True)
class SelfTest:
    versions: dict[str, str]
    outcomes: list[Outcome]

    @property
    def passed(self) -> bool:
        return all(outcome.passed for outcome in self.outcomes)


def _with_gradients(run: Run) -> Run:
    def step(inputs: Sequence[Tensor], backend: str) -> Sequence[Tensor]:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        output = run(leaves, backend)[0]
        slope = torch.arange(output.numel(), device=output.device).view(output.shape).cos().bfloat16()
        return output.detach(), *torch.autograd.grad(output, leaves, slope.to(output.dtype))

    return step


def _delta_rule_cases(normal: Callable[..., Tensor], family: str, channels: list[int]) -> Iterator[Any]:
    q, k, v, state = normal(2, 200, 2, 128), normal(2, 200, 2, 128), normal(2, 200, 2, 128), normal(2, 2, 128, 128)
    tokens = [q, k, v, -F.softplus(normal(2, 200, 2, *channels).float() - 4), normal(2, 200, 2).sigmoid()]
    one_token, options = [tensor[:, :1] for tensor in tokens], {"use_qk_l2norm_in_kernel": True}

    def whole(name: str) -> Run:
        op, more = getattr(delta_rule, name), {"initial_state": state.float(), "output_final_state": True, **options}
        return lambda x, backend: op(*x[:4], beta=x[4], backend=backend, **more)  # type: ignore[no-any-return]

    def update(x: Sequence[Tensor], backend: str) -> Sequence[Tensor]:
        pool = state.to(torch.float32, copy=True)
        return getattr(delta_rule, f"{family}_update")(*x, pool, backend=backend, **options), pool

    def step(x: Sequence[Tensor], backend: str) -> Sequence[Tensor]:
        pools = x[4].clone(), state.to(torch.float32, copy=True)
        return block_step(*x[:4], *pools, *x[5:], backend=backend), *pools

    block_step: Any = kda_step if channels else gated_delta_net_step
    projections = normal(2, 1, 768), normal(2, 1, 256), normal(2, 1, 2, *channels), normal(2, 1, 2)
    yield (
        block_step.__name__,
        step,
        [*projections, normal(2, 768, 4), normal(768, 4), normal(128), normal(2), normal(2, *channels)],
    )
    yield f"chunk_{family}", whole(f"chunk_{family}"), tokens
    yield f"chunk_{family} + backward", _with_gradients(whole(f"chunk_{family}")), tokens
    yield f"fused_recurrent_{family}", whole(f"fused_recurrent_{family}"), one_token
    yield f"{family}_update", update, one_token


def _cases(device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, Run, Sequence[Tensor]]]:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    def attend(x: Sequence[Tensor], backend: str) -> Sequence[Tensor]:
        starts, table = torch.arange(3, device=device).int(), torch.arange(32, device=device).int().view(2, 16)
        lengths = starts.new_tensor([1000, 70])
        return mla_decode_fwd(x[0], x[1], None, starts, lengths, 1000, table, 0.07, return_lse=True, backend=backend)  # type: ignore[return-value]

    def convolve(x: Sequence[Tensor], backend: str) -> Sequence[Tensor]:
        return [causal_conv1d_fn(x[0], x[1], None, "silu", backend=backend)]

    def update(x: Sequence[Tensor], backend: str) -> Sequence[Tensor]:
        state = x[2].clone()
        return causal_conv1d_update(x[0], state, x[1], None, "silu", backend=backend), state

    def norm(x: Sequence[Tensor], backend: str) -> Sequence[Tensor]:
        return [rms_norm_gated(x[0], x[1], x[2], backend=backend)]

    yield from _delta_rule_cases(normal, "gated_delta_rule", [])
    yield from _delta_rule_cases(normal, "kda", [128])
    yield "mla_decode_fwd", attend, [normal(2, 16, 576), normal(32, 64, 1, 576)]
    yield "causal_conv1d_fn + backward", _with_gradients(convolve), [normal(2, 300, 256).mT, normal(256, 4)]
    yield "causal_conv1d_update", update, [normal(2, 256, 1), normal(256, 4), normal(2, 256, 4)]
    yield "rms_norm_gated + backward", _with_gradients(norm), [normal(600, 128), normal(600, 128), normal(128)]


def _timed(run: Run, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], float]:
    start = time.perf_counter()
    results = run(inputs, "auto")
    if inputs[0].device.type != "cpu":
        torch.accelerator.synchronize(inputs[0].device)
    return results, time.perf_counter() - start


def _outcome(name: str, run: Run, inputs: Sequence[Tensor]) -> Outcome:
    replay.programs.clear()  # A replayed call would not say which route it takes.
    with chosen_routes() as routes:
        try:
            # The later calls are traced and then replayed, so each way of launching is checked.
            calls = [_timed(run, inputs) for _ in range(4)]
            expected = run([tensor.float() for tensor in inputs], "torch")
            pairs = [pair for results, _ in calls for pair in zip(results, expected, strict=True)]
            error = float(torch.stack([(found.float() - right).norm() / right.norm() for found, right in pairs]).max())
        except Exception as failure:  # The report is for a card on which something may be broken.
            return Outcome(
                name, routes[0] if routes else "none", math.nan, 0, 0, f"{type(failure).__name__}: {failure}"
            )
    return Outcome(name, routes[0], error, calls[0][1], min(seconds for _, seconds in calls[1:]))


def _versions(device: torch.device) -> dict[str, str]:
    card = hardware.describe(device)
    name = f"{torch.cuda.get_device_name(device)} ({card.arch})" if device.type == "cuda" else card.kind
    versions = {"device": name, "python": platform.python_version(), "torch": str(torch.__version__)}
    versions["triton"] = ".".join(map(str, compat.triton_release())) if card.triton else "not used"
    with contextlib.suppress(ImportError):
        versions["upstream"] = vendored.attribute("__version__")
    return {**versions, "bundle": __name__.partition(".")[0]}


def self_test(device: torch.device | str | None = None) -> SelfTest:
    """Runs each op with its default route against the torch route, and prints a report to paste into a bug report.

    Args:
        device: by default the current GPU, or the CPU if there is none.

    Returns:
        The report, with `passed`, `versions`, and for each op an outcome with its `route`, `error` and times.
    """
    where = torch.empty(0, device=device or torch.accelerator.current_accelerator(check_available=True) or "cpu").device
    report = SelfTest(_versions(where), [])
    print("; ".join(f"{name} {version}" for name, version in report.versions.items()))
    print(f"{'':36}{'route':10}{'error':>8}{'first call':>12}{'later calls':>14}")
    dtype = torch.float32 if hardware.describe(where).kind == "interpreter" else torch.bfloat16
    with torch.inference_mode(False), torch.enable_grad():
        for case in _cases(where, dtype):
            report.outcomes.append(_outcome(*case))
            print(report.outcomes[-1], flush=True)
    print(f"Every result is within {BOUND} of the torch route." if report.passed else "Some ops FAILED or are WRONG.")
    return report
