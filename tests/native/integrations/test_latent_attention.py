"""The MLA layers against transformers' own attention, which expands the cache."""

import fla_bundle as fla
import peft
import pytest
import torch
import transformers
from support.layer_ops import DEVICE, relative_error
from support.models import BOUND, CACHE, HIDDEN, LATENT, build, cache_keyword, switched, tokens, without_interpreter


@pytest.fixture(autouse=True)
def _quick_inference():
    with torch.no_grad(), without_interpreter():
        yield


def attention_of(model):
    return [module for module in model.modules() if hasattr(module, "kv_b_proj")][-1]


def continuation(model, steps, mask=None, cache=None, **kwargs):
    """The logits of the `steps` that follow a prefill of 12 tokens."""
    ids, logits = tokens(2, 12 + sum(steps)), []
    cache = transformers.DynamicCache(config=model.config) if cache is None else cache
    seen = 0
    for piece in ids.split([12, *steps], 1):
        seen += piece.shape[1]
        visible = None if mask is None else mask[:, :seen]
        logits.append(model(piece, attention_mask=visible, **{CACHE: cache}, **kwargs).logits)
    return torch.cat(logits[1:], 1)


def ragged_mask():
    mask = torch.ones(2, 32, dtype=torch.long, device=DEVICE)
    mask[0, :5] = mask[1, 3] = mask[1, 7:10] = 0
    return mask


@pytest.mark.parametrize("name", LATENT)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("masked", [False, True])
def test_decoding_never_expands_the_cache(name, attention, masked, monkeypatch, calls):
    model, mask, steps = build(name, attention), ragged_mask() if masked else None, [1, 1, 4, 1]
    expected = continuation(model, steps, mask)
    module, expanded = attention_of(model), []
    expand = module.expand_kv
    monkeypatch.setattr(module, "expand_kv", lambda *kv: expanded.append(kv[0].shape[2]) or expand(*kv))
    with switched(model):
        assert relative_error(continuation(model, steps, mask), expected) < BOUND
    assert expanded == [12] and calls["mla_decode_fwd"] >= len(steps)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_interleave": False},
        {"q_lora_rank": None, "attention_bias": True},
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "mscale": 0.7, "mscale_all_dim": 1.0}},
    ],
    ids=["halves", "plain queries", "yarn"],
)
def test_deepseeks_variants(changes, calls):
    model = build("deepseek_v3", **changes)
    expected = continuation(model, [1, 1])
    with switched(model):
        assert relative_error(continuation(model, [1, 1]), expected) < BOUND
    assert calls["mla_decode_fwd"] == 4


def test_a_static_caches_free_slots_are_not_read(calls):
    model = build("deepseek_v3")
    expected = continuation(model, [1, 2], ragged_mask())
    with switched(model):
        got = continuation(model, [1, 2], ragged_mask(), transformers.StaticCache(model.config, max_cache_len=40))
    assert relative_error(got, expected) < BOUND
    assert calls["mla_decode_fwd"] == 4


def test_beam_search_reorders_the_cache(calls):
    model, ids = build("deepseek_v3"), tokens(1, 10)
    expected = model.generate(ids, max_new_tokens=4, num_beams=3)
    with switched(model):
        assert torch.equal(model.generate(ids, max_new_tokens=4, num_beams=3), expected)
    assert calls["mla_decode_fwd"] == 6


def kimi_step(model, run, mask, dtype=torch.float32, context=9):
    module, cache = attention_of(model), transformers.DynamicCache(config=model.config)
    torch.manual_seed(2)
    past = (
        torch.randn(2, 1, context, size).to(DEVICE, dtype) for size in (module.kv_lora_rank, module.qk_rope_head_dim)
    )
    cache.update(*past, module.layer_idx)
    return run(torch.randn(2, 1, HIDDEN).to(DEVICE, dtype), attention_mask=mask, **{cache_keyword(module): cache})[0]


def test_flash_attentions_padding_mask_is_read():
    model, mask = build("kimi_linear"), ragged_mask()[:, :10].bool()
    expected = kimi_step(model, attention_of(model), mask[:, None, None])
    with switched(model):
        assert relative_error(kimi_step(model, attention_of(model), mask), expected) < BOUND


def test_a_decode_step_compiles_as_one_graph():
    model, mask = build("kimi_linear"), ragged_mask()[:, None, None, :10].bool()
    expected = kimi_step(model, attention_of(model), mask)
    with switched(model):
        backend = "inductor" if DEVICE == "cuda" else "aot_eager"
        compiled = torch.compile(attention_of(model), fullgraph=True, backend=backend)
        attention_of(model).expand_kv = None
        assert relative_error(kimi_step(model, compiled, mask), expected) < BOUND


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [32, 128])
def test_real_sizes_in_bfloat16_without_waiting_for_the_gpu(heads):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    model = build("kimi_linear", num_attention_heads=heads, num_key_value_heads=heads, **sizes).bfloat16().float()
    mask = torch.rand(2, 1, 1, 1001, device=DEVICE) < 0.7
    exact = kimi_step(model, attention_of(model), mask, context=1000)
    theirs = kimi_step(model.bfloat16(), attention_of(model), mask, torch.bfloat16, 1000)

    def without_waiting(*args, **kwargs):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return attention_of(model)(*args, **kwargs)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    with switched(model):
        ours = kimi_step(model, without_waiting, mask, torch.bfloat16, 1000)
    assert relative_error(ours, exact) < 1.25 * relative_error(theirs, exact)


