"""The trainers that are compared."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from fournee.training import Callback, ModelShape, Trainer
from fournee.training.batching.order import SampleOrder
from fournee.training.data.store import TokenStore, write_store
from fournee.training.disk.stored import StoredRecord
from fournee.training.forward.cpu.products import fastest_products, prefers_onednn
from fournee.training.planning.memory_estimate import activation_bytes
from fournee.training.records import StepRecord
from fournee.training.system.allocator import keep_freed_memory
from fournee.training.system.memory import peak_memory

from .workload import Workload

_TRL_BATCH = 8  # its default for one forward pass


class Outcome(StoredRecord):
    seconds: float  # from the end of the warm-up to the end of the last step
    losses: list[float]
    peak_bytes: int
    flops: float = 0.0


class Stopwatch(Callback):
    """Counts everything between two steps too, as a user would wait for it."""

    def __init__(self, workload: Workload, model: Any, samples: TokenStore) -> None:
        self.workload = workload
        each = activation_bytes(ModelShape.of(model), "fp32", checkpointing=False)
        self.longest_bytes = each * int(samples.lengths.max())
        self.ends: list[float] = []

    def on_step_end(self, record: StepRecord | None = None) -> None:
        if self.workload.device == "cuda":
            torch.cuda.synchronize()
        elif not self.ends:  # a heap grows once in a run, and the short samples did not make it
            torch.ones(self.longest_bytes, dtype=torch.uint8)
        self.ends.append(time.perf_counter())

    def outcome(self, losses: list[float], flops: float = 0.0) -> Outcome:
        seconds = self.ends[-1] - self.ends[self.workload.warmup - 1]
        peak = peak_memory(torch.device(self.workload.device))
        return Outcome(seconds=seconds, losses=losses, peak_bytes=peak, flops=flops)


def fournee(workload: Workload, folder: Path, **hardware: Any) -> Outcome:
    model, _, samples = workload.build(folder)
    steps, seed = workload.warmup + workload.steps, 42
    # Placed so that the engine's shuffle brings the samples back into the order that TRL reads.
    places = np.argsort(SampleOrder(len(samples), workload.batch_size, seed).first_seen(steps))
    placed = (samples[int(index)] for index in places)
    watch = Stopwatch(workload, model, samples)
    trainer = Trainer(
        model,
        write_store(folder / "placed", placed, "chat", samples.max_length),
        steps=steps,
        batch_size=workload.batch_size,
        lr=workload.lr,
        schedule="constant",
        warmup=0,
        seed=seed,
        hardware={"device": workload.device, "devices": 1, **hardware},
        callbacks=[watch],
    )
    trainer.train()
    done = trainer.history.steps
    return watch.outcome([s.loss for s in done], sum(s.flops for s in done[workload.warmup :]))


def trl(workload: Workload, folder: Path, tuned: bool = False, malloc: bool = False) -> Outcome:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl.trainer.sft_config import SFTConfig
    from trl.trainer.sft_trainer import SFTTrainer

    model, tokenizer, samples = workload.build(folder)
    if malloc:
        keep_freed_memory()
    watch, on_cpu = Stopwatch(workload, model, samples), workload.device == "cpu"

    class Timed(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            watch.on_step_end()

    choices = _tuning(model, on_cpu) if tuned else {}
    at_once = int(np.gcd(workload.batch_size, choices.pop("at_once", _TRL_BATCH)))
    config = SFTConfig(
        output_dir=str(folder / "trl"),
        max_steps=workload.warmup + workload.steps,
        per_device_train_batch_size=at_once,
        gradient_accumulation_steps=workload.batch_size // at_once,
        learning_rate=workload.lr,
        lr_scheduler_type="constant",
        weight_decay=0.01,
        max_length=None,
        train_sampling_strategy="sequential",
        use_cpu=on_cpu,
        bf16=not on_cpu,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **choices,
    )
    rows = [{"input_ids": ids, "labels": np.where(mask, ids, -100)} for ids, mask in samples]
    trainer = SFTTrainer(
        model,
        config,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[Timed()],
    )
    trainer.train()
    return watch.outcome([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def trl_with_all_our_settings(workload: Workload, folder: Path) -> Outcome:
    with fastest_products():
        return trl(workload, folder, tuned=True, malloc=True)


def _tuning(model: Any, on_cpu: bool) -> dict[str, Any]:
    """No recomputation and no padding. Without flash attention, that takes one sample a pass."""
    choices: dict[str, Any] = {"activation_checkpointing": False, "at_once": 1}
    if not on_cpu:
        choices |= {"tf32": True, "use_liger_kernel": bool(find_spec("liger_kernel"))}
    if not on_cpu and find_spec("flash_attn"):
        model.set_attn_implementation("flash_attention_2")
        choices |= {"padding_free": True, "at_once": _TRL_BATCH}
    return choices


def _without(stand_ins: dict[str, Any], workload: Workload, folder: Path) -> Outcome:
    with ExitStack() as stack:
        for target, stand_in in stand_ins.items():
            stack.enter_context(patch(f"fournee.training.{target}", stand_in))
        return fournee(workload, folder)


Contender = Callable[[Workload, Path], Outcome]
CONTENDERS: dict[str, Contender] = {
    "Fournée": fournee,
    "TRL, defaults": trl,
    "TRL, tuned": partial(trl, tuned=True),
    "TRL, tuned, with our allocator settings": partial(trl, tuned=True, malloc=True),
}
ABLATIONS: dict[str, Contender] = {
    "Fournée": fournee,
    "no shared prefix": partial(_without, {"forward.packing._SHORTEST_SHARED_PREFIX": 2**31}),
    "no packing": partial(fournee, micro_batch_size=1),
    "one sample a pass, no fast path": partial(fournee, micro_batch_size=1, fast_path=False),
    "no lean layers": partial(_without, {"forward.cpu.lean._FAMILIES": ()}),
    "no allocator settings": partial(_without, {"loop.engine.keep_freed_memory": lambda: None}),
}
if prefers_onednn() and not torch.cuda.is_available():
    _FUSED_ATTENTION = {"forward.attention.prefers_onednn": lambda: False}
    _MKL = {"forward.cpu.products.prefers_onednn": lambda: False}
    CONTENDERS["TRL, tuned, with our allocator settings and oneDNN"] = trl_with_all_our_settings
    ABLATIONS["no blockwise attention"] = partial(_without, _FUSED_ATTENTION)
    ABLATIONS["no blockwise attention, no oneDNN"] = partial(_without, _FUSED_ATTENTION | _MKL)
