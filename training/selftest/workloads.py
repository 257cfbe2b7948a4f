"""What is timed: the shapes of published models, with random weights and random tokens."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..disk.stored import Record
from ..display.units import percent, size
from ..models.lora import add_adapter
from ..models.shape import ModelShape
from ..planning.devices import peak_flops
from ..planning.placement import Workload
from ..records import Placement
from ..sample import Sample
from ..settings.hardware import HardwareSettings
from ..settings.model import LoraSettings
from ..settings.train import TrainSettings
from .machine import Machine, Skip
from .pretrained import require_packages
from .random_runs import SMALL, SMOLLM3_3B, Size, chat_lengths, random_chats, random_model

LR, TIMED_STEPS = 5e-6, 3

_SMOLLM = {  # largest first
    "SmolLM3-3B": ("smollm3", SMOLLM3_3B),
    "SmolLM2-1.7B": ("llama", Size(49_152, 2048, 8192, 24, 32, 32, 64)),
    "SmolLM2-360M": ("llama", Size(49_152, 960, 2560, 32, 15, 5, 64)),
    "SmolLM2-135M": ("llama", Size(49_152, 576, 1536, 30, 9, 3, 64)),
}


class Speed(Record):
    model: str
    how: str
    batch_tokens: int
    tokens_per_second: float
    mfu: float | None
    peak_memory_bytes: int

    def __str__(self) -> str:
        return (
            f"{self.tokens_per_second:,.0f} tokens/s, {percent(self.mfu)} MFU, "
            f"{size(self.peak_memory_bytes)}\n"
            f"{self.model}, {self.batch_tokens:,} tokens a step; {self.how}"
        )


@dataclass(frozen=True)
class TimedStep:
    """One step's work. The baseline takes `packs` rows of `pack_tokens` in a forward pass."""

    name: str
    family: str
    size: Size
    samples: list[Sample]
    pack_tokens: int
    packs: int = 1
    lora: LoraSettings | None = None

    def build(self, machine: Machine, device: torch.device | str | None = None) -> Any:
        """As in a run, trained weights are in fp32 and frozen ones in the compute precision."""
        dtype = machine.precision.dtype if self.lora else torch.float32
        with torch.device(device or machine.device):
            model = random_model(self.family, self.size, dtype=dtype, max_position_embeddings=8192)
            return add_adapter(model, self.lora) if self.lora else model

    def fits(self, machine: Machine) -> bool:
        shape, longest = self._shape(machine), max(len(sample.ids) for sample in self.samples)
        work = Workload(HardwareSettings(), shape, TrainSettings(), longest)
        return work.fits(Placement(device=machine.devices.device), machine.devices.memory_bytes)

    def speed(self, machine: Machine, how: str, step_seconds: float, memory: int) -> Speed:
        lengths = np.array([len(sample.ids) for sample in self.samples])
        tokens, targets = int(lengths.sum()), sum(int(s.mask[1:].sum()) for s in self.samples)
        flops = self._shape(machine).flops(tokens, targets, lengths)
        peak = peak_flops(machine.devices.name, machine.precision.name)
        return Speed(
            model=f"{self.name}'s shape{' with LoRA' * bool(self.lora)}",
            how=how,
            batch_tokens=tokens,
            tokens_per_second=tokens / step_seconds,
            mfu=peak and flops / step_seconds / peak,
            peak_memory_bytes=memory,
        )

    def _shape(self, machine: Machine) -> ModelShape:
        return ModelShape.of(self.build(machine, "meta"))


def large_batch(machine: Machine) -> TimedStep:
    """The preset's step, on the largest SmolLM that the GPU holds."""
    if not machine.has_gpu:
        name = list(_SMOLLM)[-1]
        return TimedStep(name, *_SMOLLM[name], random_chats([179, 149, 131, 97]), 280)
    chats = chat_lengths(128)
    return _first_that_fits(
        machine,
        *(
            TimedStep(name, family, size, random_chats(chats, vocabulary=size.vocab_size), 2048)
            for name, (family, size) in _SMOLLM.items()
        ),
    )


def lora_1_7b(machine: Machine) -> TimedStep:
    size = Size(151_936, 2048, 6144, 28, 16, 8, 128)
    return _lora(machine, TimedStep("Qwen3-1.7B", "qwen3", size, [], 2048, packs=4), rows=32)


def lora_8b(machine: Machine) -> TimedStep:
    size = Size(128_256, 4096, 14_336, 32, 32, 8, 128, tie_word_embeddings=False)
    return _lora(machine, TimedStep("Llama-3-8B", "llama", size, [], 4096), rows=8)


WORKLOADS: dict[str, Callable[[Machine], TimedStep]] = {
    workload.__name__: workload for workload in (large_batch, lora_1_7b, lora_8b)
}


def shallow(workload: Callable[[Machine], TimedStep], machine: Machine) -> TimedStep:
    """The workload with four layers, which compile the same graphs: SmolLM3's fourth differs."""
    timed = workload(machine)
    return replace(timed, size=timed.size._replace(num_hidden_layers=4), samples=timed.samples[:4])


def _lora(machine: Machine, timed: TimedStep, rows: int) -> TimedStep:
    """Full rows in which every token is a target, as in the figures that others publish."""
    require_packages(lora := LoraSettings())
    if not machine.has_gpu:
        timed, rows = replace(timed, name=f"A small {timed.family}", size=SMALL, pack_tokens=256), 8
    chats = random_chats([timed.pack_tokens] * rows, vocabulary=timed.size.vocab_size)
    blocks = [Sample(ids, np.ones_like(mask)) for ids, mask in chats]
    return _first_that_fits(machine, replace(timed, samples=blocks, lora=lora))


def _first_that_fits(machine: Machine, *choices: TimedStep) -> TimedStep:
    for timed in choices:
        if timed.fits(machine):
            return timed
    raise Skip(f"{choices[-1].name} does not fit in {size(machine.devices.memory_bytes)}")
