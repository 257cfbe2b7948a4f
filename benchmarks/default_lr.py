"""Compares the default learning rate with three that are set by hand, on three unlike tasks.

DATA is a folder with labels_tickets.csv (Banking77's `text` and `label`, in 8 classes) and
qa_truthfulqa.csv (TruthfulQA). Each run is LoRA with the default batch and length, and its best
checkpoint is scored on rows that neither training nor the search has seen. FOLDER keeps each
run's result, and finished runs are reused.
"""

import argparse
import csv
import json
import random
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch

from fournee.training.checkpoints.origin import Origin
from fournee.training.data.library import Tokens, load_tokens
from fournee.training.data.tokens.tokenizer import load_tokenizer
from fournee.training.distributed.world import World
from fournee.training.evaluation.likelihood import Continuation, Scorer
from fournee.training.evaluation.results.intervals import paired
from fournee.training.forward.language_model import LanguageModelWithLoss
from fournee.training.loop.engine import Engine
from fournee.training.loop.lr_trials import LrTrials
from fournee.training.loop.run import Run
from fournee.training.loop.setup import RunSettings, Setup
from fournee.training.models.loading import build_trainable
from fournee.training.planning.lr_search import plan_search
from fournee.training.records import LrTrial, Placement
from fournee.training.settings.model import LoraSettings, ModelSettings
from fournee.training.settings.train import TrainSettings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HAND_SET = ("3e-4", "1e-3", "3e-3")
SPLITS = {"train": 100, "validation": 20, "test": 100}
OTHER_SPLITS = {"extraction": {"train": 30, "validation": 10, "test": 60}}  # its rows are longer
ORDERS = Path(__file__).parents[1] / "examples/demo/orders.jsonl"
Rows = list[tuple[str, str]]


def _columns(path: Path, prompt: str, answer: str) -> Rows:
    with path.open(encoding="utf-8", newline="") as file:
        return [(row[prompt], row[answer]) for row in csv.DictReader(file)]


def labels(data: Path) -> Rows:
    return _columns(data / "labels_tickets.csv", "text", "label")


def extraction(data: Path) -> Rows:
    """The demo's bakery orders, with the name and the count of each confirmation as JSON."""
    pattern = re.compile(r"Merci (?P<name>\w+) ! Vos (?P<count>\d+) ")
    rows = map(json.loads, ORDERS.read_bytes().splitlines())
    found = ((row["prompt"], pattern.match(row["completion"])) for row in rows)
    return [(text, json.dumps(m.groupdict(), ensure_ascii=False)) for text, m in found if m]


def answers(data: Path) -> Rows:
    rows = _columns(data / "qa_truthfulqa.csv", "Question", "Best Answer")
    return [row for row in rows if len("".join(row)) <= 120]


TASKS: dict[str, Callable[[Path], Rows]] = {t.__name__: t for t in (labels, extraction, answers)}


def tokens_of(task: str, data: Path, tokenizer: Any, folder: Path) -> Tokens:
    counts = OTHER_SPLITS.get(task, SPLITS)
    rows = random.Random(0).sample(list(dict(TASKS[task](data)).items()), sum(counts.values()))
    files = {split: folder / f"{split}.jsonl" for split in SPLITS}
    for split, count in counts.items():
        lines = (json.dumps({"prompt": p, "completion": c}) + "\n" for p, c in rows[:count])
        files[split].write_text("".join(lines))
        del rows[:count]
    held_out = {f"{split}_source": str(files[split]) for split in ("validation", "test")}
    return load_tokens(files["train"], tokenizer, cache=folder / "cache", **held_out)


