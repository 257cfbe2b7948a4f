"""Trains classifiers with the default settings, and holds them to their targets.

DATA is a folder with Banking77's labels_banking77_train.csv and labels_banking77_test.csv (`text`,
`category`), and with labels_tickets.csv and labels_tickets_new.csv (`text`, `label`), which are
440 and 200 of their rows in 8 classes. FOLDER becomes a workspace, and finished runs are reused.
The tickets need llama.cpp and Ollama.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import yaml

from benchmarks.engines.engines import ollama
from fournee.training.disk.csv_files import write_csv

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Rows = list[tuple[str, str]]


class Result(NamedTuple):
    what: str
    value: float
    target: str = ""
    is_met: bool = True


@dataclass(frozen=True)
class Bench:
    data: Path
    folder: Path
    test_rows: int

    def read(self, name: str) -> Rows:
        with (self.data / name).open(encoding="utf-8", newline="") as file:
            return [
                (row["text"], row.get("label") or row["category"]) for row in csv.DictReader(file)
            ]

    def train(self, name: str, rows: Rows, evaluates: bool = True) -> Iterator[Result]:
        write_csv(self.folder / f"{name}.csv", ("text", "label"), rows)
        start = time.monotonic()
        self.fournee("run", name, *([] if evaluates else ["--until", "train"]))
        yield Result("minutes", (time.monotonic() - start) / 60)
        if not evaluates:
            return
        metrics = json.loads((self.folder / "outputs" / name / "metrics.json").read_bytes())
        yield Result("held-out accuracy", metrics["classification"]["accuracy"])
        yield Result("held-out accuracy, unaided", metrics["classification"]["unaided"]["value"])
        yield Result("held-out TF-IDF", metrics["tasks"]["accuracy"]["baselines"]["tfidf"])

    def predict(self, name: str, rows: Rows, least: float) -> Iterator[Result]:
        given, out = self.folder / f"{name}-new.csv", self.folder / f"{name}-predicted.jsonl"
        write_csv(given, ("text", "label"), rows)
        out.unlink(missing_ok=True)
        self.fournee("predict", name, given.name, "--out", out.name)
        found = [json.loads(line) for line in out.read_bytes().splitlines()]
        accuracy = fmean(row["prediction"] == row["label"] for row in found)
        gap = fmean(row["confidence"] for row in found) - accuracy
        yield Result("accuracy on new rows", accuracy, f"at least {least}", accuracy >= least)
        yield Result("mean confidence less accuracy", gap, "within 0.05", abs(gap) <= 0.05)

    def serve(self, name: str) -> Iterator[Result]:
        """Ask Ollama about the rows that `predict` has scored."""
        self.fournee("export", name, "--gguf", "q8_0")
        lines = (self.folder / f"{name}-predicted.jsonl").read_bytes().splitlines()
        rows = [json.loads(line) for line in lines]
        chats = [[{"role": "user", "content": row["text"]}] for row in rows]
        replies = ollama(self.folder / "outputs" / name / "export/Modelfile")(chats, 32)
        served = fmean(r.text == row["label"] for r, row in zip(replies, rows, strict=True))
        gap = served - fmean(row["prediction"] == row["label"] for row in rows)
        yield Result("accuracy in Ollama", served, "within 0.03 of predict", abs(gap) <= 0.03)

    def fournee(self, *arguments: str) -> None:
        subprocess.run(
            [sys.executable, "-m", "fournee.cli", *arguments], cwd=self.folder, check=True
        )


def tickets(bench: Bench) -> Iterator[Result]:
    yield from bench.train("tickets", bench.read("labels_tickets.csv"))
    yield from bench.predict("tickets", bench.read("labels_tickets_new.csv"), 0.95)
    yield from bench.serve("tickets")


def banking77(bench: Bench) -> Iterator[Result]:
    """Ten rows a label. TF-IDF with logistic regression scores 0.73 from as many."""
    draw, by_label = random.Random(0), defaultdict(list)
    for row in bench.read("labels_banking77_train.csv"):
        by_label[row[1]].append(row)
    few = [row for rows in by_label.values() for row in draw.sample(rows, 10)]
    yield from bench.train("banking77", few, evaluates=False)  # `predict` scores it
    sample = draw.sample(bench.read("labels_banking77_test.csv"), bench.test_rows)
    yield from bench.predict("banking77", sample, 0.73)


def noisy(bench: Bench) -> Iterator[Result]:
    """The tickets, with 5% of their labels changed at random."""
    draw, rows = random.Random(0), bench.read("labels_tickets.csv")
    labels, changed = sorted({label for _, label in rows}), set()
    for number in sorted(draw.sample(range(len(rows)), len(rows) // 20)):
        text, label = rows[number]
        rows[number] = text, draw.choice([other for other in labels if other != label])
        changed.add(text)
    yield from bench.train("noisy", rows)
    with (bench.folder / "outputs/noisy/suspects.csv").open(encoding="utf-8", newline="") as file:
        first = [row["text"] for row in csv.DictReader(file)][:30]
    share = len(changed.intersection(first)) / len(changed)
    yield Result("changed labels among the first 30 suspects", share, "at least 0.7", share >= 0.7)


def negation(bench: Bench) -> Iterator[Result]:
    """Model-written reviews in which one word decides, so that word dropout can flip the truth."""
    frames = ("The {} was {}.", "My sister says the {} is {} there.", "I found the {} {} today.")
    things = ("rye", "baguette", "croissant", "coffee", "brioche", "tart", "menu", "crust")
    is_good = dict.fromkeys(("lovely", "superb", "fresh", "good", "tasty"), True)
    is_good |= dict.fromkeys(("stale", "burnt", "awful", "bad", "soggy"), False)
    negates = {"": False, "very ": False, "not ": True, "not very ": True}
    rows = [
        (
            frame.format(thing, adverb + quality),
            "positive" if is_good[quality] != negates[adverb] else "negative",
        )
        for frame, thing, adverb, quality in product(frames, things, negates, is_good)
    ]
    random.Random(0).shuffle(rows)
    yield from bench.train("negation", rows[:150], evaluates=False)
    yield from bench.predict("negation", rows[150:550], 0.98)


CASES: dict[str, Callable[[Bench], Iterator[Result]]] = {
    case.__name__: case for case in (tickets, banking77, noisy, negation)
}


def _experiment(name: str, model: str, overrides: list[str]) -> dict[str, Any]:
    """The overrides go in params.yaml, as `fournee run --set` would give the run another name."""
    settings = {"model": {"name": model, "lora": {}}, "data": {"source": f"{name}.csv"}}
    for override in overrides:
        path, _, value = override.partition("=")
        *sections, key = path.split(".")
        section: Any = settings
        for inner in sections:
            section = section.setdefault(inner, {})
        section[key] = yaml.safe_load(value)
    return settings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--test-rows", type=int, default=400, help="of Banking77's test file")
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}")

    bench = Bench(options.data.resolve(), options.folder.resolve(), options.test_rows)
    bench.folder.mkdir(parents=True, exist_ok=True)
    if not (bench.folder / "params.yaml").exists():
        bench.fournee("init", ".")
    experiments = {name: _experiment(name, options.model, options.set) for name in CASES}
    (bench.folder / "params.yaml").write_text(yaml.safe_dump({"experiments": experiments}))

    all_met = True
    for name in options.cases or CASES:
        for what, value, target, is_met in CASES[name](bench):
            outcome = f"{'met' if is_met else 'MISSED'}: {target}" if target else ""
            print(f"{name:10} {what:44} {value:7.3f}  {outcome}", flush=True)
            all_met &= is_met
    sys.exit(not all_met)


if __name__ == "__main__":
    main()
