"""`mla_decode_fwd` against plain attention, on every route."""

import dataclasses
import itertools
import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fla_bundle import mla_decode_fwd
from fla_bundle.native.mla import launchers
from fla_bundle.native.mla.tiling import Tiling
from support.cards import this_card
from support.kernel_sets import gluon_set_of
from support.mla import Case, assert_right, make_inputs
from support.sweep import count_calls

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
ARCH = gluon_set_of(this_card())
EDGES = (1, 31, 32, 63, 64, 65)
NARROW = {} if ON_GPU else {"latent": 32, "rope": 16}  # where a case is not about the channels, a CPU takes few

CASES = {
    "more splits than tokens": Case((*EDGES, 8192), splits=32, **NARROW),
    "tile edges, 12 heads": Case((*EDGES, 129), heads=12),
    "three sequences": Case((10_000, 3_333, 7_001), **NARROW),
    "one long among short": Case((40, 2_000, 70, 1, 200), page_size=16, **NARROW),
    "empty sequences": Case((0, 100, 0, 300, 0), **NARROW),
    "empty sequences, split": Case((0, 100, 0), splits=3, **NARROW),
    "only empty sequences": Case((0, 0), **NARROW),
    "1 to 8 query tokens": Case((260,) * 8, queries=(1, 8, 2, 7, 3, 6, 4, 5), **NARROW),
    "1 to 8 query tokens, 12 heads": Case((260,) * 4, queries=(8, 1, 3, 5), heads=12, splits=5, **NARROW),
    "the last tile hidden from early queries": Case((65, 130, 257), queries=4, heads=12, splits=5, **NARROW),
    "more queries than keys": Case((2, 0, 9), queries=4, **NARROW),
    "one sequence has most queries": Case((300, 50, 70, 20), queries=(9, 1, 0, 1), **NARROW),
    "not causal": Case((260, 3), queries=4, causal=False, **NARROW),
    "more sequences than one scan": Case((5,) * 130 + (200,), queries=(0,) * 126 + (1,) * 5, **NARROW),
    **{f"{n} heads": Case((70, 260), heads=n, **NARROW) for n in (1, 20, 64, 128)},
    "2 KV heads": Case((70, 260), queries=(2, 1), heads=24, kv_heads=2, page_size=16, **NARROW),
    **{f"page size {n}": Case((n, 1_000, n + 1), page_size=n, **NARROW) for n in (16, 64, 480)},
    **{f"{n} splits": Case((1_100,), splits=n, **NARROW) for n in (1, 16, 256)},
    **{f"{a} + {b} channels": Case((70, 260), latent=a, rope=b) for a, b in ((256, 32), (80, 24), (128, 0), (1024, 8))},
}


@pytest.fixture(params=["torch", "triton", pytest.param("gluon", marks=pytest.mark.gpu)])
def backend(request):
    if request.param == "gluon" and ARCH not in ("sm80", "sm90", "gfx950"):
        pytest.skip(f"no Gluon kernel for {ARCH}")
    return request.param


def inputs_for(backend, case, dtype=None):
    """Skips the cases that a Gluon kernel does not promise."""
    if backend == "gluon":
        narrow_guard = case.heads <= 16 and case.kv_heads == 1 and case.page_size == 1 and dtype is None
        if (case.latent, case.rope) != (512, 64) or (ARCH == "gfx950" and not narrow_guard):
            pytest.skip("outside the Gluon kernel's guard")
    return make_inputs(case, torch.float32 if backend == "triton" and not ON_GPU else dtype or torch.bfloat16, DEVICE)


