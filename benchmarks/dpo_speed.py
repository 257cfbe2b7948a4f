"""DPO's speed and memory beside TRL's DPOTrainer, with the reference pass counted on both sides.

    python benchmarks/dpo_speed.py --data pairs.json

The last line printed is JSON. docs/benchmarks.md has the method.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from speed import machine

from fournee.training import Trainer, load, load_tokens
from fournee.training.batching.order import shuffled
from fournee.training.data.store import TokenStore, write_store
from fournee.training.forward.cpu.products import matmul_backend
from fournee.training.network.telemetry import turn_telemetry_off
from fournee.training.sample import Sample
from fournee.training.system.allocator import keep_freed_memory
from fournee.training.system.memory import peak_memory

_RATE, _SEED = 1e-6, 42
_LOSS_TOLERANCE = {"cpu": 1e-3, "cuda": 2e-2}


class Outcome(NamedTuple):
    reference_seconds: float
    training_seconds: float
    peak_bytes: int
    losses: list[float]

    @property
    def seconds(self) -> float:
        return self.reference_seconds + self.training_seconds


def fournee(options: argparse.Namespace, folder: Path) -> Outcome:
    trainer = Trainer(
        load(options.model, options.device)[0],
        TokenStore(folder),
        steps=options.steps,
        batch_size=options.batch_size,
        lr=_RATE,
        schedule="constant",
        warmup=0,
        seed=_SEED,
        hardware={"device": options.device, "devices": 1},
    )
    reference = timed(partial(trainer.engine.references.fill, options.steps))
    training = timed(trainer.train)
    losses = [step.loss for step in trainer.history.steps]
    return Outcome(reference, training, peak_memory(torch.device(options.device)), losses)


def trl(options: argparse.Namespace, folder: Path, at_once: int) -> Outcome:
    """With a precomputed reference, no recomputation, and our allocator and matrix settings."""
    from datasets import Dataset
    from trl.trainer.dpo_config import DPOConfig
    from trl.trainer.dpo_trainer import DPOTrainer

    reference, on_cpu = [], options.device == "cpu"

    class OnOurTokens(DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
            return dataset

        def _precompute_ref_logps(self, *arguments: Any, **keywords: Any) -> Any:
            began, scored = (
                time.perf_counter(),
                super()._precompute_ref_logps(*arguments, **keywords),
            )
            reference.append(time.perf_counter() - began)
            return scored

    store, rows = TokenStore(folder), []
    for pair in shuffled(len(store) // 2, _SEED, 0):  # the order in which our steps meet them
        chosen, rejected = store[2 * pair], store[2 * pair + 1]
        start = int(chosen.mask.argmax())
        answers = {"chosen_ids": chosen.ids[start:], "rejected_ids": rejected.ids[start:]}
        rows.append({"prompt_ids": chosen.ids[:start], **answers})
    config = DPOConfig(
        output_dir=str(folder / "trl"),
        max_steps=options.steps,
        per_device_train_batch_size=at_once,
        gradient_accumulation_steps=options.batch_size // at_once,
        precompute_ref_log_probs=True,
        gradient_checkpointing=False,
        learning_rate=_RATE,
        lr_scheduler_type="constant",
        weight_decay=0.01,
        max_length=None,
        train_sampling_strategy="sequential",
        use_cpu=on_cpu,
        bf16=not on_cpu,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    model, tokenizer = load(options.model, options.device)
    if on_cpu:
        keep_freed_memory()
    with matmul_backend(model.device):
        data = Dataset.from_list(rows)
        trainer = OnOurTokens(model, args=config, train_dataset=data, processing_class=tokenizer)
        training = timed(trainer.train)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return Outcome(sum(reference), training, peak_memory(model.device), losses)


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def draw_pairs(options: argparse.Namespace, folder: Path) -> None:
    """Pairs whose targets run from one place to the end, which is all that TRL can express."""
    tokenizer = load(options.model)[1]
    store = load_tokens(options.data, tokenizer, max_length=1024, learn_from="pairs").train
    samples = []
    for n in shuffled(len(store) // 2, 0, 0):
        pair = [to_last_target(store[2 * n + side]) for side in (0, 1)]
        start = int(pair[0].mask.argmax())
        if all(side.mask[start:].all() and not side.mask[:start].any() for side in pair):
            samples += pair
        if len(samples) == 2 * options.steps * options.batch_size:
            write_store(folder, samples, "chat", 1024, "pairs")
            return
    sys.exit(f"{options.data} has too few pairs. Lower --steps or --batch-size.")


def to_last_target(sample: Sample) -> Sample:
    end = np.flatnonzero(sample.mask)[-1] + 1
    return Sample(sample.ids[:end], sample.mask[:end])


def main() -> None:
    options = parse_options()
    turn_telemetry_off()
    contenders = {"Fournée": fournee} | {
        f"TRL, {n} at once": partial(trl, at_once=n) for n in options.trl_at_once
    }
    with (
        TemporaryDirectory(prefix="fournee-dpo-") as temporary,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        draw_pairs(options, folder := Path(temporary))
        others = machine.OtherLoad()
        runs = {
            name: pool.submit(run, options, folder).result() for name, run in contenders.items()
        }
    print(f"{options.model} on {machine.describe(options.device)}")
    print("| | Reference, s | Training, s | Peak GiB |\n|---|---|---|---|")
    for name, (reference, training, peak, _) in runs.items():
        print(f"| {name} | {reference:.1f} | {training:.1f} | {peak / 2**30:.1f} |")
    ours, *theirs = runs.values()
    fastest = min(theirs, key=lambda run: run.seconds)
    gap = max(float(np.abs(np.divide(run.losses, ours.losses) - 1).max()) for run in theirs)
    figures = {
        "vs_fastest_trl": round(fastest.seconds / ours.seconds, 2),
        "memory_vs_fastest_trl": round(ours.peak_bytes / fastest.peak_bytes, 2),
        "other_load": round(others.share(), 2),
        "loss_gap": float(f"{gap:.2g}"),
    }
    print(json.dumps(figures))
    if not gap < _LOSS_TOLERANCE[options.device]:
        sys.exit(f"The losses differ by up to {gap:.2%}, so the contenders did different work.")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--data", required=True, help="pairs, in any shape that Fournée reads")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a folder")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--batch-size", type=int, default=8, help="pairs in a step")
    add("--steps", type=int, default=4)
    add("--trl-at-once", type=int, nargs="+", default=[2, 8], help="pairs in one of TRL's passes")
    return parser.parse_args()


if __name__ == "__main__":
    main()
