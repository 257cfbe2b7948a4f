"""Runs side by side: the settings that differ, and their results."""

from collections.abc import Sequence
from typing import Any

from markupsafe import Markup

from ..diagnosis.past_run import PastRun
from ..diagnosis.ranking import between, rank_runs
from ..display import units
from ..evaluation.results.intervals import Comparison
from ..evaluation.results.metrics import label
from ..settings.experiment import Experiment
from .charts import Series, line_chart
from .page import dotted, render, spelled
from .public_settings import public_settings

_RESULTS = {
    "mark": ("Mark", str),
    "finished": ("Finished", lambda finished: "yes" if finished else "no"),
    "steps": ("Steps", units.count),
    "validation_loss": ("Best validation loss", units.number),
    "drift": ("Drift", units.number),
    "loss": ("Held-out loss", units.number),
    "bits_per_byte": ("Bits per byte", units.number),
    "tokens_per_second": ("Tokens/s", units.count),
    "mfu": ("MFU", units.percent),
    "peak_memory_bytes": ("Peak memory", units.size),
    "seconds": ("Time", units.duration),
    "dollars": ("Cost", units.money),
}


def differences(runs: Sequence[PastRun]) -> dict[str, list[Any]]:
    """Each setting that is not the same in all runs, defaults included, with its value in each."""
    flat = [dotted(_settled(run).model_dump(mode="json")) for run in runs]
    keys = dict.fromkeys(key for values in flat for key in values)
    table = {key: [values.get(key) for values in flat] for key in keys}
    return {key: row for key, row in table.items() if any(value != row[0] for value in row)}


def setting_rows(runs: Sequence[PastRun]) -> dict[str, list[str]]:
    return {key: [spelled(value, 120) for value in row] for key, row in differences(runs).items()}


def _public_setting_rows(runs: Sequence[PastRun]) -> dict[str, list[str]]:
    """The page may be sent on, as a report is."""
    flat = [dotted(public_settings(_settled(run), defaults=True)) for run in runs]
    differing = tuple(f"{key}." for key in differences(runs))
    table = {key: [values.get(key) for values in flat] for values in flat for key in values}
    return {
        key: [spelled(value, 120) for value in row]
        for key, row in table.items()
        if any(value != row[0] for value in row) or any(k.startswith(f"{key}.") for k in differing)
    }


def _settled(run: PastRun) -> Experiment:
    return run.settings.model_copy(update={"train": run.train})


def result_rows(runs: Sequence[PastRun]) -> dict[str, list[str]]:
    results = [run.results() for run in runs]
    names = dict.fromkeys(name for result in results for name in result["tasks"])
    tasks = {label(name): [units.number(r["tasks"].get(name)) for r in results] for name in names}
    return tasks | {
        title: ["–" if result[key] is None else show(result[key]) for result in results]
        for key, (title, show) in _RESULTS.items()
        if any(result[key] is not None for result in results)
    }


def against_first(runs: Sequence[PastRun]) -> list[dict[str, Comparison]]:
    """For each run, its paired comparisons with the first."""
    first = runs[0].answers
    return [{}] + [
        between(run.answers.tuned, first.tuned) if first and run.answers else {} for run in runs[1:]
    ]


def interval_rows(runs: Sequence[PastRun]) -> dict[str, list[str]]:
    changes = against_first(runs)
    return {
        f"{what} less {runs[0].name}'s, 95%": [
            of[what].interval if what in of else "–" for of in changes
        ]
        for what in dict.fromkeys(what for of in changes for what in of)
    }


def comparison_page(runs: Sequence[PastRun], data: list[str]) -> str:
    return render(
        "comparison.html.jinja",
        names=[run.name for run in runs],
        settings=_public_setting_rows(runs),
        results=result_rows(runs) | interval_rows(runs),
        ranking=rank_runs(runs),
        data=data,
        charts=_overlaid_curves(runs),
    )


def _overlaid_curves(runs: Sequence[PastRun]) -> list[Markup]:
    validation = [
        Series(run.name, [(v.step, v.loss) for v in run.history.validations], dots=True)
        for run in runs
    ]
    charts = [line_chart("Validation loss", validation)]
    for title, field in (("Training loss", "loss"), ("Learning rate", "lr")):
        series = [
            Series(run.name, [(s.step, getattr(s, field)) for s in run.history.steps])
            for run in runs
        ]
        charts.append(line_chart(title, series))
    return charts