def check(backend, inputs):
    """Call with NaN in all new memory, the workspace included."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        out, lse = mla_decode_fwd(**inputs, return_lse=True, backend=backend)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_right(inputs, out, lse)
    return out, lse


def skip_if_gluon(backend, *archs):
    if backend == "gluon" and ARCH in archs:
        pytest.skip("outside the Gluon kernel's guard")


@pytest.mark.parametrize("name", CASES)
def test_matches_attention(backend, name):
    inputs = inputs_for(backend, CASES[name])
    if backend == "triton" and CASES[name].latent == 1024 and this_card().shared_bytes < 100 * 1024:
        with pytest.raises(ValueError, match="bytes of shared memory for 1032 channels"):
            check(backend, inputs)
        backend = "torch"
    assert check(backend, inputs)[0] is inputs["out"]


@pytest.mark.parametrize("heads", [12, 16])
@pytest.mark.parametrize("length", [4096, 100_000, 262_144])
def test_long_contexts(backend, length, heads, monkeypatch):
    if not ON_GPU:  # the interpreter's time goes by the number of tiles
        monkeypatch.setattr(launchers, "triton_tiling", lambda *_: Tiling(32, 8192 if length > 8192 else 512, 4, 3))
    check(backend, inputs_for(backend, Case((length,), queries=1 if heads == 16 else 2, heads=heads, **NARROW)))


@pytest.mark.parametrize(("sequences", "pieces"), [(1, 8), (2, 4), (3, 2)])
def test_equal_contexts_are_cut_into_equal_pieces(sequences, pieces, monkeypatch):
    """With q = 0, a piece's LSE counts its keys."""
    plan, workspace, made = launchers.splits.plan, launchers._workspace, []
    monkeypatch.setattr(launchers.splits, "plan", lambda *a, **k: plan(*a, **k | {"resident": sequences * pieces}))
    monkeypatch.setattr(launchers, "_workspace", lambda *a: made.append(workspace(*a)) or made[-1])
    inputs = inputs_for("triton", Case((128 * pieces,) * sequences, **NARROW))
    inputs["q"].zero_()
    check("triton", inputs)
    assert made[0].part_lse[: sequences * pieces, 0].exp2().round().tolist() == [128] * (sequences * pieces)


@pytest.mark.parametrize(("dtype", "heads"), [(torch.float16, 16), (torch.float16, 64), (torch.float32, 16)])
def test_other_dtypes(backend, dtype, heads):
    if dtype == torch.float32:
        skip_if_gluon(backend, "sm80", "sm90")
    check(backend, inputs_for(backend, Case((70, 700), heads=heads, **NARROW), dtype))


@pytest.mark.parametrize("fp8_query", [False, True])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2])
@pytest.mark.parametrize("heads", [16, pytest.param(64, marks=pytest.mark.gpu)])
def test_fp8_with_descales(backend, dtype, fp8_query, heads):
    skip_if_gluon(backend, "gfx950", "sm80")
    inputs = inputs_for(backend, Case((70, 700), queries=(2, 1), heads=heads, page_size=16, **NARROW))
    inputs["kv_buffer"], inputs["kv_descale"] = (
        (inputs["kv_buffer"] * 20).to(dtype),
        torch.tensor([0.05], device=DEVICE),
    )
    if fp8_query:
        inputs["q"], inputs["q_descale"] = (inputs["q"] * 8).to(dtype), torch.tensor(0.125, device=DEVICE)
    if fp8_query and (ON_GPU or backend == "torch"):
        inputs["out"] = None
        assert check(backend, inputs)[0].dtype == torch.bfloat16
    else:
        check(backend, inputs)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])
@pytest.mark.parametrize(("latent", "rope"), [(256, 0), (512, 64)])
def test_every_fp8_value_is_read_exactly(backend, dtype, latent, rope):
    skip_if_gluon(backend, "gfx950", "sm80")
    inputs = inputs_for(backend, Case((1,), latent=latent, rope=rope))
    values = torch.arange(latent + rope, device=DEVICE).to(torch.uint8).view(dtype).float().nan_to_num()
    out = mla_decode_fwd(**inputs | {"kv_buffer": values.to(dtype).expand(3, 1, 1, -1)}, backend=backend)
    assert torch.equal(out.float(), values[:latent].expand_as(out))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1e-25, 1e25])
