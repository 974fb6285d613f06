"""The switch outlasts whatever is done to a model, and `undo()` leaves nothing behind."""

import contextlib
import copy
import dataclasses
import io

import accelerate.hooks
import fla_bundle as fla
import kernels
import peft
import pytest
import torch
import transformers
from support.layer_ops import DEVICE, relative_error
from support.models import (
    BOUND,
    CACHE,
    IS_OLD_STACK,
    build,
    linear_block,
    packing,
    reloaded,
    switched,
    tokens,
    without_interpreter,
)

KIMI_OPS = {
    "chunk_kda",
    "kda_step",
    "causal_conv1d_fn",
    "rms_norm_gated",
    "mla_decode_fwd",
}
SMALLER_OPS = KIMI_OPS - {"kda_step"} | {"causal_conv1d_update", "fused_recurrent_kda"}  # with a hook on the norm


@pytest.fixture(autouse=True)
def _quick_inference():
    with torch.no_grad(), without_interpreter():
        yield


def outputs(model, packed=False):
    """The logits of a prefill, a decode step and two more sequences."""
    ids, cache = tokens(1, 9), {CACHE: transformers.DynamicCache(config=model.config)}
    steps = [model(piece, **cache).logits for piece in ids.split(8, 1)]
    if not packed:
        return torch.cat([*steps, *(model(piece).logits for piece in ids.split(5, 1))], 1)
    return torch.cat([*steps, model(ids, position_ids=packing([5, 4])["position_ids"]).logits], 1)


def assert_switched(model, expected, calls, ops=KIMI_OPS):
    calls.clear()
    assert relative_error(outputs(model, packed=True), expected) < BOUND
    assert calls.keys() == ops


class Doubling(torch.nn.Module):
    """Stands in for a kernel that transformers would fetch from the Hub."""

    has_backward = can_torch_compile = True

    def forward(self, hidden_states):
        return 2 * type(self).forward(self, hidden_states)


class Rival(torch.nn.Module):
    has_backward = can_torch_compile = True

    def forward(self, hidden_states, cache=None, attention_mask=None, **kwargs):
        return torch.zeros_like(hidden_states)


@dataclasses.dataclass(frozen=True)
class Local:
    layer: type

    def load(self):
        return self.layer


@contextlib.contextmanager
def hub_kernels_for(model, **layers):
    """Leaves the model as `from_pretrained` does on a GPU, with `layers` for transformers' default kernels."""
    mapping = {hook: {DEVICE: Local(layer)} for hook, layer in layers.items()}
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        model.set_use_kernels(True)
        yield


@pytest.mark.filterwarnings("ignore:\\nNo kernel mapping found")
def test_mode_changes_of_a_model_that_was_loaded_with_defaults(tmp_path, calls):
    model = reloaded(build("kimi_linear"), tmp_path)
    assert model.use_kernels != IS_OLD_STACK
    expected = outputs(model)
    with switched(model):
        for mode in True, False, True, False:
            assert_switched(model.train(mode), expected, calls)
        model.use_kernels = False  # as `Trainer` does before it replicates a model
        assert_switched(model, expected, calls)


@pytest.mark.filterwarnings("ignore:\\nNo kernel mapping found")
def test_other_hub_kernels_stay_and_a_rival_for_the_block_steps_aside(calls):
    model, ids = build("qwen3_5"), tokens(1, 5)
    plain = model(ids).logits
    with hub_kernels_for(model, SiLU=Doubling):
        expected = model(ids).logits
    with hub_kernels_for(model, SiLU=Doubling, Qwen3_5GatedDeltaNet=Rival):
        rivals = model(ids).logits
        with switched(model):
            for mode in False, True, False:
                assert relative_error(model.train(mode)(ids).logits, expected) < BOUND
        assert calls["chunk_gated_delta_rule"] == 3 and torch.equal(model(ids).logits, rivals)
    assert relative_error(plain, expected) > 0.01 and relative_error(rivals, expected) > 0.01


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def replicated(model):
    """What `DataParallel` makes for each device, which it will only do on a GPU."""
    replicas = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for module, replica in replicas.items():
        replica._modules.update({name: replicas.get(child) for name, child in module._modules.items()})
        for name, parameter in module._parameters.items():
            replica._parameters[name] = None if parameter is None else torch.nn.Parameter(parameter.clone())
    return replicas[model]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded, replicated])
