"""Tasks of lm-evaluation-harness, run on a model that is already loaded."""

import math
import sys
from contextlib import redirect_stdout
from functools import cache
from importlib.util import find_spec
from statistics import fmean
from typing import Any, SupportsFloat

from ..errors import UserError, did_you_mean
from ..hub import hub_errors
from ..settings.evaluation import EvaluateSettings
from .answers import RowScores, ScoredTask
from .metrics import Score


def refuse_unknown_tasks(settings: EvaluateSettings) -> None:
    if not find_spec("lm_eval"):
        raise UserError("evaluate.harness needs lm-evaluation-harness: install fournee[harness].")
    known = _catalogue(settings.harness_folder).all_tasks
    for name in settings.harness:
        if name not in known:
            raise UserError(
                f"evaluate.harness: there is no task {name}.{did_you_mean(name, known)} "
                "For a task of your own, set evaluate.harness_folder."
            )


def harness_scores(model: Any, tokenizer: Any, settings: EvaluateSettings) -> dict[str, ScoredTask]:
    """Each task's first metric as its score. A tag stands for each of its tasks."""
    refuse_unknown_tasks(settings)
    from lm_eval.evaluator import simple_evaluate

    with hub_errors("the data of evaluate.harness"), redirect_stdout(sys.stderr):
        report: Any = simple_evaluate(
            model=as_harness_model(model, tokenizer),
            tasks=list(settings.harness),
            task_manager=_catalogue(settings.harness_folder),
            limit=settings.items,
            bootstrap_iters=0,
            log_samples=True,
        )
    scores = {name: _score(result) for name, result in report["results"].items()}
    return {
        name: ScoredTask(score=score, rows=_rows(score, report["samples"].get(name, [])))
        for name, score in scores.items()
        if score
    }


def as_harness_model(model: Any, tokenizer: Any) -> Any:
    from lm_eval.models.huggingface import HFLM

    batch_size = "auto" if model.device.type == "cuda" else 8
    wrap: Any = HFLM  # its registering decorator hides the constructor's parameters
    return wrap(pretrained=model, tokenizer=tokenizer, batch_size=batch_size)


def _score(result: dict[str, Any]) -> Score | None:
    """The harness names each figure `metric,filter`."""
    figures = {
        key.removesuffix(",none"): float(value)
        for key, value in result.items()
        if "," in key and "_stderr," not in key and isinstance(value, int | float)
    }
    if not figures:
        return None
    (metric, value), *others = figures.items()
    return Score(value=value, metric=metric, items=result.get("sample_len", 0), others=dict(others))


def _rows(score: Score, samples: list[dict[str, Any]]) -> RowScores:
    """Nothing, for a figure such as BLEU that is no mean over the rows."""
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
