"""Blocks that run whole: what they still call, what they leave in the cache, and when they step back."""

import copy
import functools

import fla_bundle as fla
import pytest
import torch
import transformers
from support.layer_ops import DEVICE, relative_error
from support.models import (
    BOUND,
    CACHE,
    DELTA_RULE,
    HIDDEN,
    build,
    cache_keyword,
    linear_block,
    ops_of,
    switched,
    tokens,
    without_interpreter,
)

two_kinds = pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear"])


@pytest.fixture(autouse=True)
def _quickly():
    with without_interpreter(), torch.no_grad():
        yield


def conversation(block, config, lengths=(3, 1, 20, 1)):
    """The outputs of a short prompt, a step, a second turn and a step, and the block's part of the cache."""
    hidden = torch.randn(2, sum(lengths), HIDDEN, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    cache = transformers.DynamicCache(config=config)
    outputs = [block(part.contiguous(), **{cache_keyword(block): cache}) for part in hidden.split(lengths, 1)]
    return torch.cat(outputs, 1), cache.layers[0]


@pytest.mark.parametrize("name", DELTA_RULE)
def test_every_checked_block_runs_whole_and_leaves_the_cache_as_the_model_does(name, calls):
    model = build(name)
    block, keys = linear_block(model), list(model.state_dict())
    expected, theirs = conversation(block, model.config)
    with switched(model) as report:
        got, ours = conversation(block, model.config)
        assert len(report.whole_blocks) == 1 and "run whole" in str(report) and list(model.state_dict()) == keys
    assert calls[ops_of(name)[1]] == 3 and relative_error(got, expected) < BOUND
    for states in "conv_states", "recurrent_states":
        assert relative_error(getattr(ours, states)[0], getattr(theirs, states)[0]) < BOUND
    assert getattr(ours, "cumulative_length_linear", 25) == 25


@two_kinds
@pytest.mark.parametrize("settings", [{"num_beams": 3}, {"cache_implementation": "static"}], ids=["beams", "static"])
def test_generation_gives_the_same_tokens(name, settings, calls):
    model, ids = build(name), tokens(2, 9)
    settings = {"max_new_tokens": 5, "do_sample": False, "disable_compile": True, **settings}
    expected = model.generate(ids, **settings)
    with switched(model):
        assert torch.equal(model.generate(ids, **settings), expected)
    assert calls[ops_of(name)[1]] == 4


@two_kinds
def test_a_second_turn_continues_the_cache(name, calls):
    def two_turns():
        settings = {"max_new_tokens": 3, "do_sample": False, CACHE: transformers.DynamicCache(config=model.config)}
        return model.generate(torch.cat([model.generate(tokens(1, 9), **settings), tokens(1, 30)], 1), **settings)

    model = build(name)
    expected = two_turns()
    with switched(model):
        assert torch.equal(two_turns(), expected)
    assert calls[ops_of(name)[1]] == 5


@two_kinds
def test_lora_on_every_projection_is_applied(name, calls):
    peft, model = pytest.importorskip("peft"), build(name)
    block = linear_block(model)
    targets = [key for key, part in block.named_modules() if isinstance(part, torch.nn.Linear)]
    plain = conversation(block, model.config)[0]
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=targets, init_lora_weights=False), block)
    expected = conversation(block, model.config)[0]
    with switched(block):
        assert relative_error(conversation(block, model.config)[0], expected) < BOUND < relative_error(plain, expected)
    assert calls[ops_of(name)[1]] == 3


class Int8Linear(torch.nn.Module):
    """Like a quantisation library's, it has no weight that could be multiplied as it is."""

    def __init__(self, linear):
        super().__init__()
        self.register_buffer("step", linear.weight.abs().amax(1, keepdim=True) / 127)
        self.register_buffer("codes", (linear.weight / self.step).round().to(torch.int8))

    def forward(self, x):
        return x @ (self.codes * self.step).T