class Adapted(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def change_projection(model, change):
    projection = attention_of(model).kv_b_proj
    if change == "adapted":
        projection.__class__ = Adapted
    elif change == "hook":
        projection.register_forward_hook(lambda module, inputs, output: 2 * output)
    elif change == "variant":
        with_lora(model, use_dora=True)


def with_lora(model, **settings):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **settings))


@pytest.mark.parametrize("change", ["adapted", "hook", "variant"])
def test_the_report_says_why_a_projection_cannot_be_absorbed(change, calls):
    model = build("deepseek_v3", num_hidden_layers=1)
    change_projection(model, change)
    expected = continuation(model, [1])
    with switched(model) as report:
        assert torch.equal(continuation(model, [1]), expected)
        assert not report.replaced and change in report.left_alone["model.layers.0.self_attn"]
    assert not calls


def test_a_projection_that_changes_after_the_switch_gets_a_warning(calls):
    model = build("deepseek_v3", num_hidden_layers=1)
    with switched(model), pytest.warns(UserWarning, match="kv_b_proj has a hook"):
        change_projection(model, "hook")
        got = continuation(model, [1])
    assert torch.equal(got, continuation(model, [1])) and not calls


@pytest.mark.parametrize("need", ["gradients", "attention weights"])
def test_what_absorbing_would_lose_is_left_to_transformers(need, calls):
    model = build("deepseek_v3", "eager", num_hidden_layers=1)
    kwargs = {"output_attentions": True} if need == "attention weights" else {}
    with torch.set_grad_enabled(need == "gradients"):
        expected = continuation(model, [1], **kwargs)
        with switched(model):
            assert torch.equal(continuation(model, [1], **kwargs), expected)
    assert not calls


def test_lora_on_every_linear_layer_decodes_on_our_kernel(calls):
    model = build("deepseek_v3")
    plain, adapted = continuation(model, [1, 2]), with_lora(model).eval()
    expected = continuation(adapted, [1, 2])
    assert relative_error(plain, expected) > 0.1
    with switched(adapted) as report:
        assert relative_error(continuation(adapted, [1, 2]), expected) < BOUND
        with adapted.disable_adapter():
            assert relative_error(continuation(adapted, [1, 2]), plain) < BOUND
        assert len(report.replaced) == 2 and not report.left_alone
    assert calls["mla_decode_fwd"] == 8


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("new", [1, 3])
def test_an_additive_mask_is_added(attention, new):
    model, ids = build("deepseek_v3", attention), tokens(2, 12 + new)
    bias = -2 * torch.rand(2, 1, new, 12 + new, device=DEVICE)
    bias[..., 5] = torch.finfo(bias.dtype).min

    def step():
        cache = {CACHE: transformers.DynamicCache(config=model.config)}
        model(ids[:, :12], **cache)
        return model(ids[:, 12:], attention_mask=bias, **cache).logits

    expected, expanded, expand = step(), [], attention_of(model).expand_kv
    attention_of(model).expand_kv = lambda *kv: expanded.append(kv[0].shape[2]) or expand(*kv)
    with switched(model):
        assert relative_error(step(), expected) < BOUND
    assert expanded == [12]


def test_sparse_attention_and_remote_code_keep_their_own(calls):
    with pytest.raises(ValueError, match=r"layers\.0\.self_attn: it attends sparsely"):
        fla.kernelize(build("deepseek_v32"))
    model = build("kimi_linear")
    own = type(attention_of(model))
    members = {"forward": lambda self, *args, **kwargs: own.forward(self, *args, **kwargs)}
    attention_of(model).__class__ = type(own.__name__, (own,), members)
    with switched(model) as report:
        continuation(model, [1])
        assert "has not been checked" in report.left_alone["model.layers.1.self_attn"]
    assert calls["kda_step"] and not calls["mla_decode_fwd"]


def test_decoding_under_autocast(calls):
    model = build("deepseek_v3")
    exact = continuation(model, [1, 1])
    with torch.autocast(DEVICE, torch.bfloat16):
        theirs = continuation(model, [1, 1])
        with switched(model):
            ours = continuation(model, [1, 1])
    assert relative_error(ours, exact) < 1.25 * relative_error(theirs, exact)
    assert calls["mla_decode_fwd"] == 4
