"""A small model learns associative recall equally well through our kernels and through the torch route."""

import pytest
import torch
import torch.nn.functional as F
from support.delta_rule import CHUNK, DEVICE, HEADS, SIZES, both_kinds
from torch import nn

SYMBOLS, PAIRS, QUERIES, WIDTH, BATCH, STEPS = 64, 48, 32, 128, 32, 300


class Recall(nn.Module):
    """One delta-rule layer. A token is a key with its value, or in a query with a blank."""

    def __init__(self, kind, backend):
        super().__init__()
        (H, HV), (K, V) = HEADS, SIZES
        self.op, self.backend = CHUNK[kind], backend
        self.shapes = [(H, K), (H, K), (HV, V), (HV, K) if kind == "kda" else (HV,), (HV,)]
        self.keys, self.values = nn.Embedding(SYMBOLS, WIDTH), nn.Embedding(SYMBOLS + 1, WIDTH)
        self.projections = nn.ModuleList(nn.Linear(WIDTH, torch.Size(shape).numel()) for shape in self.shapes)
        self.readout = nn.Linear(HV * V, SYMBOLS)

    def forward(self, keys, values):
        hidden = self.keys(keys) + self.values(values)
        q, k, v, g, beta = (
            p(hidden).unflatten(2, shape) for p, shape in zip(self.projections, self.shapes, strict=True)
        )
        state = hidden.new_zeros(len(keys), HEADS[1], *SIZES)
        options = {"use_qk_l2norm_in_kernel": True, "initial_state": state, "output_final_state": True}
        o, _ = self.op(q, k, v, -F.softplus(g.float() - 4), beta.sigmoid(), **options, backend=self.backend)
        return self.readout(F.rms_norm(o[:, PAIRS:].flatten(2), [self.readout.in_features]))


def losses(kind, backend, steps=STEPS):
    """The answers to the last queries lie in an earlier chunk."""
    torch.manual_seed(0)
    model, curve = Recall(kind, backend).to(DEVICE), []
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for _ in range(steps):
        keys = torch.rand(BATCH, SYMBOLS, device=DEVICE).argsort(1)[:, :PAIRS]
        values = torch.randint(SYMBOLS, (BATCH, PAIRS), device=DEVICE)
        asked = torch.randint(PAIRS, (BATCH, QUERIES), device=DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16):
            logits = model(torch.cat([keys, keys.gather(1, asked)], 1), F.pad(values, (0, QUERIES), value=SYMBOLS))
        loss = F.cross_entropy(logits.float().flatten(0, 1), values.gather(1, asked).flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        curve.append(loss.detach())
    return torch.stack(curve).view(-1, 10).mean(1)


@pytest.mark.gpu
@both_kinds
def test_the_loss_curves_agree(kind):
    ours, plain = losses(kind, "triton"), losses(kind, "torch")
    print(kind, *(f"{a:.4f}/{b:.4f}" for a, b in zip(ours, plain, strict=True)))
    assert plain[0] > 3 and plain[-1] < 0.1, "the task must be learnt, from chance"
    torch.testing.assert_close(ours, plain, rtol=0.05, atol=0.005)
