"""SmolLM3-3B's shape on the stand-in GPU: its errors, memory, launches, waits and compilations.

    make stand-in
    tests/stand_in/run a100 python benchmarks/flagship_on_stand_in.py stages
    tests/stand_in/run a100 python benchmarks/flagship_on_stand_in.py grpo

`stages` takes `large-batch` through the real stages, and `grpo` trains on 32 x 8 answers a step.
Checkpoints are read from the card, but their 37 GB are not written. The last line printed is JSON.
"""

import argparse
import gc
import json
import logging
import random
from collections import deque
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
import yaml
from transformers import SmolLM3Config

from benchmarks.sparse_weights import write_empty_model
from fournee.tasks.workspace.root import create_workspace
from fournee.training import Trainer, load, load_tokens
from fournee.training.checkpoints.saver import Saver
from fournee.training.loop.engine import Engine
from fournee.training.models import compiling
from fournee.training.models.shape import ModelShape
from fournee.training.planning.placement import Workload
from fournee.training.planning.plan import Plan
from fournee.training.records import RunSummary
from tests.finished import run_stages
from tests.stand_in.card import Counts, Meter
from tests.tiny import WORDS
from tests.workspaces import Workspace

_REWARD = "import random\n\ndef luck(answer, row):\n    return random.random()\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["stages", "grpo"])
    parser.add_argument("--layers", type=int, default=36, help="SmolLM3-3B has 36")
    options = parser.parse_args()
    logging.basicConfig(level="INFO", format="%(asctime)s %(message)s")
    with (
        TemporaryDirectory() as folder,
        chdir(folder),
        patch.object(compiling, "_WHEN_FROZEN", "fail_on_recompile"),
        patch.object(Saver, "_write", lambda *given: deque(given[-1], 0) or None),
        patch.object(Saver, "damage_of", lambda *_: None),
        patch.object(Saver, "load", lambda *_: None),
    ):
        write_empty_model(Path("model"), SmolLM3Config(num_hidden_layers=options.layers))
        work = stages if options.work == "stages" else grpo
        print(json.dumps(work()))


def stages() -> dict[str, Any]:
    workspace, meter, figures = Workspace(Path.cwd()), Meter(), {}
    create_workspace(workspace.root)
    write_chats(
        Path("chats.jsonl"), rows=1200, prompt_words=range(20, 200), answer_words=range(190, 400)
    )
    params = yaml.safe_load(Path("params.yaml").read_text())
    params["experiments"]["flagship"] = {
        "extends": "large-batch",
        "model": {"name": "model"},
        "data": {"source": "chats.jsonl", "drop_if": [], "validation_size": 32, "test_size": 32},
        "train": {"steps": 8, "warmup": 2, "export": "last"},
        "validation": {"every": 4},
    }
    Path("params.yaml").write_text(yaml.safe_dump(params))
    job = run_stages(workspace, ["download", "tokenizer", "tokenize"], name="flagship")
    for stage in ("dry_run", "train", "evaluate", "generate"):
        start_afresh()
        before = Counts.now()
        with patch("fournee.tasks.stages.train.trackers", lambda *_: [meter]):
            run_stages(workspace, [stage], name="flagship")
        figures[stage] = {"graphs": (Counts.now() - before).graphs, "peak_gb": peak_gb()}
        logging.info("%s: %s", stage, figures[stage])
    plan, run = Plan.read(job.layout.plan), RunSummary.read(job.layout.summary)
    return figures | {
        "planned_gb": round(plan.peak_memory_bytes / 1e9, 2),
        "planned_over_trained": round(plan.peak_memory_bytes / run.peak_memory_bytes, 3),
        "micro_batch_tokens": run.method.micro_batch_tokens,
        "tokens_a_sample": round(run.tokens / run.steps / 128),
        "fallbacks": run.method.fallbacks,
        "graphs_in_steps": sum(step.graphs for step in meter.steps),
        "last_step": vars(meter.steps[-1]),
    }


def grpo() -> dict[str, Any]:
    """The longest prompt differs from step to step, and so does the shape of the cache."""
    Path("reward.py").write_text(_REWARD)
    write_chats(Path("chats.jsonl"), rows=320, prompt_words=range(20, 60), answer_words=range(1, 2))
    model, tokenizer = load("model")
    reading = {"learn_from": "prompts", "validation_size": 0, "test_size": 0, "max_length": 4096}
    prompts, meter = load_tokens("chats.jsonl", tokenizer, cache="cache", **reading).train, Meter()
    sampling = {"group_size": 8}
    settings = {"rewards": ["reward.py:luck"], "steps": 10, "batch_size": 32, "sampling": sampling}
    trainer = Trainer(model, prompts, callbacks=[meter], **settings)
    torch.cuda.reset_peak_memory_stats()
    trainer.train()
    return {
        "held_gb_after_each_step": [round(held / 1e9, 3) for held in meter.held],
        "peak_gb": peak_gb(),
        "estimated_gb": estimated_gb(trainer.engine),
        "graphs_in_steps": sum(step.graphs for step in meter.steps),
        "fallbacks": trainer.engine.method.fallbacks,
        "events": [event.message for event in trainer.history.events],
        "last_step": vars(meter.steps[-1]),
    }


def estimated_gb(engine: Engine) -> float:
    """By the planner's arithmetic alone, at the token budget that the run had."""
    setup, limits = engine.setup, engine.sizer.limits
    work = Workload(
        setup.settings.hardware, ModelShape.of(engine.model), setup.recipe, setup.examples.longest
    )
    card = torch.cuda.get_device_properties().total_memory
    return round(
        work.memory(engine.placement, limits.tokens, limits.recomputes(limits.tokens), card).total
        / 1e9,
        2,
    )


def write_chats(path: Path, rows: int, prompt_words: range, answer_words: range) -> None:
    """One prompt in forty is several times as long as the others."""
    draw = random.Random(0)

    def text(words: range, times: int = 1) -> str:
        return " ".join(draw.choices(WORDS, k=times * draw.choice(words)))

    chats = (
        {"prompt": text(prompt_words, 1 if row % 40 else 12), "completion": text(answer_words)}
        for row in range(rows)
    )
    path.write_text("".join(json.dumps(chat) + "\n" for chat in chats))


def start_afresh() -> None:
    """As a stage's own process would."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def peak_gb() -> float:
    return round(torch.cuda.max_memory_allocated() / 1e9, 2)


if __name__ == "__main__":
    main()