@pytest.mark.parametrize("heads", [16, 128])
def test_an_fp8_cache_leaves_the_query_its_range(backend, size, heads):
    skip_if_gluon(backend, "gfx950", "sm80")
    inputs = inputs_for(backend, Case((70, 700), heads=heads))
    inputs["q"][:, 1] = 0
    inputs["q"][:, 2] *= 1e-9
    scaled = {"q": inputs["q"] * size, "softmax_scale": inputs["softmax_scale"] / size}
    check(backend, inputs | scaled | {"kv_buffer": inputs["kv_buffer"].to(torch.float8_e4m3fn)})


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize(("dtype", "cache"), [(torch.float16, torch.float16), (torch.bfloat16, torch.float8_e4m3fn)])
def test_many_small_weights_are_not_lost(backend, dtype, cache, heads):
    """Key 0 has no value and takes nearly all the weight. Each other one gets e⁻¹⁸, which is 0 in float16."""
    skip_if_gluon(backend, *["sm80"] * (cache.itemsize == 1))
    inputs = inputs_for(backend, Case((50_000,), heads=heads, splits=1), dtype)
    inputs["q"].zero_()[..., -1] = 18
    inputs["kv_buffer"].zero_()[..., :512] = 64
    inputs["kv_buffer"][inputs["block_tables"][0, 0]] = torch.eye(576, dtype=dtype, device=DEVICE)[-1]
    check(backend, inputs | {"kv_buffer": inputs["kv_buffer"].to(cache), "softmax_scale": 1.0})


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])
def test_an_fp8_output_is_scaled_rounded_and_clamped(backend, dtype, splits):
    """A context of one key gives its value exactly, so these are chosen: every tie, and sizes beyond both ends."""
    skip_if_gluon(backend, "gfx950")
    inputs = inputs_for(backend, Case((1, 200, 1), splits=splits))
    exact = torch.arange(256, device=DEVICE).to(torch.uint8).view(dtype).float().nan_to_num().sort().values
    chosen = torch.cat([exact, (exact[1:] + exact[:-1]) / 2, exact[-1:] * 3]) / 4
    inputs["kv_buffer"][inputs["block_tables"][0, 0], 0, 0, :512] = chosen.to(inputs["q"].dtype)
    inputs["q"][0], inputs["block_tables"][2, 0] = 0, -1
    plain = mla_decode_fwd(**inputs | {"out": inputs["out"].float()}, backend=backend)
    scaled = {"out": inputs["out"].to(dtype), "out_scale": torch.tensor(0.25, device=DEVICE)}
    out, most = mla_decode_fwd(**inputs | scaled, backend=backend), torch.finfo(dtype).max
    assert out is scaled["out"] and out[2].float().isnan().all() and torch.equal(plain[0, 0], chosen)
    assert torch.equal(out[:2].float(), (plain[:2] * 4).clamp(-most, most).to(dtype).float())


def test_aiters_other_keywords_are_taken_at_their_defaults_alone():
    inputs = inputs_for("torch", Case((70,), **NARROW))
    check("torch", inputs | {"q_scales": None, "out_scale": None, "shuffled_kv_cache": False, "skip_reduce": False})
    for name, value in ("q_scales", inputs["q"]), ("shuffled_kv_cache", True), ("skip_reduce", True):
        with pytest.raises(ValueError, match=f"{name}.* is not supported"):
            mla_decode_fwd(**inputs, **{name: value})


def test_rdnas_way_of_reading_the_query_again_for_each_tile(monkeypatch):
    monkeypatch.setattr(launchers, "triton_tiling", lambda *_: Tiling(16, 16, 8, 1, rereads_query=True))
    inputs = inputs_for("triton", Case((70, 33), queries=(2, 1), latent=200))
    check("triton", inputs)
    check("triton", inputs | {"kv_buffer": inputs["kv_buffer"].to(torch.float8_e4m3fn)})


def test_descales_without_fp8(backend):
    skip_if_gluon(backend, "gfx950")
    scales = {"q_descale": torch.tensor(2.0, device=DEVICE), "kv_descale": torch.tensor(0.5, device=DEVICE)}
    check(backend, inputs_for(backend, Case((70, 700), **NARROW)) | scales)


@pytest.mark.parametrize(("heads", "splits"), [(16, None), (64, 1)])
@pytest.mark.parametrize("scale", [0.2, -4.0])
def test_large_scores_do_not_overflow(backend, scale, heads, splits):
    """The peak of a row is passed many times, by little or by much."""
    inputs = inputs_for(backend, Case((700, 70), heads=heads, splits=splits, **NARROW))
    check(backend, inputs | {"softmax_scale": scale})


def spread(tensor, dim):
    """The same values, with a gap of NaN (or wild integers) after each along `dim`."""
    gap = torch.full_like(tensor, math.nan if tensor.is_floating_point() else 1 << 30)
    return torch.stack([tensor, gap], dim + 1).select(dim + 1, 0)


@pytest.mark.parametrize("channels_too", [False, True])
def test_strided_tensors(backend, channels_too):
    skip_if_gluon(backend, "gfx950", *["sm80", "sm90"] * channels_too)
    inputs = inputs_for(backend, Case((70, 300), queries=(2, 1), heads=8, kv_heads=2, page_size=16, **NARROW))
    for name in "q", "kv_buffer", "out":
        tensor = spread(inputs[name].transpose(0, 1), 1).transpose(0, 1)
        inputs[name] = spread(tensor, tensor.dim() - 1) if channels_too else tensor
    for name in "cu_seqlens_q", "seqused_k", "block_tables":
        inputs[name] = spread(inputs[name].long(), inputs[name].dim() - 1)
    check(backend, inputs)


