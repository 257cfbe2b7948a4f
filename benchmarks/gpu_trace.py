"""One step of `large-batch` through the real engine, on an A100 made of fake tensors.

    python benchmarks/gpu_trace.py

It needs a C++ compiler, and no GPU or network. It shows what is moved, read and held, and nothing
about time or values. The last line printed is JSON. docs/speed.md has the method.
"""

# ruff: noqa: E402

from fake_cuda.device import load_idle_device

load_idle_device()

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from fake_cuda.card import NAME, Card
from transformers import AutoModelForCausalLM, SmolLM3Config

from fournee.training.data.store import Sample, TokenStore, write_store
from fournee.training.engine.assembly import Engine, RunSettings
from fournee.training.engine.examples import examples_of
from fournee.training.engine.language import LanguageModelWithLoss
from fournee.training.engine.loader import StepBatch
from fournee.training.parallel.world import World
from fournee.training.planning.memory_estimate import RUNTIME_BYTES
from fournee.training.planning.placement import Workload
from fournee.training.recipe import settle
from fournee.training.records import Placement
from fournee.training.settings.hardware import HardwareSettings
from fournee.training.settings.train import TrainSettings

_SYSTEM_PROMPT, _MEAN_LENGTH, _MAX_LENGTH = 64, 513, 8192


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=36, help="SmolLM3-3B has 36")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--estimate", action="store_true", help="do not raise the token budget")
    options, card = parser.parse_args(), Card()
    with TemporaryDirectory() as folder, card.plugged_in():
        engine = build(options.layers, chats(Path(folder), options.batch_size), card)
        step(engine, 2)  # makes the optimizer's state
        estimated = engine.fitting.limits.tokens
        if not options.estimate:
            engine.raise_budget(1, print)
        card.start_counting()
        batch = step(engine, options.batch_size)
    report(engine, batch, card, estimated)


def chats(folder: Path, count: int) -> TokenStore:
    """Behind one system prompt, with two thirds of the rest supervised."""
    draw, samples = np.random.default_rng(0), []
    for length in draw.integers(_MEAN_LENGTH - 200, _MEAN_LENGTH + 200, count):
        own = draw.integers(100, 1000, length - _SYSTEM_PROMPT)
        ids = np.concatenate([np.arange(_SYSTEM_PROMPT), own])
        samples.append(Sample(ids, np.arange(length) >= _SYSTEM_PROMPT + len(own) // 3))
    return write_store(folder, samples, "chat", _MAX_LENGTH)


def build(layers: int, store: TokenStore, card: Card) -> Engine:
    with torch.device("cuda:0"):
        model = AutoModelForCausalLM.from_config(SmolLM3Config(num_hidden_layers=layers))
    card.weight_shapes = {tuple(sorted(p.shape)) for p in model.parameters() if p.ndim == 2}
    recipe = settle(TrainSettings(batch_size=len(store), precision="bf16"), None, _MEAN_LENGTH)
    settings = RunSettings(recipe, hardware=HardwareSettings(workers=0))
    placement, world = Placement(device="cuda", device_name=NAME), World(torch.device("cuda:0"))
    return Engine(
        LanguageModelWithLoss(model), examples_of(store), None, settings, placement, world
    )


def step(engine: Engine, samples: int) -> StepBatch:
    """Its gradients are clipped, as every value reads as 1 and so does the limit."""
    indices = np.arange(samples)
    batch, gradients = engine.gradients(
        1, lambda cut: engine.loader.prepare(indices, cut), 1, print
    )
    engine.update(gradients, 1.0)
    return batch


def report(engine: Engine, batch: StepBatch, card: Card, estimated: int) -> None:
    method, settings, module = engine.method, engine.settings, engine.module
    assert isinstance(module, LanguageModelWithLoss)
    passes, shape = len(batch.micro_batches), module.shape
    largest = max(micro.batch.tokens for micro in batch.micro_batches)
    work = Workload(settings.hardware, shape, settings.recipe, _MAX_LENGTH)
    planned = work.memory(engine.placement, largest, checkpointing=False).total
    in_products, peak = card.moved.pop("products"), card.peak + RUNTIME_BYTES

    print(f"{method.parameters:,} parameters in {method.precision}, with {method.attention}.")
    print("| Weight-sized traffic outside the products | GB a step |\n|---|---|")
    for name, size in (+card.moved).most_common():
        print(f"| {name} | {size / 1e9:,.0f} |")
    figures = {
        "weight_gb_outside_products": round(card.moved.total() / 1e9),
        "weight_gb_inside_products": round(in_products / 1e9),
        "host_reads": card.reads,
        "graphs_a_layer": card.layer_graphs_run / passes / shape.layers,
        "compilations": card.compilations,
        "estimated_budget": estimated,
        "budget": method.micro_batch_tokens,
        "micro_batches": passes,
        "peak_gb": round(peak / 1e9, 1),
        "planned_gb": round(planned / 1e9, 1),
        "planned_over_peak": round(planned / peak, 3),
        "fallbacks": [*method.fallbacks, *filter(None, [method.padded_because])],
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
