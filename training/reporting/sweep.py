"""The page about a sweep."""

from collections.abc import Mapping

from ..diagnosis.sweep_results import SweepResults, SweepTrial, best_by_depth
from ..settings.experiment import Experiment
from .charts import Series, line_chart
from .page import render
from .public_settings import NOT_SHOWN, public_override


def sweep_page(sweep: SweepResults, settings: Mapping[str, Experiment]) -> str:
    """`settings` has those of each trial whose values are valid together, by its experiment."""
    public = [_public(trial, settings.get(trial.experiment)) for trial in sweep.trials]
    sweep = sweep.model_copy(update={"trials": public})
    curves = [Series(trial.experiment, trial.curve, dots=True) for trial in sweep.trials[:8]]
    charts = [line_chart("Validation loss of the best trials", curves)]
    if law := sweep.law:
        points = best_by_depth(sweep.trials)
        least, most = points[0][0], points[-1][0]
        along = [least * (most / least) ** (n / 40) for n in range(41)]
        series = [
            Series("the best at each depth", points, line=False),
            Series(str(law), [(flops, law.at(flops)) for flops in along]),
        ]
        title = f"{sweep.label} against compute"
        charts.insert(0, line_chart(title, series, "training FLOPs", log_x=True))
    return render("sweep.html.jinja", sweep=sweep, charts=charts)


def _public(trial: SweepTrial, settings: Experiment | None) -> SweepTrial:
    values = {
        key: public_override(settings, key, text) if settings else NOT_SHOWN
        for key, text in trial.values.items()
    }
    # An error may quote any setting or path.
    reason = (
        "It was refused: sweep.json has the error." if trial.state == "failed" else trial.reason
    )
    return trial.model_copy(update={"values": values, "reason": reason})
