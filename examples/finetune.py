#!/usr/bin/env python3
"""Fine-tune a switched model on packed paragraphs, with transformers' Trainer."""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers_model import load_bundle

MOST_TOKENS = 512  # of one paragraph


def load_model(name: str | None) -> tuple[Any, Callable[[str], list[int]]]:
    """The model, and a function from text to its tokens."""
    if name:
        # Without use_kernels=False, transformers would also fetch kernels of its own, which needs the Hub.
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False)
        return model, transformers.AutoTokenizer.from_pretrained(name).encode
    config = transformers.Qwen3_5TextConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        num_attention_heads=2,
        head_dim=64,
        num_key_value_heads=2,
    )
    return transformers.AutoModelForCausalLM.from_config(config), lambda text: list(text.encode())


def print_kernels(trainer: Any) -> None:
    """The GPU time of one more step, by kernel."""
    batch = next(iter(trainer.get_train_dataloader()))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        with torch.autocast("cuda", torch.bfloat16):
            trainer.model(**batch).loss.backward()
        torch.cuda.synchronize()
    for event in sorted(profile.key_averages(), key=lambda event: -event.device_time_total)[:25]:
        print(f"{event.device_time_total:10.0f} µs {event.count:4} × {event.key[:90]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", default="build", help="a build's folder or a Hub repo (default: build)")
    parser.add_argument("--model", help="a model's name or folder (default: a small Qwen3.5 with random weights)")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "README.md", help="a UTF-8 file")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--out", type=Path, help="save the trained model in this folder")
    parser.add_argument("--profile", action="store_true", help="list the kernels of one step, on a GPU")
    args = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    if args.profile and not on_gpu:
        sys.exit("error: --profile needs a GPU")
    try:
        paragraphs = [part for part in args.text.expanduser().read_text("utf-8-sig").split("\n\n") if part.strip()]
    except (OSError, UnicodeError) as error:
        sys.exit(f"error: cannot read {args.text}: {error}")
    if not paragraphs:
        sys.exit(f"error: {args.text} has no text")

    torch.manual_seed(0)
    fla, (model, encode) = load_bundle(args.bundle), load_model(args.model)
    print(fla.kernelize(model))

    data = [{"input_ids": encode(paragraph)[:MOST_TOKENS]} for paragraph in paragraphs]
    with tempfile.TemporaryDirectory() as scratch:
        settings = transformers.TrainingArguments(
            scratch,
            max_steps=args.steps,
            per_device_train_batch_size=4,
            learning_rate=1e-5 if args.model else 3e-3,
            bf16=on_gpu,
            use_cpu=not on_gpu,
            save_strategy="no",
            report_to=[],
        )
        # The collator lays a batch's paragraphs end to end, and marks each start only by its position of zero.
        trainer = transformers.Trainer(model, settings, transformers.DataCollatorWithFlattening(), data, data)
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        print(f"The loss went from {before:.3f} to {trainer.evaluate()['eval_loss']:.3f}.")
        if args.out:
            model.save_pretrained(args.out.expanduser())
        if args.profile:
            print_kernels(trainer)


if __name__ == "__main__":
    main()
