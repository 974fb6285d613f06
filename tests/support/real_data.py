"""Gives `delta_rule.make`'s random inputs the structure that real text has, where rounding errors do not cancel."""

import torch
import torch.nn.functional as F

from support.delta_rule import TOKENS


def cycled(x, period, names=("q", "k", "v")):
    """The first `period` tokens, over and over."""
    token = torch.arange(x["q"].shape[1], device=x["q"].device)
    return x | {name: x[name][:, token % period] for name in names}


def with_runs(x, length):
    """Each token stays for `length` places."""
    token = torch.arange(x["q"].shape[1], device=x["q"].device)
    return x | {name: x[name][:, token - token % length] for name in ("q", "k", "v")}


def correlated(x, cosine):
    """The keys of a head have about this cosine with each other."""
    k = x["k"].float()
    shared = k.flip(1)[:, :1].roll(1, 3)
    return x | {"k": (cosine**0.5 * shared + (1 - cosine) ** 0.5 * k).to(x["k"].dtype)}


def zero_padded(x, start, count):
    """Some tokens are what a model makes of padding that its mask has set to zero."""
    token = torch.arange(x["q"].shape[1], device=x["q"].device)
    is_real = (token < start) | (token >= start + count)
    return x | {name: x[name] * is_real[:, None, None] for name in ("q", "k", "v")}


def with_typical_cosine(x):
    """Each query has the cosine with its own key that random vectors have on average.

    With one token repeated, the output is proportional to that one cosine, and a relative error to its inverse. Left
    to chance, it would decide a test.
    """
    q, k, size = x["q"].float(), F.normalize(x["k"].float(), dim=3), x["k"].shape[3]
    across = F.normalize(q - (q * k).sum(3, keepdim=True) * k, dim=3)
    return x | {"q": (k + (size - 1) ** 0.5 * across).to(x["q"].dtype)}


def filled(x, **values):
    return x | {name: torch.full_like(x[name], value) for name, value in values.items()}


def scaled(x, **factors):
    assert factors.keys() <= {*TOKENS, "initial_state"}
    return x | {name: (x[name].float() * factors[name]).to(x[name].dtype) for name in factors if x[name] is not None}
