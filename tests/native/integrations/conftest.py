import collections
import functools
from unittest import mock

import pytest
from support.layer_ops import DEVICE


@pytest.fixture(autouse=True)
def _no_downloads():
    """On a GPU, a model that was loaded with defaults would fetch transformers' own kernels from the Hub."""
    with mock.patch("transformers.integrations.hub_kernels.register_kernel_mapping_transformers"):
        yield


@pytest.fixture(params=["triton", "torch"] if DEVICE == "cpu" else ["triton"])
def route(request):
    """What "auto" picks. Without a GPU: our kernels in the interpreter, then the torch routes."""
    if request.param == "triton":
        yield request.param
    else:
        from support.models import without_interpreter

        with without_interpreter():
            yield request.param


@pytest.fixture
def calls(monkeypatch):
    """How often the layers have called each op."""
    import fla_bundle as fla
    from fla_bundle.native.conv import api as conv
    from fla_bundle.native.delta_rule import api as delta_rule
    from fla_bundle.native.integrations.transformers import latent_attention
    from fla_bundle.native.norm import api as norm
    from fla_bundle.native.step import api as step

    counts = collections.Counter()

    def counted(name, op):
        @functools.wraps(op)
        def call(*args, **kwargs):
            counts[name] += 1
            return op(*args, **kwargs)

        return call

    for module in conv, delta_rule, latent_attention, norm, step:
        for name in (set(fla.__all__) - {"ops"}) & set(vars(module)):
            monkeypatch.setattr(module, name, counted(name, getattr(module, name)))
    return counts
