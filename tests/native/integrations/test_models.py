"""Switched models against transformers' own torch code."""

import pytest
import torch
import transformers
from support.layer_ops import DEVICE, relative_error
from support.models import (
    BOUND,
    CACHE,
    DELTA_RULE,
    HIDDEN,
    LATENT,
    LINEAR,
    VOCABULARY,
    assert_all_close,
    build,
    cache_keyword,
    compile_recording,
    linear_block,
    ops_of,
    packing,
    parameter_gradients,
    switched,
    tokens,
    training_step,
    without_interpreter,
)


def assert_as_accurate(ours, theirs, exact):
    def error(result, keys):
        return relative_error(*(torch.cat([side[key].float().flatten() for key in keys]) for side in (result, exact)))

    for keys in ["logits"], [key for key in exact if key != "logits"]:
        assert error(ours, keys) < 1.25 * error(theirs, keys)


def skip_the_interpreter_for_most(name, route):
    if DEVICE == "cpu" and route == "triton" and name not in LINEAR:
        pytest.skip("the interpreter is slow, and has seen this kind of block")


@pytest.mark.parametrize("name", DELTA_RULE)
def test_logits_and_parameter_gradients(name, route, calls):
    skip_the_interpreter_for_most(name, route)
    model, ids = build(name).train(), tokens(1, 70)
    expected = training_step(model, ids)
    assert not calls
    with switched(model):
        assert_all_close(training_step(model, ids), expected)
    assert calls.keys() == {ops_of(name)[0], "causal_conv1d_fn", "rms_norm_gated"}


@pytest.mark.gpu
@pytest.mark.parametrize("name", LINEAR)
def test_bfloat16_is_about_as_accurate_as_transformers_own(name):
    model, ids = build(name).bfloat16().float().train(), tokens(2, 300)
    exact = training_step(model, ids)
    theirs = training_step(model.bfloat16(), ids)
    with switched(model):
        ours = training_step(model, ids)
    assert_as_accurate(ours, theirs, exact)


@pytest.mark.parametrize("name", [*DELTA_RULE, "deepseek_v3"])
def test_greedy_generation_with_a_cache_and_left_padding(name, route, calls):
    skip_the_interpreter_for_most(name, route)
    model, ids = build(name), tokens(2, 11)
    ids[1, :6] = 0
    settings = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(ids, attention_mask=(ids != 0).long(), **settings)
    with switched(model):
        got = model.generate(ids, attention_mask=(ids != 0).long(), **settings)
    assert torch.equal(got.sequences, expected.sequences)
    assert relative_error(torch.stack(got.logits), torch.stack(expected.logits)) < BOUND
    assert calls[ops_of(name)[1]] == (4 if name in DELTA_RULE else 0) and not calls["causal_conv1d_update"]
    assert calls["mla_decode_fwd"] == (8 if name == "deepseek_v3" else 4 if name in LATENT else 0)


@pytest.mark.parametrize("name", LINEAR)
@torch.no_grad()
def test_prefill_in_pieces_equals_prefill_at_once(name, route):
    model, ids = build(name), tokens(1, 15)
    expected, cache = model(ids).logits, transformers.DynamicCache(config=model.config)
    with switched(model):
        pieces = [model(piece, **{CACHE: cache}).logits for piece in ids.split([2, 9, 1, 3], 1)]
    assert relative_error(torch.cat(pieces, 1), expected) < BOUND