@two_kinds
def test_quantised_projections_are_called(name, calls):
    model = build(name)
    block = linear_block(model)
    for key, part in list(block.named_modules()):
        if isinstance(part, torch.nn.Linear):
            block.set_submodule(key, Int8Linear(part))
    expected = conversation(block, model.config)[0]
    with switched(block):
        assert relative_error(conversation(block, model.config)[0], expected) < BOUND
    assert calls[ops_of(name)[1]] == 3


@pytest.mark.parametrize(("name", "part"), [("qwen3_5", "norm"), ("kimi_linear", "forget_gate")])
def test_a_hook_on_a_part_that_we_would_skip_still_runs(name, part, calls):
    model = build(name)
    block = linear_block(model)
    hooked = copy.deepcopy(block)
    with switched(block):
        for each in block, hooked:
            getattr(each, part).register_forward_hook(lambda module, inputs, output: output * 3)
        got = conversation(block, model.config)[0]
        assert not calls[ops_of(name)[1]] and calls["causal_conv1d_update"] == 2
    assert relative_error(got, conversation(hooked, model.config)[0]) < BOUND


def test_a_block_whose_code_was_patched_keeps_the_smaller_layers(monkeypatch):
    model = build("qwen3_5")
    block, own = linear_block(model), type(linear_block(model)).forward
    monkeypatch.setattr(type(block), "forward", functools.wraps(own)(lambda *args, **kwargs: 2 * own(*args, **kwargs)))
    expected = conversation(block, model.config)[0]
    with switched(model) as report:
        assert not report.whole_blocks and relative_error(conversation(block, model.config)[0], expected) < BOUND


def test_a_block_that_reads_an_unknown_setting_keeps_the_smaller_layers(monkeypatch):
    layouts, model = fla.native.integrations.transformers.checked_blocks.LAYOUTS, build("olmo_hybrid")
    known = layouts["olmo_hybrid"]
    monkeypatch.setitem(layouts, "olmo_hybrid", known._replace(reads=known.reads.replace("allow_neg_eigval", "")))
    with switched(model) as report:
        assert report.replaced and not report.whole_blocks


@pytest.mark.parametrize(("part", "steps"), [("q_proj", 3), ("conv1d", 0), ("o_norm", 0), ("forget_gate", 0)])
def test_an_offloaded_part_gives_the_same_result(part, steps, calls):
    accelerate, model = pytest.importorskip("accelerate"), build("kimi_linear")
    block = linear_block(model)
    expected = conversation(block, model.config)[0]
    accelerate.cpu_offload(getattr(block, part), execution_device=torch.device(DEVICE))
    with switched(block):
        assert relative_error(conversation(block, model.config)[0], expected) < BOUND
    assert calls["kda_step"] == steps


@pytest.mark.parametrize("name", ["o_norm", "forget_gate"])
def test_a_part_that_was_replaced_is_called(name, calls):
    class Wrapper(torch.nn.ModuleList):
        def forward(self, *inputs):
            return 2 * self[0](*inputs)

    model = build("kimi_linear")
    block = linear_block(model)
    setattr(block, name, Wrapper([getattr(block, name)]))
    expected = conversation(block, model.config)[0]
    setattr(block, name, getattr(block, name)[0])
    with switched(block):
        setattr(block, name, Wrapper([getattr(block, name)]))
        assert relative_error(conversation(block, model.config)[0], expected) < BOUND and not calls["kda_step"]


def test_the_ops_keywords_still_reach_them(calls):
    model, hidden = build("kimi_linear"), torch.randn(1, 5, HIDDEN, device=DEVICE)
    block = linear_block(model)
    cache, expected = {cache_keyword(block): transformers.DynamicCache(config=model.config)}, block(hidden)
    with switched(block):
        assert relative_error(block(hidden, safe_gate=True), expected) < BOUND
        pieces = [block(piece, backend="torch", **cache) for piece in hidden.split(4, 1)]
    assert relative_error(torch.cat(pieces, 1), expected) < BOUND and calls["fused_recurrent_kda"] == 1
