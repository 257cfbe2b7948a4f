"""The same steps as trees of prefixes and packed flat, on chats that need several contexts.

    python benchmarks/speed_of_trees.py --data chats.jsonl --template deepseek_r1_distill

The last line printed is JSON. The work is counted over all chats, and `--steps` of them are timed.
"""

import argparse
import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from chat_templates import MARKERS, stops_of, templates
from speed import machine

from fournee.training import Trainer, load, load_tokens
from fournee.training.forward.language_model import LanguageModelWithLoss
from fournee.training.forward.packing import inputs_of, pack
from fournee.training.loop.engine import Engine
from fournee.training.system.memory import peak_memory


def main() -> None:
    options = parse_options()
    model, tokenizer = load(options.model, options.device)
    if options.template:
        adopt(options.template, model, tokenizer)
    with TemporaryDirectory() as cache:
        whole = {"validation_size": 0, "test_size": 0, "on_bad_row": "skip"}
        store = load_tokens(
            options.data, tokenizer, cache=cache, max_length=options.max_length, **whole
        ).train
        engine = Trainer(model, store, hardware={"device": options.device, "devices": 1}).engine
        order = np.random.RandomState(0).permutation(len(engine.setup.examples))
        steps = np.array_split(order, -(-len(order) // options.batch_size))
        tokens = sum(len(inputs_of(sample)) for sample in store)
        trees, flat = (
            sum(work(engine, step, shared) for step in steps) for shared in (True, False)
        )
        figures = {
            "chats": len(order),
            "samples": len(store),
            "tokens_over_distinct": tokens / pack(list(store), share_prefix=True).ids.shape[1],
            "work_ratio": flat / trees,
        }
        if timed := steps[: options.steps]:
            figures |= race(engine, timed)
    print(machine.describe(options.device))
    print(json.dumps({name: float(f"{value:.3g}") for name, value in figures.items()}))


def adopt(name: str, model: Any, tokenizer: Any) -> None:
    """Another family's template, with its markers as tokens, as that family's tokenizer has them.

    Otherwise a stop token would be added to each answer, and no two answers could share a sample.
    """
    template = templates().get(name) or Path(name).read_text("utf-8")
    markers = sorted(set(MARKERS.findall(template)))
    tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.chat_template = template
    if (stop := stops_of(Path(name).stem)[0]) in markers:
        tokenizer.eos_token = stop
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)


def race(engine: Engine, steps: list[np.ndarray]) -> dict[str, float]:
    run(engine, steps[0][:2], shared=True)  # to warm up
    load, found = machine.OtherLoad(), {True: [], False: []}
    for number, step in enumerate(steps):
        for shared in (True, False) if number % 2 else (False, True):
            found[shared].append(run(engine, step, shared))
    (trees, tree_losses), (flat, flat_losses) = (np.array(found[key]).T for key in (True, False))
    return {
        "tree_seconds": trees.sum(),
        "flat_seconds": flat.sum(),
        "speed_ratio": flat.sum() / trees.sum(),
        "loss_gap": np.abs(tree_losses / flat_losses - 1).max(),
        "peak_gib": peak_memory(engine.world.device) / 2**30,
        "other_load": load.share(),
    }


def work(engine: Engine, step: np.ndarray, shared: bool) -> float:
    share(engine, shared)
    micro_batches = engine.loader.prepare(step, engine.sizer.limits).micro_batches
    return sum(micro.batch.flops for micro in micro_batches)


def run(engine: Engine, step: np.ndarray, shared: bool) -> tuple[float, float]:
    """The seconds and the loss of its gradients. The weights stay as they are."""
    share(engine, shared)
    began = time.perf_counter()
    gradients = engine.gradients(1, lambda cut: engine.loader.prepare(step, cut), print)
    return time.perf_counter() - began, gradients.loss


def share(engine: Engine, shared: bool) -> None:
    assert isinstance(engine.module, LanguageModelWithLoss) and engine.module.kernel
    engine.module.share_prefix = shared


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", required=True, help="chats, in any shape that Fournée reads")
    add("--template", help="a file, or the name of one of TRL's; by default the model's own")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a folder")
    add("--device", default="cpu")
    add("--max-length", type=int, default=4096)
    add("--batch-size", type=int, default=8, help="chats a step")
    add("--steps", type=int, help="by default all; 0 only counts the work")
    return parser.parse_args()


if __name__ == "__main__":
    main()
