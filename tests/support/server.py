"""A server that makes one call of each update for its whole batch, and checks each request against itself run alone."""

import random
from dataclasses import dataclass, field
from itertools import accumulate

import fla_bundle as fla
import torch

from support.delta_rule import DEVICE, DTYPE, HEADS, SIZES, UPDATE, bound_for, exact
from support.layer_ops import convolution
from support.reference import relative_error

(H, HV), (K, V) = HEADS, SIZES
WIDTHS, TAPS, MOST_DRAFT, ROWS, PREFIX = [H * K, H * K, HV * V], 4, 3, 40, 64
OPTIONS = {"use_qk_l2norm_in_kernel": True, "state_v_first": True}


@dataclass
class Request:
    inputs: list  # x, g and beta, by token
    prompt: int
    has_prefix: bool
    conv_row: int
    done: int = 0
    row: int = -1  # with the state after `done` tokens
    accepted: int = MOST_DRAFT
    outputs: list = field(default_factory=list)


def heads_of(y):
    """q, k and v from the convolution's [1, channels, tokens]."""
    return {
        name: part.unflatten(2, (-1, size))
        for name, part, size in zip("qkv", y.mT.split(WIDTHS, 2), (K, K, V), strict=True)
    }


class Server:
    """Its pools have the engines' layouts, and NaN in every free row."""

    def __init__(self, seed, kind, backend, state_dtype):
        self.draw, self.kind, self.backend = random.Random(seed), kind, backend
        self.generator = torch.Generator(DEVICE).manual_seed(seed)
        self.weight = self.normal(sum(WIDTHS), TAPS)
        self.conv = torch.full((ROWS, TAPS - 2 + MOST_DRAFT, sum(WIDTHS)), torch.nan, dtype=DTYPE, device=DEVICE).mT
        pages = torch.full((ROWS, HV * V * K + 48), torch.nan, dtype=state_dtype, device=DEVICE)
        self.pool = pages[:, 16:-32].unflatten(1, (HV, V, K))
        self.free = self.draw.sample(range(ROWS), ROWS)
        self.prefix, self.prefix_row = self.new_tokens(PREFIX), None
        self.running, self.events = [], set()

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator, device=DEVICE).to(DTYPE)

    def new_tokens(self, count):
        g = -self.normal(count, HV, *[K] * (self.kind == "kda")).float().abs() / 30
        return [self.normal(count, sum(WIDTHS)), g, self.normal(count, HV).sigmoid()]

    def release(self, *rows):
        for row in set(rows) - {self.prefix_row, -1}:
            self.pool[row] = self.conv[row] = torch.nan
            self.free.append(row)  # It is the next to be used.

    def arrive(self):
        has_prefix = self.draw.random() < 0.7
        own = self.draw.choice([1, 2, 9, 20, 45])
        inputs = self.new_tokens(own + self.draw.randint(1, 5))
        if has_prefix:
            inputs = list(map(torch.cat, zip(self.prefix, inputs, strict=True)))
        request = Request(inputs, own + PREFIX * has_prefix, has_prefix, self.free.pop())
        if has_prefix and self.prefix_row is not None:
            request.done, request.row = PREFIX, self.prefix_row
            self.events.add("prefix reused")
        self.running.append(request)

    def schedule(self, request, may_checkpoint):
        """Its tokens for this batch, how many of them will be kept, and its rows."""
        left, is_prompt = len(request.inputs[0]) - request.done, request.done < request.prompt
        kept = min(request.prompt - request.done, self.draw.choice([2, 30, 200, 200])) if is_prompt else 1
        drafts = [] if is_prompt or self.draw.random() < 0.4 else [self.free.pop() for _ in range(MOST_DRAFT)]
        if drafts:
            kept = min(left, self.draw.randint(1, MOST_DRAFT))
            self.events.add("draft accepted in part" if kept < MOST_DRAFT else "draft accepted")
        elif request.done:
            self.events.add("prompt continued" if is_prompt else "decode")
        real = [tensor[request.done : request.done + kept] for tensor in request.inputs]
        inputs = list(map(torch.cat, zip(real, self.new_tokens(max(len(drafts) - kept, 0)), strict=True)))
        is_shared = request.row == self.prefix_row
        saves = may_checkpoint and request.has_prefix and request.done == 0 and kept >= PREFIX
        return {
            "inputs": inputs,
            "kept": kept,
            "conv_read": request.row if is_shared else request.conv_row,
            "conv_write": request.conv_row,
            "read": request.row,
            "write": -1 if drafts else self.free.pop() if is_shared or request.row < 0 else request.row,
            "tokens": drafts or [-1] * kept,
            "checkpoint": self.free.pop() if saves else -1,
            "continues": request.done > 0,
            "accepted": request.accepted,
        }

    def padding(self):
        length = self.draw.choice([0, 1, 20])
        rows = dict.fromkeys(["conv_read", "conv_write", "read", "write", "checkpoint"], self.draw.choice([-1, ROWS]))
        return {**rows, "inputs": self.new_tokens(length), "tokens": [0] * length, "continues": True, "accepted": 0}

    def run_batch(self, batch):
        def column(name, dtype=torch.int32):
            return torch.tensor([entry[name] for entry in batch], dtype=dtype, device=DEVICE)

        spare = self.draw.choice([0, 3])  # Tokens outside all sequences, as in a captured graph.
        x, g, beta = (
            torch.cat(parts)[None] for parts in zip(*(e["inputs"] for e in batch), self.new_tokens(spare), strict=True)
        )
        lengths = [len(entry["tokens"]) for entry in batch]
        common = {
            "cu_seqlens": torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=DEVICE),
            "has_initial_state": column("continues", torch.bool),
            "checkpoint_offsets": torch.full((len(batch),), PREFIX, dtype=torch.int32, device=DEVICE),
            "checkpoint_indices": column("checkpoint"),
            "backend": self.backend,
        }
        rows = {"state_indices": column("conv_read"), "final_state_indices": column("conv_write")}
        y = fla.causal_conv1d_update(
            x.mT, self.conv, self.weight, None, "silu", num_accepted_tokens=column("accepted"), **rows, **common
        )
        token_rows = torch.tensor([[*(row for entry in batch for row in entry["tokens"]), *[0] * spare]], device=DEVICE)
        rows = {
            "state_indices": column("read"),
            "final_state_indices": column("write"),
            "token_state_indices": token_rows,
        }
        out = torch.full((1, x.shape[1], HV, V), torch.nan, dtype=DTYPE, device=DEVICE)
        assert (
            UPDATE[self.kind](**heads_of(y), g=g, beta=beta, state=self.pool, out=out, **rows, **OPTIONS, **common)
            is out
        )
        *outputs, outside = out[0].split([*lengths, spare])
        assert not outside.any()
        return outputs

    def step(self):
        batch, saving = [], self.prefix_row is not None
        for request in self.running:
            batch.append(self.schedule(request, not saving) | {"request": request})
            saving |= batch[-1]["checkpoint"] >= 0
        batch.insert(self.draw.randint(0, len(batch)), self.padding())
        for entry, output in zip(batch, self.run_batch(batch), strict=True):
            if (request := entry.get("request")) is None:
                assert not output.any()
                continue
            request.outputs.append(output[: entry["kept"]])
            request.done, request.accepted = request.done + entry["kept"], min(entry["kept"], MOST_DRAFT)
            request.row = entry["write"] if entry["write"] >= 0 else entry["tokens"][entry["kept"] - 1]
            self.release(*{entry["read"], *entry["tokens"]} - {request.row})
            self.prefix_row = entry["checkpoint"] if entry["checkpoint"] >= 0 else self.prefix_row
            if request.done == len(request.inputs[0]):
                self.finish(request)
        self.assert_free_rows_are_untouched()

    def assert_free_rows_are_untouched(self):
        assert self.pool[self.free].isnan().all() and self.conv[self.free].isnan().all()

    def finish(self, request):
        x, g, beta = (tensor[None] for tensor in request.inputs)
        y = convolution(x.mT.float(), self.weight.float(), None, None, "silu").to(DTYPE)
        expected, final = exact(**heads_of(y), g=g, beta=beta, output_final_state=True, **OPTIONS)
        outputs, bound = torch.cat(request.outputs), max(bound_for(DTYPE), bound_for(self.pool.dtype))
        assert relative_error(outputs, expected[0, -len(outputs) :]) < bound
        assert relative_error(self.pool[request.row], final[0]) < bound
        self.running = [other for other in self.running if other is not request]
        self.release(request.row, request.conv_row)
        self.events.add("finished")

    def serve(self, requests):
        while requests or self.running:
            for _ in range(min(requests, self.draw.randint(not self.running, 2), 4 - len(self.running))):
                self.arrive()
                requests -= 1
            self.step()