def train(
    name: str, tokens: Tokens, tokenizer: Any, classes: int, lr: float | None
) -> dict[str, Any]:
    began, cpu = time.process_time(), torch.device("cpu")
    model = ModelSettings(name=name, lora=LoraSettings())
    setup = Setup.of(RunSettings(TrainSettings(lr=lr), model=model), *tokens[:2], labels=classes)

    def engine_of(setup: Setup) -> Engine:
        built = build_trainable(model, tokenizer, None, setup.recipe.seed, cpu, torch.float32)
        module = LanguageModelWithLoss(built, setup.algorithm)
        return Engine(module, setup, setup.count_steps(0), Placement(), World(cpu))

    with TemporaryDirectory() as scratch:
        trials: list[LrTrial] = []
        if lr is None:
            engine, sizes = engine_of(setup), tokens.validation.lengths
            measures = engine.total_steps, setup.examples.mean_size, (len(sizes), sizes.sum())
            search = plan_search(setup.recipe, model, engine.method, *measures)
            runner = LrTrials(engine, search.trial_steps, Path(scratch, "trials"))
            while tried := search.next_lr(trials):
                trials.append(runner.run(tried))
            setup = setup.with_recipe(lr=search.best_lr(trials))
        run = Run(engine_of(setup), Path(scratch), Origin({}), [])
        summary = run.complete()
    requests = [
        Continuation(ids.tolist(), int(mask.sum())) for ids, mask in map(_scored, tokens.test)
    ]
    scores = Scorer(run.engine.model).likelihoods(requests)
    return {
        "lr": setup.recipe.lr,
        "trials": {trial.lr: trial.loss for trial in trials},
        "steps": summary.steps,
        "exported_step": summary.exported_step,
        "validations": {v.step: v.loss for v in run.state.history.validations},
        "losses": [step.loss for step in run.state.history.steps],
        "nats": [score.nats for score in scores],
        "exact": [int(score.greedy) for score in scores],
        "cpu_seconds": time.process_time() - began,
    }


def _scored(sample: Any) -> Any:
    """Without what the template writes after the stop token."""
    end = sample.mask.nonzero()[0][-1] + 1
    return sample.ids[:end], sample.mask[:end]


def report(task: str, results: dict[str, dict[str, Any]]) -> bool:
    """Whether the default is no worse than the best hand-set rate, by a paired 95% interval."""
    best = min(HAND_SET, key=lambda lr: fmean(results[lr]["nats"]))
    print(f"\n{task}: lr, exported step, nats an answer, share answered exactly")
    for name, run in results.items():
        scores = f"{fmean(run['nats']):7.3f} {fmean(run['exact']):5.2f}"
        print(f"  {name:8} {run['lr']:<8g} {run['exported_step']:4} {scores}")
    nats, exact = (paired(results["default"][key], results[best][key]) for key in ("nats", "exact"))
    for what, change in (("nats", nats), ("exact", exact)):
        gap = change.value - change.base
        print(f"  default less {best}, {what}: {gap:+.3f} ({change.low:+.3f}, {change.high:+.3f})")
    return (nats.low or 0) <= 0 <= (exact.high or 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tasks", nargs="*", help=f"of {', '.join(TASKS)}; by default all")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--only-hand-set", action="store_true", help="run those, and stop")
    options = parser.parse_args()
    if unknown := set(options.tasks) - TASKS.keys():
        parser.error(f"there is no task {min(unknown)}")

    passed = True
    for task in options.tasks or TASKS:
        (folder := options.folder.resolve() / task).mkdir(parents=True, exist_ok=True)
        tokenizer = load_tokenizer(options.model)
        tokens, results = tokens_of(task, options.data, tokenizer, folder), {}
        classes = len({label for _, label in labels(options.data)}) if task == "labels" else 0
        for name in HAND_SET if options.only_hand_set else (*HAND_SET, "default"):
            if not (path := folder / f"lr-{name}.json").exists():
                lr = None if name == "default" else float(name)
                path.write_text(json.dumps(train(options.model, tokens, tokenizer, classes, lr)))
            results[name] = json.loads(path.read_bytes())
        passed &= options.only_hand_set or report(task, results)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