def test_a_duplicate_is_switched_and_runs_on_its_own_weights(duplicate, calls):
    if duplicate is saved_and_loaded and IS_OLD_STACK:
        pytest.skip("kernels 0.16 cannot pickle its own hooks")
    model = build("kimi_linear")
    expected = outputs(model)
    with switched(model):
        twin = duplicate(model)
        for parameter in model.parameters():
            parameter.zero_()
        assert_switched(twin, expected, calls)


def snapshot(model):
    targets = [
        target for module in model.modules() for target in (module, *getattr(module, "_kernel_funcs", {}).values())
    ]
    return [(type(target), dict(vars(target))) for target in targets]


@pytest.mark.parametrize("name", ["kimi_linear", "qwen3_5", "bamba"])
def test_undo_restores_every_class_and_attribute(name, calls):
    model = build(name)
    accelerate.hooks.add_hook_to_module(model.model, accelerate.hooks.ModelHook())
    before, keys = snapshot(model), list(model.state_dict())
    with switched(model) as first:
        with switched(model) as second:
            assert second.replaced == first.replaced
        assert snapshot(model) != before and list(model.state_dict()) == keys
    assert snapshot(model) == before
    model(tokens(1, 5))
    assert not calls


def test_accelerates_hooks_and_a_users_wrapper_still_run(calls):
    model, seen = build("kimi_linear"), []
    expected = outputs(model)

    class Noting(accelerate.hooks.ModelHook):
        def post_forward(self, module, output):
            seen.append("hook")
            return output

    accelerate.hooks.add_hook_to_module(linear_block(model).o_norm, Noting())
    own = model.model.forward
    model.model.forward = lambda *args, **kwargs: seen.append("wrapper") or own(*args, **kwargs)
    with switched(model):
        assert_switched(model, expected, calls, SMALLER_OPS)
        assert seen == ["wrapper", "hook"] * 3
        accelerate.hooks.remove_hook_from_module(model, recurse=True)
        assert_switched(model, expected, calls, SMALLER_OPS)


def test_undo_keeps_a_subclass_that_was_made_since():
    model = build("kimi_linear")
    original = type(model.model)
    with switched(model):
        model.model.__class__ = sharded = type("Sharded", (type(model.model),), {})  # as FSDP does
    assert type(model.model) is sharded and sharded.__bases__ == (original,)


def test_a_backbone_that_peft_calls_by_its_forward_keeps_sequences_apart():
    backbone, ids = build("qwen3_5").model, tokens(1, 9)
    model = peft.get_peft_model(backbone, peft.LoraConfig(target_modules="all-linear"))
    expected = torch.cat([model(input_ids=piece).last_hidden_state for piece in ids.split(5, 1)], 1)
    with switched(model):
        got = model(input_ids=ids, position_ids=packing([5, 4])["position_ids"]).last_hidden_state
    assert relative_error(got, expected) < BOUND


def test_a_switched_model_saves_the_files_of_an_ordinary_one(tmp_path):
    model = build("kimi_linear")
    model.save_pretrained(tmp_path / "before")
    with switched(model):
        model.save_pretrained(tmp_path / "after")
    files = [{path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("before", "after")]
    assert files[0] == files[1]


def test_another_models_undo_never_lets_sequences_mix():
    first, second, ids = build("qwen3_5"), build("qwen3_5"), tokens(1, 9)
    expected = torch.cat([second(piece).logits for piece in ids.split(5, 1)], 1)
    report = fla.kernelize(first)
    with switched(second):
        report.undo()
        if IS_OLD_STACK:
            with pytest.raises(RuntimeError, match="call kernelize again"):
                second(ids, **packing([5, 4]))
        with switched(second):
            assert relative_error(second(ids, **packing([5, 4])).logits, expected) < BOUND
