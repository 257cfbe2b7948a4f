"""Results on 200 held-out rows, of which the commonest answer gets 40 right."""

from fournee.training.evaluation.results.intervals import paired
from fournee.training.evaluation.results.metrics import TaskResult

ROWS = 200


def scored(right, base=0, rows=ROWS, metric="exact_match", **baselines):
    """`Metrics.tasks`, from the rows that each gets right. The baselines have theirs at the end."""

    def marks(count):
        return [1.0] * count + [0.0] * (rows - count)

    baselines = {"commonest": rows // 5} | baselines
    over = {name: paired(marks(right), marks(n)[::-1]) for name, n in baselines.items()}
    scores = {name: change.base for name, change in over.items()}
    change = paired(marks(right), marks(base))
    return {metric: TaskResult(**dict(change), baselines=scores, over_baselines=over)}