@pytest.mark.parametrize("name", LINEAR)
def test_the_block_compiles_as_one_graph_around_our_ops(name, route):
    block, lengths = linear_block(build(name)).train(), [7, 12]
    hidden = torch.randn(1, sum(lengths), HIDDEN, device=DEVICE)

    def step(output):
        return {"output": output.detach(), **parameter_gradients(block, output.square().sum())}

    expected = step(torch.cat([block(sequence) for sequence in hidden.split(lengths, 1)], 1))
    with switched(block):
        compiled, ops = compile_recording(block)
        assert_all_close(step(compiled(hidden, **packing(lengths))), expected)
    assert any("delta_rule" in op for op in ops), ops
    assert route == "torch" or {"causal_conv1d", "rms_norm_gated"} <= ops


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear"])
@torch.no_grad()
def test_the_blocks_decode_step_compiles_as_one_graph(name):
    model = build(name)
    block, hidden = linear_block(model), torch.randn(2, 8, HIDDEN, device=DEVICE)
    expected = block(hidden)[:, 6:]
    cache = {cache_keyword(block): transformers.DynamicCache(config=model.config)}
    block(hidden[:, :6], **cache)
    with switched(block):
        compiled, ops = compile_recording(block)
        steps = [compiled(token.contiguous(), **cache) for token in hidden[:, 6:].split(1, 1)]
    assert relative_error(torch.cat(steps, 1), expected) < BOUND
    assert ops == {"block_step"}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear"])
def test_the_block_never_waits_for_the_gpu(name):
    model, packed = build(name).bfloat16(), packing([40, 60])
    block, hidden = linear_block(model), torch.randn(1, 100, HIDDEN, device=DEVICE, dtype=torch.bfloat16)
    cache = {cache_keyword(block): transformers.DynamicCache(config=model.config)}
    with torch.no_grad():
        block(hidden, **cache)
    with switched(block):
        torch.cuda.set_sync_debug_mode("error")
        try:
            block(hidden, **packed).sum().backward()
            with torch.no_grad():
                outputs = block(hidden, **cache), block(hidden[:, :1], **cache)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(output.isfinite().all() for output in outputs)


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear"])
def test_mixed_precision_with_gradient_checkpointing(name):
    model, ids = build(name).train(), tokens(1, 40)
    exact = training_step(model, ids)
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": False})
    with torch.autocast(DEVICE, torch.bfloat16), without_interpreter():
        theirs = training_step(model, ids)
        with switched(model):
            ours = training_step(model, ids)
    assert_as_accurate(ours, theirs, exact)


@pytest.mark.skipif(
    not hasattr(transformers.Cache, "get_recurrent_states_to_keep"), reason="needs a newer transformers"
)
@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear"])
def test_speculative_decoding_rolls_the_cache_back(name, calls):
    model, ids = build(name), torch.arange(1, VOCABULARY, device=DEVICE)[None]  # every token has a draft to follow it
    expected = model.generate(ids, max_new_tokens=6, do_sample=False)
    with without_interpreter(), switched(model):
        got = model.generate(ids, max_new_tokens=6, do_sample=False, prompt_lookup_num_tokens=3)
    assert torch.equal(got, expected)
    assert calls[ops_of(name)[0]] > 1


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear"])
@pytest.mark.parametrize("new", [8, 1])
def test_gradients_of_tokens_that_continue_a_cached_prefix(name, new, route):
    model, ids = build(name), tokens(1, 12 + new)
    embeddings = model.get_input_embeddings()(ids).detach()
    prefix, rest = embeddings[:, :12], embeddings[:, 12:].clone().requires_grad_()
    whole = model(inputs_embeds=torch.cat([prefix, rest], 1), use_cache=False).logits[:, 12:]
    cache = {CACHE: transformers.DynamicCache(config=model.config)}
    with switched(model):
        with torch.no_grad():
            model(inputs_embeds=prefix, **cache)
        continued = model(inputs_embeds=rest, **cache).logits
        got, expected = (torch.autograd.grad(logits.square().sum(), rest)[0] for logits in (continued, whole))
    assert relative_error(got, expected) < BOUND


@pytest.mark.parametrize("name", ["qwen3_5", "deepseek_v3"])
def test_generation_with_a_static_cache_and_left_padding(name, calls):
    model, ids = build(name), tokens(2, 11)
    ids[1, :6] = 0
    settings = {"attention_mask": (ids != 0).long(), "max_new_tokens": 4, "do_sample": False, "disable_compile": True}
    expected = model.generate(ids, **settings)
    with without_interpreter(), switched(model):
        assert torch.equal(model.generate(ids, cache_implementation="static", **settings), expected)
    assert calls["gated_delta_net_step"] + calls["mla_decode_fwd"] >= 3
