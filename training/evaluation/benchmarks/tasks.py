"""Benchmark tasks as they are read from local files and from a CORE bundle."""

import csv
import io
import random
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import yaml

from ...data.sources.listings import as_typed, parse_rows
from ...errors import UserError
from ...settings.evaluation import BenchmarkSettings, EvaluateSettings

_QUESTION_KEYS = ("query", "question", "context")
_OPTION_KEYS = ("choices", "options")
_ANSWER_KEYS = ("gold", "correct", "answer", "label")
_CORE_ORDER_SEED, _CORE_SHOTS_SEED = 1337, 1234  # nanochat's


@dataclass(frozen=True)
class Question:
    options: list[tuple[str, str]]
    """Each a context and its ending. A completion task has only the right one."""
    gold: int

    @property
    def chance(self) -> float:
        return 1 / len(self.options) if len(self.options) > 1 else 0.0


@dataclass(frozen=True)
class Benchmark:
    name: str
    questions: list[Question]
    shots: int
    delimiter: str
    rule: str
    chance: float | None
    in_bundle: bool = False

    def texts(self, index: int) -> list[tuple[str, str]]:
        """The options of one question, each after the same solved examples."""
        draw = random.Random(index + _CORE_SHOTS_SEED * self.in_bundle)
        drawn = draw.sample(range(len(self.questions) - 1), self.shots)
        examples = (self.questions[other + (other >= index)] for other in drawn)
        solved = "".join(self.delimiter.join(q.options[q.gold]) + "\n\n" for q in examples)
        options = self.questions[index].options
        return [(solved + context + self.delimiter, ending) for context, ending in options]


def read_benchmarks(settings: EvaluateSettings) -> list[Benchmark]:
    bundled = _core_tasks(Path(settings.core)) if settings.core else []
    names = [task.label for task in settings.benchmarks + bundled] + settings.harness
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(f"Two benchmarks are called {repeated[0]}. Give one another name.")
    own = [_read(task) for task in settings.benchmarks]
    return own + [_as_in_core(_read(task), settings.items) for task in bundled]


def _as_in_core(task: Benchmark, items: int | None) -> Benchmark:
    """Shuffled and then cut, so that the examples too come from the items that are kept."""
    questions = [
        Question([(q.options[0][0].lstrip(), q.options[0][1])], 0) if len(q.options) == 1 else q
        for q in task.questions
    ]
    random.Random(_CORE_ORDER_SEED).shuffle(questions)
    return replace(
        task, questions=questions[: items and max(items, task.shots + 1)], in_bundle=True
    )


def _read(task: BenchmarkSettings) -> Benchmark:
    questions = parse_rows(task.file, _question)
    if task.shots >= len(questions):
        raise UserError(
            f"{task.file} has {len(questions)} rows, too few to show {task.shots} others before "
            "each. Lower shots."
        )
    return Benchmark(task.label, questions, task.shots, task.delimiter, task.rule, task.chance)


def _question(row: dict[str, Any]) -> Question:
    if "context_options" in row:  # a Winograd schema: the contexts differ, and the ending is one
        contexts = _texts(row["context_options"])
        ending = _text(_pick(row, ("continuation",)))
        return Question([(context, ending) for context in contexts], _gold(row, contexts))
    context = str(_pick(row, _QUESTION_KEYS))
    if any(key in row for key in _OPTION_KEYS):
        endings = _texts(_pick(row, _OPTION_KEYS))
        return Question([(context, ending) for ending in endings], _gold(row, endings))
    return Question([(context.rstrip(), _text(_pick(row, ("continuation", "answer"))))], 0)


def _pick(row: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if row.get(key) is not None:
            return row[key]
    raise ValueError(f"no {' or '.join(keys)} among its keys ({', '.join(row)})")


def _text(value: Any) -> str:
    if isinstance(value, dict | list | None) or not str(value).strip():
        raise ValueError(f"an answer must be some text, not {value!r:.40}")
    return str(as_typed(value))


def _texts(options: Any) -> list[str]:
    if not isinstance(options, list) or len(options) < 2:
        raise ValueError("its options must be a list of two or more")
    return [_text(option) for option in options]


def _gold(row: dict[str, Any], options: list[str]) -> int:
    answer = _pick(row, _ANSWER_KEYS)
    indices = range(len(options))
    spellings = (indices, options, list(ascii_uppercase[: len(options)]), list(map(str, indices)))
    for spelling in spellings:
        if not isinstance(answer, bool) and answer in spelling:
            return spelling.index(answer)
    raise ValueError(f"{answer!r:.40} is not an option's index (from 0), letter or text")


def _core_tasks(folder: Path) -> list[BenchmarkSettings]:
    try:
        listed = yaml.safe_load((folder / "core.yaml").read_bytes())["icl_tasks"]
        table = (folder / "eval_meta_data.csv").read_text(encoding="utf-8-sig")
        chance = {r["Eval Task"]: r["Random baseline"] for r in csv.DictReader(io.StringIO(table))}
        return [
            BenchmarkSettings.model_validate(
                {
                    "file": str(folder / "eval_data" / task["dataset_uri"]),
                    "name": task["label"],
                    "shots": task["num_fewshot"][0],
                    "delimiter": task.get("continuation_delimiter", " "),
                    "chance": float(chance[task["label"]]) / 100,
                }
            )
            for task in listed
        ]
    except (OSError, LookupError, TypeError, ValueError, yaml.YAMLError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise UserError(
            f"evaluate.core: {folder} is not a CORE bundle ({cause}). Name the folder that holds "
            "core.yaml, eval_meta_data.csv and eval_data/."
        ) from None
