"""Tasks of lm-evaluation-harness, run on a model that is already loaded."""

import math
import random
import sys
from collections.abc import Generator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from importlib.util import find_spec
from statistics import fmean
from typing import Any, SupportsFloat

from ...errors import UserError, did_you_mean
from ...models.sdpa import without_cudnn
from ...network.hub import hub_errors
from ...settings.evaluation import EvaluateSettings
from ...user_code import user_code_errors
from ..results.answers import RowScores, ScoredTask
from ..results.metrics import Score

_TRIAL_ITEMS = 8


def task_directions(settings: EvaluateSettings) -> dict[str, bool]:
    """For each task that will have a score, whether higher is better.

    It runs a few items on made-up answers, and so finds missing data or packages before training.
    """
    tasks = _tried(tuple(settings.harness), settings.harness_folder)
    return {name: task.score.higher_is_better for name, task in tasks.items()}


def tasks_with_intervals(settings: EvaluateSettings) -> set[str]:
    """Those whose score is a mean over rows, so that a gain has an interval."""
    tasks = _tried(tuple(settings.harness), settings.harness_folder)
    return {name for name, task in tasks.items() if task.rows}


def harness_scores(model: Any, tokenizer: Any, settings: EvaluateSettings) -> dict[str, ScoredTask]:
    """Each task's first metric as its score. A tag stands for each of its tasks."""
    names, folder = tuple(settings.harness), settings.harness_folder
    _refuse_unknown_tasks(names, folder)
    return _run(as_harness_model(model, tokenizer), names, folder, settings.items)


@cache
def _tried(names: tuple[str, ...], folder: str | None) -> dict[str, ScoredTask]:
    _refuse_unknown_tasks(names, folder)
    from lm_eval.models.dummy import DummyLM

    made_up: Any = DummyLM
    with user_code_errors("evaluate.harness fails on a trial of its tasks"):
        return _run(made_up(), names, folder, _TRIAL_ITEMS)


def _refuse_unknown_tasks(names: tuple[str, ...], folder: str | None) -> None:
    if not find_spec("lm_eval"):
        raise UserError("evaluate.harness needs lm-evaluation-harness: install fournee[harness].")
    known = _catalogue(folder).all_tasks
    for name in names:
        if name not in known:
            raise UserError(
                f"evaluate.harness: there is no task {name}.{did_you_mean(name, known)} "
                "For a task of your own, set evaluate.harness_folder."
            )


@without_cudnn()
def _run(
    model: Any, names: tuple[str, ...], folder: str | None, items: int | None
) -> dict[str, ScoredTask]:
    from lm_eval.evaluator import simple_evaluate

    with _explained(), hub_errors("the data of evaluate.harness"), redirect_stdout(sys.stderr):
        tasks = _catalogue(folder).load(list(names))["tasks"] if items else {}
        report: Any = simple_evaluate(
            model=model,
            tasks=list(names),
            task_manager=_catalogue(folder),
            samples={name: _sample(len(task.eval_docs), items) for name, task in tasks.items()},
            bootstrap_iters=0,
            log_samples=True,
        )
    directions = report["higher_is_better"]
    scores = {name: _score(r, directions.get(name, {})) for name, r in report["results"].items()}
    return {
        name: ScoredTask(score=score, rows=_rows(score, report["samples"].get(name, [])))
        for name, score in scores.items()
        if score
    }


def _sample(count: int, items: int | None) -> list[int]:
    """The harness's own `limit` takes the first items, and files are often sorted."""
    indices = list(range(count))
    random.Random(0).shuffle(indices)
    return sorted(indices[:items])


@contextmanager
def _explained() -> Generator[None]:
    """A task's package is imported when it loads, or only when it scores."""
    try:
        yield
    except ImportError as error:
        package = (error.name or "").partition(".")[0]
        advice = f"Install the package that provides {package}" if package else "Install it"
        raise UserError(
            f"evaluate.harness: a task lacks a package ({error}). {advice}, or remove the task."
        ) from error
    except ValueError as error:
        if "marked as unsafe" not in str(error):
            raise
        raise UserError(
            f"evaluate.harness: {str(error).partition('. Set')[0]}, as it runs code that the model "
            "writes. Remove it, and run it on the export with lm_eval, in a sandbox."
        ) from error


def as_harness_model(model: Any, tokenizer: Any) -> Any:
    from lm_eval.models.huggingface import HFLM

    batch_size = "auto" if model.device.type == "cuda" else 8
    wrap: Any = HFLM  # its registering decorator hides the constructor's parameters
    return wrap(pretrained=model, tokenizer=tokenizer, batch_size=batch_size)


def _score(result: dict[str, Any], directions: dict[str, bool | None]) -> Score | None:
    """The harness names each metric `metric,filter`."""
    metrics = {
        key.removesuffix(",none"): float(value)
        for key, value in result.items()
        if "," in key and "_stderr," not in key and isinstance(value, int | float)
    }
    if not metrics:
        return None
    (metric, value), *others = metrics.items()
    return Score(
        value=value,
        metric=metric,
        items=result.get("sample_len", 0),
        others=dict(others),
        higher_is_better=directions.get(metric.partition(",")[0]) is not False,
    )


def _rows(score: Score, samples: list[dict[str, Any]]) -> RowScores:
    """Per-row scores. None for a corpus metric such as BLEU, or one on which lower is better."""
    if not score.higher_is_better:
        return {}
    metric, _, chosen = score.metric.partition(",")
    rows = {
        f"{sample['doc_id']} {sample['doc_hash'][:12]}": sample.get(metric)
        for sample in samples
        if sample["filter"] == (chosen or "none")
    }
    numbers = {key: float(value) for key, value in rows.items() if isinstance(value, SupportsFloat)}
    return numbers if numbers and math.isclose(fmean(numbers.values()), score.value) else {}


@cache
def _catalogue(folder: str | None) -> Any:
    from lm_eval.tasks import TaskManager

    return TaskManager(include_path=folder)
