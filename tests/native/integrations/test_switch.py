"""Both ways in: our `kernelize`, and a layer mapping given to `kernels`."""

import dataclasses

import fla_bundle as fla
import kernels
import pytest
import torch
import transformers
from support.layer_ops import DEVICE, relative_error
from support.models import BOUND, CACHE, LINEAR, build, linear_block, switched, tokens, without_interpreter


@pytest.fixture(autouse=True)
def _quick_inference():
    with torch.no_grad(), without_interpreter():
        yield


def test_the_report_names_what_was_replaced():
    with switched(build("kimi_linear")) as report:
        assert list(report.replaced) == [
            "model.layers.0.self_attn",
            "model.layers.0.self_attn.o_norm",
            "model.layers.1.self_attn",
        ]
        assert report.replaced["model.layers.1.self_attn"] == ["KimiLinearAttention"]
        assert len(report.replaced["model.layers.0.self_attn"]) == 4
        assert "1 × chunk_kimi_delta_attention" in str(report)


def test_the_report_names_what_was_left_alone_and_what_becomes_of_packing():
    with switched(build("bamba")) as report:
        assert report.replaced == {"model.layers.0.mamba": report.replaced["model.layers.0.mamba"]}
        assert "1 × model.layers.0.mamba: its state-space scan" in str(report)
        assert "refused: its sequences would mix in model.layers.0.mamba (BambaMixer)" in str(report)
    with switched(build("glm5_next")) as report:
        assert [reason[:19] for reason in report.left_alone.values()] == ["it attends sparsely"]
    with switched(build("qwen3_5")) as report:
        assert not report.left_alone and "kept apart" in report.packing
    with switched(linear_block(build("qwen3_5"))) as report:
        assert "must come with cu_seq_lens_q or seq_idx" in report.packing


def test_the_report_says_whether_other_models_are_switched_too(calls):
    model, other = build("qwen3_5"), build("qwen3_5")
    with switched(model) as report:
        other(tokens(1, 5))
        assert report.process_wide == bool(calls) == ("every model" in str(report))


def test_a_model_with_nothing_to_replace_is_refused():
    with pytest.raises(ValueError, match="Linear has no delta rule"):
        fla.kernelize(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, got str"):
        fla.kernelize("Qwen/Qwen3.5-27B")


def test_missing_hooks_are_explained():
    model = build("qwen3_5")
    del linear_block(model)._kernel_funcs
    with pytest.raises(RuntimeError, match="Qwen3_5GatedDeltaNet has no kernel hooks"):
        fla.kernelize(model)


def test_an_unknown_signature_is_refused_and_nothing_changes(monkeypatch, calls):
    model = build("kimi_linear")
    with monkeypatch.context() as patch:
        patch.setattr(type(model.model.layers[1].self_attn), "forward", lambda self, hidden_states, novelty: None)
        with pytest.raises(ValueError, match=r"model.layers.1.self_attn expects \(hidden_states, novelty\)"):
            fla.kernelize(model)
    model(tokens(1, 5))
    assert not calls


@pytest.mark.parametrize(
    ("layer", "op", "gate_shape"),
    [
        ("chunk_gated_delta_rule", "chunk_gated_delta_rule", ()),
        ("recurrent_gated_delta_rule", "fused_recurrent_gated_delta_rule", ()),
        ("chunk_kimi_delta_attention", "chunk_kda", (16,)),
        ("recurrent_kimi_delta_attention", "fused_recurrent_kda", (16,)),
    ],
)
@pytest.mark.parametrize("layout", [{}, {"state_v_first": True}, {"transpose_state_layout": True}], ids=str)
def test_layers_pass_on_the_ops_keywords_drop_others_and_have_gradients(layer, op, gate_shape, layout):
    q, k, v = torch.randn(3, 1, 6, 2, 16, device=DEVICE)
    g, beta = -torch.rand(1, 6, 2, *gate_shape, device=DEVICE), torch.rand(1, 6, 2, device=DEVICE)
    state, bounds = torch.randn(2, 2, 16, 16, device=DEVICE), torch.tensor([0, 2, 6], device=DEVICE)
    options = {"scale": 0.3, "initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    with torch.enable_grad():
        v = v.clone().requires_grad_()
        expected = getattr(fla, op)(q, k, v, g=g, beta=beta, cu_seqlens=bounds, state_v_first=bool(layout), **options)
        got = getattr(fla.layers, layer)()(q, k, v, g, beta, cu_seq_lens_q=bounds, use_cache=True, **layout, **options)
        gradients = [torch.autograd.grad(o.sum(), v) for o, _ in (got, expected)]
    torch.testing.assert_close((got, gradients[0]), (expected, gradients[1]), rtol=0, atol=0)


@dataclasses.dataclass(frozen=True)
class SourceTree:
    """A layer repository for `kernels`, which checks each class that it loads against what it replaces."""

    layer_name: str
    user: str  # `kernels` checks a repository only once

    def load(self):
        return getattr(fla.layers, self.layer_name)


@pytest.mark.filterwarnings("ignore:.*No kernel mapping found", "ignore:\\nNo kernel mapping found")
@pytest.mark.parametrize("name", [*LINEAR, "deepseek_v3", "deepseek_v2", "mistral4"])
def test_kernels_accepts_every_layer_for_training_and_compiling(name, calls, monkeypatch):
    model, ids = build(name), tokens(1, 10)
    expected = model(ids).logits
    has_dilation = tuple(map(int, transformers.__version__.split(".")[:2])) > (5, 17)
    layers = {
        "chunk_gated_delta_rule": "chunk_gated_delta_rule",
        "fused_recurrent_gated_delta_rule": "recurrent_gated_delta_rule",
        "chunk_kda": "chunk_kimi_delta_attention",
        "fused_recurrent_kda": "recurrent_kimi_delta_attention",
        "RMSNormGated": "FusedRMSNormGated",
        "causal_conv1d_fn": "causal_conv1d_fn" if has_dilation else "causal_conv1d_fn_without_dilation",
        "causal_conv1d_update": "causal_conv1d_update",
    }
    attention = type(model.model.layers[1].self_attn)
    if hasattr(attention, "expand_kv"):
        monkeypatch.setattr(attention, "kernel_layer_name", "latent", raising=False)
        layers["latent"] = attention.__name__
    mapping = {hook: {DEVICE: SourceTree(layer, name)} for hook, layer in layers.items()}
    mode = kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE
    try:
        with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
            kernels.kernelize(model, mode=mode)
        cache = transformers.DynamicCache(config=model.config)
        got = torch.cat([model(piece, **{CACHE: cache}).logits for piece in ids.split(9, 1)], 1)
    finally:
        with kernels.use_kernel_mapping({}, inherit_mapping=False):
            kernels.kernelize(model, mode=mode)
    assert relative_error(got, expected) < BOUND
    assert len(calls) == (6 if name == "kimi_linear" else 5 if name in LINEAR else 1)
