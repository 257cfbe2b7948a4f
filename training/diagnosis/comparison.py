"""Runs side by side: the settings that differ, and what came of them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from markupsafe import Markup

from .. import units
from ..evaluation.metrics import Metrics
from ..records import History, Profile, RunSummary
from ..reporting.charts import Series, line_chart
from ..reporting.page import page, render
from ..settings.experiment import Experiment
from .case import recipe_of


@dataclass(frozen=True)
class PastRun:
    """An experiment that has trained, to its end or part of the way."""

    name: str
    settings: Experiment
    history: History
    account: RunSummary | Profile | None  # the last of them that the run has reached
    metrics: Metrics | None = None
    mark: str | None = None

    @property
    def summary(self) -> RunSummary | None:
        return self.account if isinstance(self.account, RunSummary) else None

    def settings_in_force(self) -> dict[str, Any]:
        """By dotted key. A default that follows from another setting is spelt out."""
        train = recipe_of(self.settings.train, self.settings.model, self.history)
        given = self.settings.model_dump(mode="json")
        return dict(_flatten(given | {"train": train.model_dump(mode="json")}))

    def results(self) -> dict[str, Any]:
        """None stands for what was not measured."""
        steps, summary, metrics = self.history.steps, self.summary, self.metrics
        training = sum(step.seconds for step in steps)
        seconds = summary.seconds if summary else training
        validated = [record.loss for record in self.history.validations if record.step]
        return {
            "mark": self.mark,
            "finished": summary is not None,
            "steps": steps[-1].step,
            "validation_loss": min((loss for loss in validated if loss == loss), default=None),
            "loss": metrics and metrics.loss,
            "bits_per_byte": metrics and metrics.bits_per_byte,
            "tokens_per_second": sum(step.tokens for step in steps) / training,
            "mfu": summary and summary.mfu,
            "peak_memory_bytes": summary.peak_memory_bytes if summary else steps[-1].memory_bytes,
            "seconds": seconds,
            "dollars": self.settings.cost.dollars(seconds) or (summary and summary.dollars) or None,
        }


_RESULTS = {
    "mark": ("Mark", str),
    "finished": ("Finished", lambda finished: "yes" if finished else "no"),
    "steps": ("Steps", units.count),
    "validation_loss": ("Best validation loss", units.number),
    "loss": ("Held-out loss", units.number),
    "bits_per_byte": ("Bits per byte", units.number),
    "tokens_per_second": ("Tokens/s", units.count),
    "mfu": ("MFU", units.percent),
    "peak_memory_bytes": ("Peak memory", units.size),
    "seconds": ("Time", units.duration),
    "dollars": ("Cost", units.money),
}


def differences(runs: Sequence[PastRun]) -> dict[str, list[Any]]:
    """Each setting that is not the same in all runs, with its value in each."""
    flat = [run.settings_in_force() for run in runs]
    keys = dict.fromkeys(key for values in flat for key in values)
    table = {key: [values.get(key) for values in flat] for key in keys}
    return {key: row for key, row in table.items() if any(value != row[0] for value in row)}


def setting_rows(runs: Sequence[PastRun]) -> dict[str, list[str]]:
    return {key: [_spelt(value) for value in row] for key, row in differences(runs).items()}


def result_rows(runs: Sequence[PastRun]) -> dict[str, list[str]]:
    results = [run.results() for run in runs]
    return {
        label: ["–" if result[key] is None else show(result[key]) for result in results]
        for key, (label, show) in _RESULTS.items()
        if any(result[key] is not None for result in results)
    }


def comparison_page(runs: Sequence[PastRun]) -> str:
    names = [run.name for run in runs]
    body = render(
        "comparison.html.jinja",
        names=names,
        settings=setting_rows(runs),
        results=result_rows(runs),
        charts=overlaid_curves(runs),
    )
    return page(" against ".join(names), Markup(body))


def overlaid_curves(runs: Sequence[PastRun]) -> list[Markup]:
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


def _flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _spelt(value: Any) -> str:
    if value is None:
        return "–"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 120 else f"{text[:119]}…"
