"""The same steps as trees of prefixes and packed flat, on chats that need several contexts.

    python benchmarks/speed_of_trees.py --data chats.jsonl --template reasoning.jinja

The last line printed is JSON. The work is counted over all chats, and `--steps` of them are timed.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from tempfile import TemporaryDirectory

import numpy as np

from fournee.training import Trainer, load, load_tokens
from fournee.training.data.store import Sample
from fournee.training.engine.assembly import Engine
from fournee.training.engine.language import LanguageModelWithLoss


def main() -> None:
    options = parse_options()
    model, tokenizer = load(options.model, options.device)
    with TemporaryDirectory() as cache:
        data = {"template": options.template, "max_length": options.max_length}
        whole = {"validation_size": 0, "test_size": 0, "on_bad_row": "skip"}
        store = load_tokens(options.data, tokenizer, cache=cache, **data, **whole).train
        engine = Trainer(model, store, hardware={"device": options.device, "devices": 1}).engine
        module = engine.module
        assert isinstance(module, LanguageModelWithLoss) and module.share_prefix
        order = np.random.RandomState(0).permutation(len(engine.examples))
        steps = np.array_split(order, -(-len(order) // options.batch_size))

        def both_ways(measure: Callable[[Engine, np.ndarray], object], step: np.ndarray) -> list:
            return [measure(engine, step) for module.share_prefix in (True, False)]

        trees, flat = np.sum([both_ways(work, step) for step in steps], axis=0)
        turns = [turn for sample in store for turn in by_turn(sample)]
        figures = {
            "chats": len(order),
            "samples": len(store),
            "work_ratio": flat / trees,
            "turns": len(turns),
            "work_ratio_by_turn": sum(module.collate([turn]).flops for turn in turns) / trees,
        }
        if options.steps:
            run(engine, steps[0])  # to warm up
            seconds, losses = np.array([both_ways(run, s) for s in steps[: options.steps]]).T
            figures["speed_ratio"] = seconds[1].sum() / seconds[0].sum()
            figures["loss_gap"] = np.abs(losses[0] / losses[1] - 1).max()
    print(json.dumps({name: float(f"{value:.3g}") for name, value in figures.items()}))


def by_turn(sample: Sample) -> Iterator[Sample]:
    """A sample for each answer, which is how other trainers give each its own context."""
    edges = np.flatnonzero(np.diff(sample.mask, prepend=False, append=False))
    for start, end in edges.reshape(-1, 2):
        yield Sample(sample.ids[:end], np.arange(end) >= start)


def work(engine: Engine, step: np.ndarray) -> float:
    micro_batches = engine.loader.prepare(step, engine.fitting.limits).micro_batches
    return sum(micro.batch.flops for micro in micro_batches)


def run(engine: Engine, step: np.ndarray) -> tuple[float, float]:
    """The seconds and the loss of its gradients. The weights stay as they are."""
    began = time.perf_counter()
    _, gradients = engine.gradients(1, lambda cut: engine.loader.prepare(step, cut), 1.0, print)
    return time.perf_counter() - began, gradients.loss


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", required=True, help="chats, in any shape that Fournée reads")
    add("--template", help="one that drops earlier reasoning, as Qwen3's does")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a folder")
    add("--device", default="cpu")
    add("--max-length", type=int, default=4096)
    add("--batch-size", type=int, default=1, help="chats a step")
    add("--steps", type=int, default=2)
    return parser.parse_args()


if __name__ == "__main__":
    main()
