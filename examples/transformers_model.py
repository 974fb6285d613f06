#!/usr/bin/env python3
"""Switch a transformers model to the bundle, and compare it with transformers' own code."""

import argparse
import sys
from pathlib import Path
from typing import Any

import kernels
import torch
import transformers


def load_bundle(source: str) -> Any:
    if Path(source).expanduser().is_dir():
        return kernels.get_local_kernel(Path(source).expanduser())
    if source.count("/") != 1 or source.startswith((".", "/")):
        sys.exit(f"error: {source} is neither a folder nor a Hub repo (org/name); scripts/build.py makes a build")
    return kernels.get_kernel(source, version=2, trust_remote_code=True)


def load_model(name: str | None) -> Any:
    if name:
        return transformers.AutoModelForCausalLM.from_pretrained(name, use_kernels=False)
    config = transformers.KimiLinearConfig(
        vocab_size=1000,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=None,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=4,
        layer_types=["linear_attention"] * 3 + ["full_attention"],
        mlp_layer_types=["dense"] * 4,
        linear_num_heads=2,
        num_attention_heads=4,
        num_key_value_heads=4,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", default="build", help="a build's folder or a Hub repo (default: build)")
    parser.add_argument("--model", help="a model's name or folder (default: a small Kimi Linear with random weights)")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    fla, model = load_bundle(args.bundle), load_model(args.model).to(device).eval()

    prompts = [torch.randint(1, 1000, (1, length), device=device) for length in (70, 30)]
    expected = torch.cat([model(prompt).logits for prompt in prompts], 1).float()
    continued = model.generate(prompts[0], max_new_tokens=8, do_sample=False)

    print(fla.kernelize(model))

    positions = torch.cat([torch.arange(70), torch.arange(30)])[None].to(device)
    packed = model(torch.cat(prompts, 1), position_ids=positions).logits
    print(
        f"Two packed prompts against transformers one by one: error {(packed - expected).norm() / expected.norm():.1e}"
    )
    print("transformers generates", continued[0, 70:].tolist())
    print("the bundle generates  ", model.generate(prompts[0], max_new_tokens=8, do_sample=False)[0, 70:].tolist())


if __name__ == "__main__":
    main()
