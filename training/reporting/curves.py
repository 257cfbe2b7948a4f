"""A run's curves, as charts and as a table."""

import csv
import io
import math

from markupsafe import Markup

from ..evaluation.generation.results import Round
from ..records import History
from .charts import Series, line_chart

_LOG_SCALE_RATIO = 300  # past this, a linear axis would show most of the run as a flat line


def curves_table(history: History) -> str:
    """CSV for `dvc plots`, with one row a step."""
    steps = {record.step: record for record in history.steps}
    validations = {record.step: record.loss for record in history.validations}
    text = io.StringIO()
    table = csv.writer(text, lineterminator="\n")
    table.writerow(["step", "loss", "validation_loss", "lr"])
    for step in sorted(steps.keys() | validations.keys()):
        record = steps.get(step)
        table.writerow([step, record and record.loss, validations.get(step), record and record.lr])
    return text.getvalue()


def training_charts(history: History, shows_loss: bool) -> list[Markup]:
    """The one that shows progress comes first."""
    steps = history.steps
    curves = {
        "Learning rate": [(s.step, s.lr) for s in steps],
        "Gradient norm": [(s.step, s.grad_norm) for s in steps],
        "Tokens a second": [(s.step, s.tokens / s.seconds) for s in steps if s.seconds],
    }
    charts = {"loss": _loss_chart(history)} if shows_loss else {}
    for key in dict.fromkeys(key for r in (*steps, *history.validations) for key in r.figures):
        charts[key] = _metric_chart(history, key)
    for title, points in curves.items():
        charts[title] = line_chart(title, [Series(title, points)], from_zero=True)
    return [charts[key] for key in sorted(charts, key=lambda key: key not in ("loss", "reward"))]


def _metric_chart(history: History, key: str) -> Markup:
    series = [
        Series(name, [(r.step, r.figures[key]) for r in records if key in r.figures], dots)
        for name, records, dots in (
            ("training", history.steps, False),
            ("validation", history.validations, True),
        )
    ]
    return line_chart(key.replace("_", " ").capitalize(), series)


def _loss_chart(history: History) -> Markup:
    training = Series("training", [(record.step, record.loss) for record in history.steps])
    points = [(record.step, record.loss) for record in history.validations]
    validation = Series("validation", points, dots=len(points) <= 40)
    losses = [loss for _, loss in (*training.points, *points) if 0 < loss < math.inf]
    log_y = bool(losses) and max(losses) > _LOG_SCALE_RATIO * min(losses)
    return line_chart("Loss (log scale)" if log_y else "Loss", [training, validation], log_y=log_y)


def rounds_chart(rounds: list[Round]) -> Markup:
    valid = [(r.number, r.mean_reward) for r in rounds if r.mean_reward is not None]
    kept = [(r.number, r.kept_reward) for r in rounds if r.kept_reward is not None]
    series = [Series("valid answers", valid, dots=True), Series("kept answers", kept, dots=True)]
    return line_chart("Mean reward", series, "rounds of training")