def test_cache_as_two_tensors(backend):
    inputs = inputs_for(backend, Case((70, 300), **NARROW))
    parts = inputs["kv_buffer"].split((inputs["kv_lora_rank"], inputs["qk_rope_head_dim"]), 3)
    check(backend, inputs | {"kv_buffer": tuple(part.contiguous() for part in parts), "out": None})


def test_one_page_for_each_sequence(backend):
    inputs = inputs_for(backend, Case((70, 300), page_size=300, **NARROW))
    check(backend, inputs | {"block_tables": inputs["block_tables"][:, :1]})


@pytest.mark.large
def test_page_offsets_beyond_32_bits(backend):
    inputs = inputs_for(backend, Case((70, 300), **NARROW))
    cache = inputs["kv_buffer"]
    skipped = (1 << 31) // cache[0].numel() + 1
    inputs["kv_buffer"] = cache.new_empty((skipped + len(cache), *cache.shape[1:]))  # a CPU maps only what is touched
    inputs["kv_buffer"][skipped:] = cache
    inputs["block_tables"] += skipped
    check(backend, inputs)


def test_padding_tokens_are_left_alone(backend):
    inputs = inputs_for(backend, Case((70, 300), **NARROW))
    padded = {name: torch.cat([inputs[name], torch.full_like(inputs[name], 7)]) for name in ("q", "out")}
    out, lse = mla_decode_fwd(**inputs | padded, return_lse=True, backend=backend)
    assert_right(inputs, out[:2], lse[:2])
    assert (out[2:] == 7).all()


def test_nothing_to_do(backend):
    assert check(backend, inputs_for(backend, Case((70,), queries=0, **NARROW)))[1].shape == (0, 16)
    inputs = inputs_for(backend, Case((0,), **NARROW))
    check(backend, inputs | {"block_tables": inputs["block_tables"][:, :0], "kv_buffer": inputs["kv_buffer"][:0]})


def test_explicit_splits_give_the_same_bits_alone_and_in_a_batch(backend):
    if backend == "torch":
        pytest.skip("it has no splits")
    inputs = inputs_for(backend, Case((300, 500), splits=3, **NARROW))
    together = check(backend, inputs)[0]
    last = {name: inputs[name][1:] for name in ("q", "seqused_k", "block_tables")}
    alone = mla_decode_fwd(**inputs | last | {"out": None, "cu_seqlens_q": inputs["cu_seqlens_q"][:2]}, backend=backend)
    assert torch.equal(alone, together[1:])


