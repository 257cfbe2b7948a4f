"""The engine's throughput, and that of a compiled transformers loop with packing."""

import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

from ..checkpoints.origin import Origin
from ..forward.cpu.products import matmul_backend
from ..loop.profiling import raise_token_budget
from ..loop.progress import ProgressLogger
from ..loop.run import Run
from ..models.layers import repeated_layers
from ..models.lora import without_adapter_shell
from ..models.sdpa import without_cudnn
from ..sample import Sample
from ..system.memory import peak_memory
from .machine import Machine, Skip
from .random_runs import store_of, trainer_for
from .workloads import LR, TIMED_STEPS, Speed, TimedStep

_WARM_STEPS = 2  # the first compiles, and the second takes the measured token budget
_IGNORED = -100


def engine_speed(workload: Callable[[Machine], TimedStep], machine: Machine) -> Speed:
    timed = workload(machine)
    trainer = trainer_for(
        timed.build(machine),
        store_of(timed.samples, machine.scratch),
        steps=_WARM_STEPS + TIMED_STEPS,
        lr=LR,
        hardware={"compile": "auto"},
    )
    with TemporaryDirectory(dir=machine.scratch) as folder:
        run = Run(trainer.engine, Path(folder), Origin({}), [ProgressLogger()])
        summary = run.complete(_fill_memory)
    seconds = sum(step.seconds for step in run.state.history.steps[_WARM_STEPS:]) / TIMED_STEPS
    method = summary.method
    how = f"{method.attention}, micro-batches of {method.micro_batch_tokens:,}"
    how = ". ".join([how + ", compiled" * method.compiled, *method.fallbacks])
    return timed.speed(machine, how, seconds, summary.peak_memory_bytes)


@without_cudnn()
def baseline_speed(workload: Callable[[Machine], TimedStep], machine: Machine) -> Speed:
    """With the engine's precision and optimizer, and compiled where the engine is."""
    timed, precision = workload(machine), machine.precision
    model = timed.build(machine).train()
    causal = without_adapter_shell(model)
    attention = "flash_attention_2" if machine.has_gpu and find_spec("flash_attn") else "sdpa"
    causal.set_attn_implementation(attention)
    if machine.has_gpu:
        for layer in repeated_layers(causal):
            layer.compile()
        causal.loss_function = torch.compile(causal.loss_function)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, LR, fused=True)
    batches, ends = list(packed_batches(timed, machine.device)), []
    try:
        for _ in range(1 + TIMED_STEPS):  # every batch has one shape, so one step warms it up
            for batch in batches:
                with matmul_backend(
                    precision.device
                ):  # a switch of the library's, which any loop could use
                    with precision.autocast():
                        loss = model(**batch, use_cache=False).loss
                    (loss / len(batches)).backward()
            norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            norm.item()  # waits for the device
            ends.append(time.perf_counter())
    except torch.OutOfMemoryError:
        raise Skip("transformers runs out of memory on this work") from None
    how = f"transformers with {attention}, micro-batches of {timed.packs} x {timed.pack_tokens:,}"
    seconds = (ends[-1] - ends[0]) / TIMED_STEPS
    how += ", compiled" * machine.has_gpu
    return timed.speed(machine, how, seconds, peak_memory(machine.device))


def packed_batches(timed: TimedStep, device: torch.device) -> Iterator[dict[str, Tensor]]:
    """Longest first, each sample into the first row with room. Positions tell samples apart."""
    rows: list[list[Sample]] = []

    def room(row: list[Sample]) -> int:
        return timed.pack_tokens - sum(len(sample.ids) for sample in row)

    for sample in sorted(timed.samples, key=lambda sample: -len(sample.ids)):
        if (row := next((row for row in rows if room(row) >= len(sample.ids)), None)) is None:
            rows.append(row := [])
        row.append(sample)
    for row in rows:
        row.append(Sample(np.zeros(room(row), np.int64), np.zeros(room(row), bool)))
    ids, targets, positions = (
        torch.tensor(np.array([np.concatenate([part(sample) for sample in row]) for row in rows]))
        for part in (lambda s: s.ids, lambda s: s.mask, lambda s: np.arange(len(s.ids)))
    )
    labels = ids.where(targets & (positions > 0), _IGNORED)
    inputs = {"input_ids": ids, "position_ids": positions, "labels": labels}
    for start in range(0, len(rows), timed.packs):
        yield {name: x[start : start + timed.packs].to(device) for name, x in inputs.items()}


def _fill_memory(run: Run) -> None:
    """Find the token budget as the dry run does."""
    if run.state.step == 1:
        raise_token_budget(run.engine, 1, run.recorder.record)
