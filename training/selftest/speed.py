"""The engine beside a plain transformers loop, on the same random model and chats."""

import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from ..data.store import Sample
from ..engine.precision import Precision
from ..memory import peak_memory
from ..models.shape import ModelShape
from ..planning.devices import Devices, peak_flops
from ..planning.memory_estimate import estimate_memory
from ..stored import Record
from .random_runs import new_processes, random_chats, random_model, trainer_for

_WARM_STEPS, _TIMED_STEPS = 2, 2
_PLAIN_ROWS = 4  # in one forward pass of the plain loop
_LR = 5e-6


class Size(NamedTuple):
    """A published model's dimensions, under the names that transformers gives them."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int


SIZES = {  # largest first
    "SmolLM3-3B": ("smollm3", Size(128_256, 2048, 11_008, 36, 16, 4, 128)),
    "SmolLM2-1.7B": ("llama", Size(49_152, 2048, 8192, 24, 32, 32, 64)),
    "SmolLM2-360M": ("llama", Size(49_152, 960, 2560, 32, 15, 5, 64)),
    "SmolLM2-135M": ("llama", Size(49_152, 576, 1536, 30, 9, 3, 64)),
}


class Pace(Record):
    tokens_per_second: float
    mfu: float | None
    peak_memory_bytes: int


class Speed(Record):
    model: str
    batch_size: int
    batch_tokens: int
    attention: str
    fournee: Pace
    plain: Pace


def measure_speed(devices: Devices, scratch: Path) -> Speed:
    """A GPU gets the batch of `large-batch`. A CPU gets what it can do in a minute or two."""
    name = largest_that_fits(devices.memory_bytes) if devices.is_gpu else list(SIZES)[-1]
    rows, shortest, longest = (128, 250, 776) if devices.is_gpu else (4, 60, 200)
    lengths = np.random.default_rng(0).integers(shortest, longest, rows)
    chats = random_chats(lengths.tolist())
    with new_processes(1) as process:  # so that each side's peak memory is its own
        ours = process.submit(_engine, name, devices.device, chats, scratch).result()
    with new_processes(1) as process:
        theirs = process.submit(_plain_loop, name, devices.device, chats).result()

    tokens, targets = int(lengths.sum()), sum(int(chat.mask.sum()) for chat in chats)
    flops = ModelShape.of(_built(name, "meta")).flops(tokens, targets, lengths)
    peak = peak_flops(devices.name, Precision.choose("auto", torch.device(devices.device)).name)

    def pace(seconds: float, memory: int) -> Pace:
        mfu = peak and flops / seconds / peak
        return Pace(tokens_per_second=tokens / seconds, mfu=mfu, peak_memory_bytes=memory)

    return Speed(
        model=name,
        batch_size=rows,
        batch_tokens=tokens,
        attention=ours[0],
        fournee=pace(*ours[1:]),
        plain=pace(*theirs),
    )


def largest_that_fits(memory_bytes: int) -> str:
    """The plain loop has to fit too, and it keeps about twice as much for each token."""
    for name in SIZES:
        shape = ModelShape.of(_built(name, "meta"))
        if estimate_memory(shape, _PLAIN_ROWS * 1024).total < 0.95 * memory_bytes:
            return name
    return list(SIZES)[-1]


def _built(name: str, device: str) -> Any:
    family, size = SIZES[name]
    with torch.device(device):
        return random_model(family, tie_word_embeddings=True, **size._asdict())


def _engine(name: str, device: str, chats: list[Sample], scratch: Path) -> tuple[str, float, int]:
    run = {"steps": _WARM_STEPS + _TIMED_STEPS, "lr": _LR, "hardware": {"compile": "auto"}}
    trainer = trainer_for(_built(name, device), chats, scratch, **run)
    summary = trainer.train()
    seconds = sum(step.seconds for step in trainer.history.steps[_WARM_STEPS:]) / _TIMED_STEPS
    return summary.method.attention, seconds, summary.peak_memory_bytes


def _plain_loop(name: str, device: str, chats: list[Sample]) -> tuple[float, int]:
    """Padded micro-batches under autocast, with fp32 weights and fused AdamW, as the engine has."""
    model, precision = _built(name, device).train(), Precision.choose("auto", torch.device(device))
    optimizer = torch.optim.AdamW(model.parameters(), _LR, fused=True)
    parts = [chats[start : start + _PLAIN_ROWS] for start in range(0, len(chats), _PLAIN_ROWS)]
    ends = []
    for _ in range(1 + _TIMED_STEPS):  # nothing compiles, so one step warms it up
        for part in parts:
            with precision.products():  # a switch of the library's, which any loop could use
                with precision.autocast():
                    loss = model(**_padded(part, device), use_cache=False).loss
                (loss / len(parts)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        norm.item()  # waits for the device
        ends.append(time.perf_counter())
    return (ends[-1] - ends[0]) / _TIMED_STEPS, peak_memory(torch.device(device))


def _padded(chats: list[Sample], device: str) -> dict[str, torch.Tensor]:
    def rows(values: list[np.ndarray], filler: int) -> torch.Tensor:
        tensors = [torch.tensor(row) for row in values]
        return pad_sequence(tensors, batch_first=True, padding_value=filler).to(device)

    return {
        "input_ids": rows([chat.ids for chat in chats], 0),
        "attention_mask": rows([np.ones_like(chat.ids) for chat in chats], 0),
        "labels": rows([np.where(chat.mask, chat.ids, -100) for chat in chats], -100),
    }
