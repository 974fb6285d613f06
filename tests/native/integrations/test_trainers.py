"""The way that users go: a model from files, `kernelize`, and a real step and an evaluation under each trainer."""

import copy
import importlib.util

import peft
import pytest
import tokenizers
import torch
import transformers
from support.models import (
    BOUND,
    DEVICE,
    VOCABULARY,
    assert_all_close,
    build,
    build_vision_language,
    ops_of,
    parameter_gradients,
    reloaded,
    switched,
    tokens,
    without_interpreter,
)

pytestmark = pytest.mark.filterwarnings("ignore:\\nNo kernel mapping found", "ignore:'pin_memory' argument is set")

SEQUENCES = [sequence.tolist() for sequence in tokens(40).split([9, 3, 12, 16])]
END = VOCABULARY - 1
SETTINGS = {
    "max_steps": 1,
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4,
    "learning_rate": 0.0,  # so that the evaluation sees the same weights
    "max_grad_norm": 0.0,
    "bf16": False,
    "use_cpu": DEVICE == "cpu",
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
}


class Gradients(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.values = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def one_by_one(model, sequences):
    """The mean loss over the predicted tokens, and its gradients."""
    total = 0
    for sequence in sequences:
        ids = torch.tensor(sequence, device=DEVICE)
        logits = model(ids[None], use_cache=False).logits[0]
        total = total + torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="sum")
    loss = total / sum(len(sequence) - 1 for sequence in sequences)
    return loss.item(), parameter_gradients(model, loss)


def check(model, make_trainer, sequences, op, calls):
    loss, expected = one_by_one(copy.deepcopy(model), sequences)
    assert not calls
    gradients = Gradients()
    with without_interpreter(), switched(model):
        trainer = make_trainer(callbacks=[gradients])
        trainer.train()
        assert calls[op] and calls["causal_conv1d_fn"] and calls["rms_norm_gated"]
        assert_all_close(gradients.values, expected)
        calls.clear()
        assert trainer.evaluate()["eval_loss"] == pytest.approx(loss, rel=BOUND)
        assert calls[op]


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear", "vision-language"])
@pytest.mark.parametrize("with_bounds", [False, True], ids=["positions", "bounds"])
def test_trainer_with_the_flattening_collator(name, with_bounds, tmp_path, calls):
    model = reloaded(build_vision_language() if name == "vision-language" else build(name), tmp_path / "model")
    data = [{"input_ids": sequence} for sequence in SEQUENCES]
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_bounds)

    def trainer(**more):
        arguments = transformers.TrainingArguments(tmp_path, **SETTINGS)
        return transformers.Trainer(model, arguments, collator, data, data, **more)

    check(model, trainer, SEQUENCES, ops_of(name)[0], calls)


@pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="needs TRL")
@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear"])
@pytest.mark.parametrize("mode", ["default", "packing", "packing with LoRA"])
def test_sft_trainer(name, mode, tmp_path, calls):
    import datasets
    import trl

    model = reloaded(build(name), tmp_path / "model")
    if "LoRA" in mode:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token=str(END))
    sequences = [[*sequence, END] for sequence in SEQUENCES]
    data = datasets.Dataset.from_dict({"input_ids": sequences})

    def trainer(**more):
        arguments = trl.SFTConfig(tmp_path, packing="packing" in mode, max_length=24, **SETTINGS)
        return trl.SFTTrainer(model, arguments, None, data, data, processing_class=tokenizer, **more)

    check(model, trainer, sequences, ops_of(name)[0], calls)
