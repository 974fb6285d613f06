"""Switched models against transformers' own torch code."""

import itertools

import pytest
import torch
import transformers
from support.layer_ops import DEVICE, relative_error
from support.models import (
    BOUND,
    CONFIGS,
    HIDDEN,
    LINEAR,
    VOCABULARY,
    build,
    cache_keyword,
    linear_block,
    parameter_gradients,
    switched,
    tokens,
    without_interpreter,
)


def ops_of(name):
    """The op for prefill and the one for decoding."""
    suffix = "kda" if name == "kimi_linear" else "gated_delta_rule"
    return f"chunk_{suffix}", f"fused_recurrent_{suffix}"


def assert_all_close(got, expected, bound=BOUND):
    assert got.keys() == expected.keys()
    errors = {key: relative_error(got[key], expected[key]) for key in expected}
    assert all(error < bound for error in errors.values()), errors


def assert_as_accurate(ours, theirs, exact):
    def error(result, keys):
        return relative_error(*(torch.cat([side[key].float().flatten() for key in keys]) for side in (result, exact)))

    for keys in ["logits"], [key for key in exact if key != "logits"]:
        assert error(ours, keys) < 1.25 * error(theirs, keys)


def training_step(model, ids, **kwargs):
    logits = model(ids, use_cache=False, **kwargs).logits
    loss = torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), ids.flatten(), reduction="sum")
    return {"logits": logits.detach(), **parameter_gradients(model, loss)}


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_and_parameter_gradients(name, route, calls):
    model, ids = build(name).train(), tokens(1, 70)
    expected = training_step(model, ids)
    assert not calls
    with switched(model):
        assert_all_close(training_step(model, ids), expected)
    assert calls == ({ops_of(name)[0]: 1, "causal_conv1d_fn": 1, "rms_norm_gated": 1} if name in LINEAR else {})


@pytest.mark.gpu
@pytest.mark.parametrize("name", LINEAR)
def test_bfloat16_is_about_as_accurate_as_transformers_own(name):
    model, ids = build(name).bfloat16().float().train(), tokens(2, 300)
    exact = training_step(model, ids)
    theirs = training_step(model.bfloat16(), ids)
    with switched(model):
        ours = training_step(model, ids)
    assert_as_accurate(ours, theirs, exact)


@pytest.mark.parametrize("name", CONFIGS)
def test_greedy_generation_with_a_cache_and_left_padding(name, route, calls):
    model, ids = build(name), tokens(2, 11)
    ids[1, :6] = 0
    settings = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(ids, attention_mask=(ids != 0).long(), **settings)
    with switched(model):
        got = model.generate(ids, attention_mask=(ids != 0).long(), **settings)
    assert torch.equal(got.sequences, expected.sequences)
    assert relative_error(torch.stack(got.logits), torch.stack(expected.logits)) < BOUND
    assert calls[ops_of(name)[1]] == calls["causal_conv1d_update"] == (4 if name in LINEAR else 0)
    assert calls["mla_decode_fwd"] == {"kimi_linear": 4, "deepseek_v3": 8}.get(name, 0)


@pytest.mark.parametrize("name", LINEAR)
@torch.no_grad()
def test_prefill_in_pieces_equals_prefill_at_once(name, route):
    model, ids = build(name), tokens(1, 15)
    expected, cache = model(ids).logits, transformers.DynamicCache(config=model.config)
    with switched(model):
        pieces = [model(piece, past_key_values=cache, use_cache=True).logits for piece in ids.split([2, 9, 1, 3], 1)]
    assert relative_error(torch.cat(pieces, 1), expected) < BOUND


def packing(lengths):
    """What `DataCollatorWithFlattening` gives."""
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=DEVICE)
    return {
        "position_ids": torch.cat([torch.arange(length) for length in lengths])[None].to(DEVICE),
        "seq_idx": torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[None].int().to(DEVICE),
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": max(lengths),
        "max_length_k": max(lengths),
    }


@pytest.mark.parametrize("name", CONFIGS)
def test_a_packed_batch_equals_its_sequences_one_by_one(name, route):
    lengths = [9, 1, 2, 20]
    model, ids = build(name).train(), tokens(1, sum(lengths))
    alone = [training_step(model, sequence) for sequence in ids.split(lengths, 1)]
    expected = {key: sum(step[key] for step in alone) for key in alone[0] if key != "logits"}
    expected["logits"] = torch.cat([step["logits"] for step in alone], 1)
    with switched(model):
        assert_all_close(training_step(model, ids, **packing(lengths)), expected)


@torch.no_grad()
def test_a_packed_batch_shorter_than_the_filter_survives_the_caches_padding():
    model = build("qwen3_5")
    block, hidden = linear_block(model), torch.randn(1, 3, HIDDEN, device=DEVICE)
    expected = torch.cat([block(sequence) for sequence in hidden.split([2, 1], 1)], 1)
    cache = {cache_keyword(block): transformers.DynamicCache(config=model.config)}
    with switched(model):
        assert relative_error(block(hidden, **cache, **packing([2, 1])), expected) < BOUND


def compile_recording(module, backend):
    """`module` compiled as one graph, and the set that receives the names of our custom ops in it."""
    torch.compiler.reset()
    ops = set()

    def record(graph, inputs):
        ops.update(str(node.target).split(".")[1] for node in graph.graph.nodes if "fla_bundle." in str(node.target))
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    return torch.compile(module, fullgraph=True, backend=record), ops


# Inductor spends most of a minute in the C++ compiler for each block.
BACKEND = "inductor" if DEVICE == "cuda" else "aot_eager"


@pytest.mark.parametrize("name", LINEAR)
def test_the_block_compiles_as_one_graph_around_our_ops(name, route):
    block, lengths = linear_block(build(name)).train(), [7, 12]
    hidden = torch.randn(1, sum(lengths), HIDDEN, device=DEVICE)

    def step(output):
        return {"output": output.detach(), **parameter_gradients(block, output.square().sum())}

    expected = step(torch.cat([block(sequence) for sequence in hidden.split(lengths, 1)], 1))
    with switched(block):
        compiled, ops = compile_recording(block, BACKEND)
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
        compiled, ops = compile_recording(block, BACKEND)
        steps = [compiled(token.contiguous(), **cache) for token in hidden[:, 6:].split(1, 1)]
    assert relative_error(torch.cat(steps, 1), expected) < BOUND
    assert {"causal_conv1d_update", "rms_norm_gated"} < ops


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
    model.gradient_checkpointing_enable({"use_reentrant": False})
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
