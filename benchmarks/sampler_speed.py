"""The sampler beside transformers' `generate`: the same prompts, batch size and greedy answers.

    python benchmarks/sampler_speed.py

The last line printed is JSON. docs/benchmarks.md has the method.
"""

import argparse
import json
import sys
import time
from typing import Any

import torch
from speed import machine

from fournee.training import load, load_tokens
from fournee.training.network.telemetry import turn_telemetry_off
from fournee.training.sampling.sampler import generate
from fournee.training.system.allocator import keep_freed_memory

_MIN_AGREEMENT = {"cpu": 0.95, "cuda": 0.5}  # in bf16, rounding decides many a near tie


def ours(model: Any, tokenizer: Any, prompts: list[list[int]], *how: int) -> list[list[int]]:
    length, size = how
    return [answer.ids for answer in generate(model, tokenizer, prompts, length, batch_size=size)]


def theirs(model: Any, tokenizer: Any, prompts: list[list[int]], *how: int) -> list[list[int]]:
    (length, size), stop, answers = how, tokenizer.eos_token_id, []
    for start in range(0, len(prompts), size):
        batch = {"input_ids": prompts[start : start + size]}
        inputs = tokenizer.pad(batch, padding_side="left", return_tensors="pt").to(model.device)
        written = model.generate(**inputs, max_new_tokens=length, do_sample=False)
        for row in written[:, inputs.input_ids.shape[1] :].tolist():
            answers.append(row[: row.index(stop)] if stop in row else row)
    return answers


def main() -> None:
    options = parse_options()
    turn_telemetry_off()
    keep_freed_memory()
    model, tokenizer = load(options.model, options.device)
    store = load_tokens(options.data, tokenizer, learn_from="prompts").train
    # By length, so that `generate` pads as little as it can.
    prompts = sorted((store.prompt(n).tolist() for n in range(options.prompts)), key=len)
    others, seconds, answers = machine.OtherLoad(), [], []
    for contender in (ours, theirs):
        contender(model, tokenizer, prompts[:2], 2, 2)
        began = time.perf_counter()
        answers.append(
            contender(model, tokenizer, prompts, options.max_new_tokens, options.batch_size)
        )
        seconds.append(time.perf_counter() - began)
    same = sum(one == other for one, other in zip(*answers, strict=True)) / len(prompts)
    print(f"{options.model} on {machine.describe(options.device)}")
    figures = {
        "vs_generate": round(seconds[1] / seconds[0], 2),
        "seconds": round(seconds[0], 1),
        "generate_seconds": round(seconds[1], 1),
        "same_answers": same,
        "prompt_tokens": round(sum(map(len, prompts)) / len(prompts)),
        "answer_tokens": round(sum(map(len, answers[0])) / len(prompts)),
        "other_load": round(others.share(), 2),
    }
    print(json.dumps(figures))
    if same < _MIN_AGREEMENT[options.device]:
        sys.exit("The answers differ, so the contenders did different work.")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--data", default="examples/rewards/orders.jsonl", help="prompts that Fournée reads")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a folder")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--prompts", type=int, default=48)
    add("--batch-size", type=int, default=16)
    add("--max-new-tokens", type=int, default=256)
    return parser.parse_args()


if __name__ == "__main__":
    main()
