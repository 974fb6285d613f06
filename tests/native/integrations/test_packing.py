"""A packed batch equals its sequences run one by one in transformers' own code, or is refused."""

import random

import pytest
import torch
import transformers
from fla_bundle.native.integrations.transformers import checked_models
from fla_bundle.native.integrations.transformers import packing as recognition
from support.layer_ops import DEVICE, relative_error
from support.models import (
    BOUND,
    CACHE,
    HIDDEN,
    IMAGE_TOKEN,
    IS_OLD_STACK,
    LINEAR,
    PACKABLE,
    UNPACKABLE,
    assert_all_close,
    build,
    build_vision_language,
    cache_keyword,
    compile_recording,
    joined,
    linear_block,
    one_by_one,
    packing,
    switched,
    tokens,
    training_step,
    without_interpreter,
)

LENGTHS = [9, 1, 2, 4, 16]  # They also fill two rows.
BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def only(batch, *names):
    return {name: batch[name] for name in names}


def forms(rows):
    """Each way of saying that a batch is packed."""
    batch = packing(LENGTHS, rows)
    positions, padded = batch["position_ids"], torch.nn.functional.pad(batch["cu_seq_lens_q"], (0, 10), value=32)
    rising = torch.arange(positions.shape[1], device=DEVICE)[None]
    return {
        "positions": {"position_ids": positions},
        "positions and a full mask": {"position_ids": positions, "attention_mask": torch.ones_like(positions)},
        "seq_idx": only(batch, "seq_idx"),
        "bounds": only(batch, *BOUNDS),
        "bounds and rising positions": {**only(batch, *BOUNDS), "position_ids": rising},
        "TRL's": {**batch, "cu_seq_lens_q": padded, "cu_seq_lens_k": padded},
    }


@pytest.fixture
def quick():
    with without_interpreter():
        yield


def test_every_family_that_takes_packed_batches_is_tested():
    assert IS_OLD_STACK or set(PACKABLE) == checked_models.PACKABLE


@pytest.mark.parametrize("name", PACKABLE)
def test_every_form_in_one_row_or_two(name, quick, calls):
    model, ids = build(name).train(), tokens(1, sum(LENGTHS))
    expected = one_by_one(model, ids, LENGTHS)
    assert relative_error(training_step(model, ids)["logits"], expected["logits"]) > 0.01
    with switched(model) as report:
        for rows in 1, 2:
            for form, batch in forms(rows).items():
                if name in LINEAR or (form, rows) in (("positions", 1), ("seq_idx", 2), ("TRL's", 1)):
                    assert_all_close(training_step(model, ids.view(rows, -1), **batch), expected)
        has_convolution = any("causal_conv1d_update" in layers for layers in report.replaced.values())
    assert bool(calls["causal_conv1d_fn"]) == has_convolution