def random_case(seed):
    draw = random.Random(seed)
    sequences = draw.choice([1, 2, 5, 33, 140] if ON_GPU else [1, 2, 4])
    longest = draw.choice([70, 700, 7000 // (1 + sequences // 30)] if ON_GPU else [70, 400])
    heads, kv_heads, page_size = draw.choice(
        [(16, 1, 1), (12, 1, 1), (16, 1, 64), (20, 1, 1), (128, 1, 1), (24, 2, 16)]
    )
    most_queries = draw.choice([1, 1, 8 if ON_GPU else 2])
    return Case(
        lengths=tuple(draw.choice([0, 64, longest, *[draw.randrange(longest)] * 5]) for _ in range(sequences)),
        queries=tuple(draw.randint(most_queries == 1, most_queries) for _ in range(sequences)),
        heads=heads,
        kv_heads=kv_heads,
        page_size=page_size,
        splits=draw.choice([None, None, None, 1, 3, 17 if ON_GPU else 2]),
        seed=seed,
        **NARROW,
    )


@pytest.mark.parametrize("seed", range(count_calls(on_gpu=250, on_cpu=4)))
def test_random_calls_are_right_and_repeat(backend, seed):
    fp8 = seed % 4 == 3 and (backend, ARCH) != ("gluon", "sm80")
    inputs = inputs_for(backend, random_case(seed), torch.bfloat16 if fp8 else None)
    if fp8:
        inputs["kv_buffer"] = inputs["kv_buffer"].to(torch.float8_e4m3fn)
    out, lse = check(backend, inputs)
    again = mla_decode_fwd(**inputs | {"out": None}, return_lse=True, backend=backend)
    assert torch.equal(out, again[0]) and torch.equal(lse, again[1])


def test_repeated_calls_follow_their_own_tensors(backend):
    for seed in range(4):
        inputs = inputs_for(backend, Case((70, 130), seed=seed, **NARROW))
        assert check(backend, inputs)[0] is inputs["out"]
        check(backend, inputs | {"out": None})


def test_compiles_as_one_graph(backend):
    compiled = torch.compile(mla_decode_fwd, fullgraph=True, backend="inductor" if ON_GPU else "aot_eager")
    torch.compiler.reset()
    for lengths, keep_out in ((70, 130), True), ((5, 9, 80), False):  # the second makes the shapes symbolic
        inputs = inputs_for(backend, Case(lengths, **NARROW))
        out, lse = compiled(**inputs | ({} if keep_out else {"out": None}), return_lse=True, backend=backend)
        assert_right(inputs, inputs["out"] if keep_out else out, lse)


@pytest.mark.gpu
@pytest.mark.parametrize("splits", [None, 16])
def test_a_graph_follows_the_lengths(backend, splits):
    inputs = inputs_for(backend, Case((9_000, 300, 5_000), queries=2, splits=splits)) | {"max_seqlen_kv": 3}
    inputs["seqused_k"].fill_(3)
    check(backend, inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = mla_decode_fwd(**inputs, return_lse=True, backend=backend)
    for lengths, bounds in (
        ((64, 65, 0), (0, 2, 4, 6)),
        ((9_000, 300, 5_000), (0, 4, 5, 6)),
        ((7, 300, 1), (0, 0, 6, 6)),
    ):
        inputs["seqused_k"].copy_(torch.tensor(lengths))
        inputs["cu_seqlens_q"].copy_(torch.tensor(bounds))
        graph.replay()
        assert_right(inputs, out, lse)


@pytest.mark.gpu
def test_a_call_waits_for_the_one_before(backend):
    """Kernels start early, so chain calls through q with no other kernel between them."""
    inputs = inputs_for(backend, Case((20_000, 300)))
    skip_if_gluon(backend, "gfx950")
    queries = [inputs["q"].clone() for _ in range(9)]

    def chain(after_each):
        for q, following in itertools.pairwise(queries):
            mla_decode_fwd(**inputs | {"q": q, "out": following[..., :512]}, backend=backend)
            after_each()

    chain(torch.cuda.synchronize)
    expected, graph = queries[-1].clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        chain(lambda: None)
    for q in queries[1:]:
        q[..., :512] = math.nan
    graph.replay()
    assert torch.equal(queries[-1], expected)


@pytest.mark.gpu
def test_new_lengths_and_batch_sizes_compile_nothing(backend, monkeypatch):
    import triton

    check(backend, inputs_for(backend, Case((70, 300))))
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for lengths in (1,), (15,) * 16, (4_095, 1, 7):
        check(backend, inputs_for(backend, Case(lengths)))
    assert not compiled


@pytest.mark.gpu
def test_threads_and_streams_share_no_workspace(backend):
    calls = [inputs_for(backend, Case((5_000, 300), heads=7, seed=seed)) for seed in range(4)]
    torch.cuda.synchronize()

    def run(inputs):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [mla_decode_fwd(**inputs, return_lse=True, backend=backend) for _ in range(10)][-1]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, calls))
    torch.cuda.synchronize()
    for inputs, result in zip(calls, results, strict=True):
        assert_right(inputs, *result)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one(backend):
    check(backend, make_inputs(Case((70, 3_000)), torch.bfloat16, torch.device("cuda", 1)))


@pytest.mark.skipif(ARCH != "sm90", reason="needs Hopper")
@pytest.mark.parametrize(
    "name", ["more splits than tokens", "empty sequences", "three sequences", "1 to 8 query tokens"]
)
def test_the_shared_gluon_logic_as_gfx950_uses_it(name, monkeypatch):
    from support.mla_gluon import attend_like_gfx950

    monkeypatch.setattr(launchers, "_gluon_kernel", lambda _: attend_like_gfx950)
    monkeypatch.setattr(launchers, "gluon_tiling", lambda *_: Tiling(16, 64, 4, 2))
    check("gluon", inputs_for("gluon", dataclasses.replace(CASES[name], heads=12)))
