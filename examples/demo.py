#!/usr/bin/env python3
"""Load a build through `kernels`, run each op, and check it against plain torch in float64."""

import argparse
import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import kernels
import torch
import torch.nn.functional as F
from torch import Tensor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
TOLERANCE = 8e-3 if DEVICE == "cuda" else 1e-4
Check = tuple[str, Callable[[], Any], Any]  # a name, a call that returns tensors, and what they should be


def normal(*shape: int, dtype: torch.dtype = DTYPE) -> Tensor:
    return torch.randn(*shape, dtype=dtype, device=DEVICE)


def recurrence(x: Sequence[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    """The delta rule, one token at a time."""
    q, k, v, g, beta = x
    q, k = (F.normalize(y.double(), dim=-1).repeat_interleave(v.shape[2] // y.shape[2], 2) for y in (q, k))
    decay, state, outputs = g.double().exp().view(*beta.shape, -1, 1), state.double(), []
    for t in range(q.shape[1]):
        state = decay[:, t] * state
        surprise = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", beta[:, t].double(), k[:, t], surprise)
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state) * q.shape[3] ** -0.5)
    return torch.stack(outputs, 1), state


def delta_rule(chunk: Any, recurrent: Any, update: Any, per_channel: bool) -> Iterator[Check]:
    B, T, H, HV, D = (2, 500, 2, 4, 128) if DEVICE == "cuda" else (1, 150, 2, 4, 64)
    g = -F.softplus(normal(B, T, HV, *[D] * per_channel, dtype=torch.float32) - 4)
    x = [normal(B, T, H, D), normal(B, T, H, D), normal(B, T, HV, D), g, normal(B, T, HV).sigmoid()]
    state, d_o = normal(B, HV, D, D, dtype=torch.float32), normal(B, T, HV, D)
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}

    def gradients(forward: Callable[..., Any]) -> tuple[Tensor, ...]:
        leaves = [tensor.detach().requires_grad_() for tensor in x]
        return torch.autograd.grad((forward(*leaves)[0] * d_o).sum(), leaves)

    yield chunk.__name__, lambda: chunk(*x, **options), recurrence(x, state)
    expected = gradients(lambda *leaves: recurrence(leaves, state))
    yield f"{chunk.__name__} + backward", lambda: gradients(lambda *leaves: chunk(*leaves, **options)), expected

    q, k, v, g, beta = (tensor[:, :1] for tensor in x)
    expected = recurrence([q, k, v, g, beta], state)
    yield recurrent.__name__, lambda: recurrent(q, k, v, g, beta=beta, **options), expected
    pool = state.clone()
    yield update.__name__, lambda: (update(q, k, v, g, beta, pool, use_qk_l2norm_in_kernel=True), pool), expected


def mla(fla: Any) -> Iterator[Check]:
    B, length, page, scale = 2, 1000, 64, 192**-0.5
    q, cache = normal(B, 16, 576), normal(B * 16, page, 1, 576)
    table = torch.randperm(len(cache), dtype=torch.int32, device=DEVICE).view(B, -1)
    starts, lengths = torch.arange(B + 1, dtype=torch.int32, device=DEVICE), table.new_full([B], length)
    keys = cache[table].view(B, -1, 576)[:, :length].double()
    expected = (q.double() @ keys.mT * scale).softmax(-1) @ keys[..., :512]
    yield (
        "mla_decode_fwd",
        lambda: [fla.mla_decode_fwd(q, cache, None, starts, lengths, length, table, scale)],
        [expected],
    )


def convolution_and_norm(fla: Any) -> Iterator[Check]:
    x, weight = normal(2, 300, 256).mT, normal(256, 4)
    expected = F.silu(F.conv1d(F.pad(x.double(), (3, 0)), weight.double()[:, None], groups=256))
    yield "causal_conv1d_fn", lambda: [fla.causal_conv1d_fn(x, weight, activation="silu")], [expected]
    past, token = x[:, :, -5:-1].contiguous(), x[:, :, -1:].contiguous()
    yield (
        "causal_conv1d_update",
        lambda: [fla.causal_conv1d_update(token, past, weight, None, "silu")],
        [expected[..., -1:]],
    )

    rows, gate, gain = normal(600, 128), normal(600, 128), normal(128)
    expected = F.rms_norm(rows.double(), [128], gain.double(), 1e-6) * F.silu(gate.double())
    yield "rms_norm_gated", lambda: [fla.rms_norm_gated(rows, gate, gain)], [expected]


def checks(fla: Any) -> Iterator[Check]:
    gdn = fla.chunk_gated_delta_rule, fla.fused_recurrent_gated_delta_rule, fla.gated_delta_rule_update
    yield from delta_rule(*gdn, per_channel=False)
    yield from delta_rule(fla.chunk_kda, fla.fused_recurrent_kda, fla.kda_update, per_channel=True)
    yield from mla(fla)
    yield from convolution_and_norm(fla)


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    wait = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    result = call()
    wait()
    return result, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "build",
        nargs="?",
        type=lambda text: Path(text).expanduser(),
        default=Path(__file__).resolve().parents[1] / "build",
    )
    build = parser.parse_args().build
    if not any(build.glob("torch-*")):
        sys.exit(f"error: {build} holds no build; `make build` makes one")
    fla, seconds = timed(lambda: kernels.get_local_kernel(build))
    if DEVICE == "cuda":
        where = f"{torch.cuda.get_device_name()}, with our kernels unless a line says otherwise"
        logging.basicConfig(format="%(message)s", stream=sys.stdout)
        logging.getLogger("fla_bundle").setLevel(logging.INFO)
    else:
        where = "the CPU, with the torch route"
    print(f"Loaded the bundle in {seconds:.2f} s. Running on {where}.\n")

    torch.manual_seed(0)
    print(f"{'':36}{'error':>8}{'first call':>13}{'later calls':>14}")
    wrong = []
    for name, call, expected in checks(fla):
        results, first = timed(call)
        error = torch.stack([(a - b).norm() / b.double().norm() for a, b in zip(results, expected, strict=True)]).max()
        later = min(timed(call)[1] for _ in range(3))
        print(f"{name:36}{error:8.1e}{first:11.2f} s{later * 1e3:11.2f} ms", flush=True)
        wrong += [] if error <= TOLERANCE else [name]
    if wrong:
        sys.exit(f"error: beyond {TOLERANCE}: {', '.join(wrong)}")
    print(f"\nEvery result is within {TOLERANCE} of the reference.")


if __name__ == "__main__":
    main()