@pytest.mark.parametrize("name", LINEAR)
def test_two_rows_on_our_kernels(name):
    model, ids = build(name).train(), tokens(2, sum(LENGTHS) // 2)
    expected = one_by_one(model, ids, LENGTHS)
    with switched(model):
        assert_all_close(training_step(model, ids, **forms(2)["positions"]), expected)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("start", [0, 2])
def test_transformers_collator_with_its_defaults(attention, start, quick):
    model, ids = build("qwen3_5", attention).train(), tokens(1, sum(LENGTHS))
    features = [{"input_ids": sequence} for sequence in ids[0].cpu().split(LENGTHS)]
    positions = transformers.DataCollatorWithFlattening()(features)["position_ids"].to(DEVICE) + start
    expected = one_by_one(model, ids, LENGTHS)
    with switched(model):
        assert_all_close(training_step(model, ids, position_ids=positions), expected)


@pytest.mark.parametrize("seed", range(8))
@torch.no_grad()
def test_random_rows_with_padding_between_their_sequences(seed, quick):
    draw, model, ids = random.Random(seed), build(["qwen3_5", "kimi_linear"][seed % 2]), tokens(3, 14)
    mask, positions, expected = torch.zeros_like(ids), torch.full_like(ids, draw.choice([0, 1])), []
    for row in range(3):
        start = draw.randrange(3)
        while start < 12:
            end = min(start + draw.randrange(1, 7), 14)
            mask[row, start:end], positions[row, start:end] = 1, torch.arange(end - start)
            expected.append(model(ids[row : row + 1, start:end]).logits[0])
            start = end + draw.choice([0, 0, 2])
    with switched(model):
        got = model(ids, attention_mask=mask, position_ids=positions).logits
    assert relative_error(got[mask == 1], torch.cat(expected)) < BOUND


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_causal_mask_for_each_query_does_not_undo_the_packing(dtype, quick):
    model, ids = build("qwen3_5").train(), tokens(1, sum(LENGTHS))
    mask = torch.ones(1, 1, 32, 32, dtype=torch.bool, device=DEVICE).tril()
    mask = mask if dtype == torch.bool else torch.where(mask, 0, torch.finfo(dtype).min)
    expected = one_by_one(model, ids, LENGTHS)
    with switched(model):
        assert_all_close(training_step(model, ids, attention_mask=mask, **forms(1)["positions"]), expected)


def test_the_packing_is_worked_out_once_for_all_layers(monkeypatch, quick, calls):
    model, made = build("qwen3_5", num_hidden_layers=4, layer_types=["linear_attention"] * 3 + ["full_attention"]), []
    make = recognition.bounds_from_starts
    monkeypatch.setattr(recognition, "bounds_from_starts", lambda starts: made.append(1) or make(starts))
    with switched(model):
        model(tokens(1, 32), **forms(1)["seq_idx"])
    assert (len(made), calls["chunk_gated_delta_rule"]) == (1, 3)


@pytest.mark.parametrize("form", ["seq_idx", "bounds"])
@pytest.mark.parametrize("rows", [1, 2])
@torch.no_grad()
def test_a_block_alone(form, rows, quick):
    block, hidden = linear_block(build("kimi_linear")), torch.randn(1, 32, HIDDEN, device=DEVICE)
    expected = torch.cat([block(sequence) for sequence in hidden.split(LENGTHS, 1)], 1)
    with switched(block):
        got = block(hidden.view(rows, -1, HIDDEN), **forms(rows)[form])
    assert relative_error(got.view(expected.shape), expected) < BOUND


@pytest.mark.parametrize("names", [BOUNDS, ["seq_idx"]])
@torch.no_grad()
def test_a_block_with_fewer_tokens_than_taps_survives_the_caches_padding(names):
    model = build("qwen3_5")
    block, hidden = linear_block(model), torch.randn(1, 3, HIDDEN, device=DEVICE)
    expected = torch.cat([block(sequence) for sequence in hidden.split([2, 1], 1)], 1)
    cache = {cache_keyword(block): transformers.DynamicCache(config=model.config)}
    with switched(model):
        assert relative_error(block(hidden, **cache, **only(packing([2, 1]), *names)), expected) < BOUND


def with_image(seed):
    """Text, an image of 2 × 3 merged patches, and more text."""
    ids = tokens(1, 11).roll(seed, 1)
    ids[:, 2:8] = IMAGE_TOKEN
    pixels = torch.randn(24, 12, generator=torch.Generator().manual_seed(seed)).to(DEVICE)
    grid = torch.tensor([[1, 4, 6]], device=DEVICE)
    return ids, {"pixel_values": pixels, "image_grid_thw": grid, "mm_token_type_ids": (ids == IMAGE_TOKEN).int()}


@pytest.mark.parametrize("form", ["seq_idx", "three axes", "four axes"])
def test_sequences_with_images(form, quick):
    model, samples = build_vision_language().train(), [with_image(0), with_image(1)]
    expected = joined([training_step(model, ids, **image) for ids, image in samples])
    ids, batch = torch.cat([ids for ids, _ in samples], 1), packing([11, 11])
    images = {key: torch.cat([image[key] for _, image in samples], int("type" in key)) for key in samples[0][1]}
    axes = torch.cat([model.model.get_rope_index(ids, **image)[0] for ids, image in samples], 2)
    batch = {
        "seq_idx": only(batch, "seq_idx"),
        "three axes": {"position_ids": axes},
        "four axes": {"position_ids": torch.cat([batch["position_ids"][None], axes])},
    }[form]
    with switched(model):
        assert_all_close(training_step(model, ids, **images, **batch), expected)


@torch.no_grad()
def test_an_images_positions_are_not_packing(quick, calls):
    model, (ids, image) = build_vision_language(), with_image(0)
    expected, continued = model(ids, **image).logits, model.generate(ids, **image, max_new_tokens=3)
    with switched(model):
        got = model(ids, **image)
        assert torch.equal(model.generate(ids, **image, max_new_tokens=3), continued)
    assert relative_error(got.logits, expected) < BOUND and got[CACHE] is not None
    assert calls["chunk_gated_delta_rule"] == 2


@pytest.mark.parametrize("name", ["qwen3_5", "deepseek_v3", "bamba"])
@pytest.mark.parametrize("case", ["left padding", "a hole", "a gap", "one sequence"])
@torch.no_grad()
def test_other_positions_are_not_packing(name, case, quick):
    model, ids = build(name), tokens(2, 9)
    mask, described = torch.ones_like(ids), {}
    if case != "one sequence":
        mask[0, slice(0, 4) if case == "left padding" else slice(3, 5)] = int(case == "a gap")
    else:
        described = only(packing([9, 9], 2), "seq_idx", *BOUNDS)
    positions = (mask.cumsum(1) - 1) * mask + (50 * (mask.cumsum(1) > 4) if case == "a gap" else 0)
    expected = model(ids, attention_mask=mask, position_ids=positions).logits
    with switched(model):
        got = model(ids, attention_mask=mask, position_ids=positions, **described)
    assert relative_error(got.logits[mask == 1], expected[mask == 1]) < BOUND and got[CACHE] is not None


@pytest.mark.parametrize("name", UNPACKABLE)
@torch.no_grad()
def test_a_layer_that_we_cannot_restart_refuses_and_is_named(name, quick, calls):
    model, ids = build(name), tokens(1, 32)
    expected = model(ids, use_cache=False).logits
    with switched(model):
        assert relative_error(model(ids, use_cache=False).logits, expected) < BOUND and calls["causal_conv1d_fn"]
        for batch in forms(1).values():
            with pytest.raises(ValueError, match=r"would mix in \w+\.(\w+\.)?layers\.\d\.[\w.]+ \(\w+\)"):
                model(ids, **batch)


def test_such_a_block_refuses_by_itself_too():
    block, hidden = linear_block(build("zamba")), torch.randn(1, 32, HIDDEN, device=DEVICE)
    with switched(block), pytest.raises(ValueError, match="would mix in ZambaMambaMixer"):
        block(hidden, **packing(LENGTHS))


def test_a_family_that_we_have_not_checked_refuses():
    model = build("qwen3_5")
    own = type(model.model)
    members = {"forward": lambda self, inputs_embeds=None, **kwargs: own.forward(self, **kwargs)}
    model.model.__class__ = type("RemoteModel", (own,), members)
    with switched(model), pytest.raises(ValueError, match=r"RemoteModel\), whose layers we have not checked"):
        model(tokens(1, 32), **forms(1)["positions"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seq_lens_q": [0, 20, 10, 32]}, "must not decrease"),
        ({"cu_seq_lens_q": [0, 20, 40]}, "between 0 and T=32"),
        ({"cu_seq_lens_q": [0, 9, 16]}, "ends too soon"),
        ({"seq_idx": [[0] * 32]}, r"seq_idx must be \[batch, tokens\] = \[2, 16\]"),
        ({"attention_mask": [[1] * 16, [1, 1, 0] + [1] * 13]}, "hides tokens inside a packed sequence"),
    ],
)
def test_a_bad_description_is_refused(change, message):
    model, change = build("qwen3_5"), {key: torch.tensor(value, device=DEVICE) for key, value in change.items()}
    with switched(model), pytest.raises(ValueError, match=message):
        model(tokens(2, 16), **packing(LENGTHS, 2) | change)


@pytest.mark.parametrize("form", ["positions", "bounds"])
def test_a_cache_is_refused_and_left_as_it_was(form):
    model = build("qwen3_5")
    cache = transformers.DynamicCache(config=model.config)
    with switched(model), pytest.raises(ValueError, match="a packed batch cannot use a cache"):
        model(tokens(1, 32), **{CACHE: cache}, **forms(1)[form])
    assert cache.get_seq_length(1) == 0


@pytest.mark.parametrize(("form", "rows"), [("positions", 1), ("seq_idx", 2), ("TRL's", 1)])
def test_a_whole_model_compiles_as_one_graph(form, rows, quick):
    model, ids = build("qwen3_5").train(), tokens(rows, 32 // rows)
    expected = one_by_one(model, ids, LENGTHS)
    with switched(model):
        compiled, ops = compile_recording(model)
        assert_all_close(training_step(model, ids, run=compiled, **forms(rows)[form]), expected)
        if form == "positions":  # The same graph serves a batch that is not packed.
            got = training_step(model, ids, run=compiled, **only(packing([32]), "position_ids"))
            assert_all_close(got, training_step(model, ids))
    assert "delta_rule" in ops


@pytest.mark.skipif(DEVICE == "cuda", reason="an assertion on the device would end the process")
@torch.no_grad()
def test_a_compiled_prefill_keeps_its_cache_and_refuses_packing(quick):
    model, ids = build("qwen3_5"), tokens(1, 32)
    with switched(model):
        compiled, _ = compile_recording(model, "eager")
        assert compiled(ids, **only(packing([32]), "position_ids"))[CACHE].get_seq_length(1) == 32
        with pytest.raises(RuntimeError, match="use_cache=False"):
            compiled(ids, **forms(1)["positions"])


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear"])
@pytest.mark.parametrize("new", [1, 4])
@torch.no_grad()
def test_a_decode_step_reads_no_value_on_the_host(name, new):
    """Tensors on the meta device have no values, so reading one raises."""
    model, seen = build(name).to("meta"), []
    model.model.forward = lambda **call: seen.append(call)
    ids = torch.zeros(2, new, dtype=torch.long, device="meta")
    with switched(model):
        model.model(ids, position_ids=ids, attention_mask=ids.new_ones(2, 20), **{CACHE: object()})
    assert seen[0].keys() == {"input_ids", "position_ids", "attention_mask", CACHE}


@pytest.mark.parametrize(
    ("name", "changes", "layer"),
    [
        ("bamba", {}, "model.layers.0.mamba"),
        ("qwen4_exp", {}, r"model.layers.*(ple_embedding|indexer)"),
        ("glm5_next", {}, ".*layers.1.self_attn.indexer"),
        *[("lfm2", {}, "model.layers.0.conv")] * IS_OLD_STACK,
        ("youtu", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "model.rotary_emb"),
    ],
)
def test_context_parallel_is_refused_where_a_layer_would_not_see_it(name, changes, layer):
    model = build(name, **changes)
    with switched(model), pytest.raises(ValueError, match=f"does not reach {layer}"):
        model(tokens(1, 8), cp_context=object())


def test_context_parallel_does_not_replace_an_attention_function_of_the_users(monkeypatch):
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "mine", lambda *args, **kwargs: None)
    model = build("qwen3_5", "mine")
    with switched(model), pytest.raises(ValueError, match="does not reach the attention function 'mine'"):
        model.model.layers[1].self_attn(None, None, None, cp_context=object())


def test_context_parallel_goes_to_an_attention_that_takes_it(monkeypatch):
    def ring(module, query, key, value, attention_mask, cp_context=None, **kwargs):
        raise InterruptedError(cp_context)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "ring", ring)
    model = build("qwen3_5", "ring", layer_types=["full_attention", "linear_attention"])
    with switched(model), pytest.raises(InterruptedError, match="the context"):
        model(tokens(1, 8), cp_context="the context")
