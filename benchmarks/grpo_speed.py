"""A whole GRPO step beside TRL's without vLLM: the same prompts, answers and rewards.

    python benchmarks/grpo_speed.py

TRL generates as it always does, but is steered to the tokens that we sampled. The reward differs
within nearly every group, so next to no backward pass is spared. The last line printed is JSON.
"""

import argparse
import json
import sys
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise
from multiprocessing import get_context
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from speed import machine

from fournee.training import Trainer, load, load_tokens
from fournee.training.forward.cpu.products import matmul_backend
from fournee.training.network.telemetry import turn_telemetry_off
from fournee.training.system.allocator import keep_freed_memory
from fournee.training.system.memory import peak_memory

_RATE = 1e-6
_NORM_TOLERANCE = {"cpu": 0.01, "cuda": 0.1}


class Sampled(NamedTuple):
    prompt: list[int]
    ids: list[int]
    reward: float


class Outcome(NamedTuple):
    seconds: list[float]  # of each step
    peak_bytes: int
    first_norm: float


def reward(answer: str, row: dict[str, Any]) -> float:
    return zlib.crc32(answer.encode()) / 2**32


def fournee(options: argparse.Namespace) -> tuple[Outcome, list[list[Sampled]]]:
    model, tokenizer = load(options.model, options.device)
    trainer = Trainer(
        model,
        load_tokens(options.data, tokenizer, learn_from="prompts").train,
        rewards=[f"{__file__}:reward"],
        sampling={"group_size": options.group_size, "max_new_tokens": options.max_new_tokens},
        steps=options.steps,
        batch_size=options.prompts,
        lr=_RATE,
        schedule="constant",
        warmup=0,
        hardware={"device": options.device, "devices": 1},
    )
    engine: Any = trainer.engine
    sample, sampled = engine._answer, []

    def noting(*arguments: Any) -> Any:
        groups = sample(*arguments)
        flat = (each for group in groups for each in group)
        sampled.append([Sampled(r.request.prompt, r.request.ids, r.verdict.total) for r in flat])
        return groups

    engine._answer = noting
    trainer.train()
    steps = trainer.history.steps
    seconds = [step.seconds for step in steps]
    return Outcome(seconds, peak_memory(model.device), steps[0].grad_norm), sampled


def trl(options: argparse.Namespace, sampled: list[list[Sampled]]) -> Outcome:
    """With no recomputation, and our allocator and matrix settings."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl.trainer.grpo_config import GRPOConfig
    from trl.trainer.grpo_trainer import GRPOTrainer

    model, tokenizer = load(options.model, options.device)
    on_cpu, times = options.device == "cpu", []

    def now() -> list[Sampled]:
        return sampled[len(times) - 1]

    def steer(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        place = ids.shape[1] - max(len(each.prompt) for each in now())
        wanted = ids.new_tensor([[each.ids[min(place, len(each.ids) - 1)]] for each in now()])
        return scores.scatter(-1, wanted, 1e4)

    class OnOurTokens(GRPOTrainer):
        def _tokenize_prompts(self, prompts: Any) -> Any:
            return [each.prompt for each in now()], None, {}

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

        on_train_begin = on_step_end

    model.generate = partial(model.generate, logits_processor=[steer])
    if on_cpu:
        keep_freed_memory()
    with TemporaryDirectory() as folder, matmul_backend(model.device):
        config = GRPOConfig(
            output_dir=folder,
            max_steps=options.steps,
            num_generations=options.group_size,
            max_completion_length=options.max_new_tokens,
            per_device_train_batch_size=options.group_size,
            gradient_accumulation_steps=options.prompts,
            gradient_checkpointing=False,
            learning_rate=_RATE,
            lr_scheduler_type="constant",
            use_cpu=on_cpu,
            bf16=not on_cpu,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        trainer = OnOurTokens(
            model,
            reward_funcs=lambda **_: [each.reward for each in now()],
            args=config,
            train_dataset=Dataset.from_list([{"prompt": "-"}] * options.prompts * options.steps),
            processing_class=tokenizer,
            callbacks=[Clock()],
        )
        trainer.train()
    seconds = [end - start for start, end in pairwise(times)]
    return Outcome(seconds, peak_memory(model.device), trainer.state.log_history[0]["grad_norm"])


def main() -> None:
    options = parse_options()
    turn_telemetry_off()
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        others = machine.OtherLoad()
        ours, sampled = pool.submit(fournee, options).result()
        theirs = pool.submit(trl, options, sampled).result()
    # The first step also allocates the optimizer's state, and compiles on a GPU.
    step, trl_step = (fmean(run.seconds[1:] or run.seconds) for run in (ours, theirs))
    answers = [each for batch in sampled for each in batch]
    gap = abs(theirs.first_norm / ours.first_norm - 1)
    print(f"{options.model} on {machine.describe(options.device)}")
    figures = {
        "vs_trl": round(trl_step / step, 2),
        "step_seconds": round(step, 1),
        "trl_step_seconds": round(trl_step, 1),
        "memory_vs_trl": round(ours.peak_bytes / theirs.peak_bytes, 2),
        "prompt_tokens": round(fmean(len(each.prompt) for each in answers)),
        "answer_tokens": round(fmean(len(each.ids) for each in answers)),
        "gradient_norm_gap": float(f"{gap:.2g}"),
        "other_load": round(others.share(), 2),
    }
    print(json.dumps(figures))
    if not gap < _NORM_TOLERANCE[options.device]:
        sys.exit(f"The first gradients differ by {gap:.1%}, so the contenders did different work.")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--data", default="examples/rewards/orders.jsonl", help="prompts that Fournée reads")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a folder")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--prompts", type=int, default=2, help="in a step")
    add("--group-size", type=int, default=8)
    add("--max-new-tokens", type=int, default=256)
    add("--steps", type=int, default=2)
    return parser.parse_args()


if __name__ == "__main__":
    main()
