"""The page about a sweep."""

from ..diagnosis.sweep_results import SweepResults, best_by_depth
from .charts import Series, line_chart
from .page import render


def sweep_page(sweep: SweepResults) -> str:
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
