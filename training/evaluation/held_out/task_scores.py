"""One metric's scores for several models' answers to the same rows."""

import logging
from collections.abc import Sequence

from ...errors import UserError
from ...scoring.metric import Metric, NoScore
from ...scoring.response import Response
from ..results.answers import EvalRow, RowScores

log = logging.getLogger(__name__)


def task_scores(
    metric: Metric, rows: Sequence[EvalRow], *sides: Sequence[Response | str]
) -> list[RowScores]:
    """Each model's scores. Where every model gets None, the metric does not apply to that row."""
    scores: list[RowScores] = [{} for _ in sides]
    unscored: list[UserError] = []
    for row, *answers in zip(rows, *sides, strict=True):
        missing = []
        for side, answer in zip(scores, answers, strict=True):
            try:
                side[row.key] = metric.score(answer, row.fields, row.where)
            except NoScore as error:
                missing.append(error)
        if 0 < len(missing) < len(sides):
            raise missing[0]
        unscored += missing[:1]
    if unscored and len(unscored) == len(rows):
        raise unscored[0]
    if unscored:
        log.info(
            "%s gives None on %d of %d rows, which are left out.",
            metric.name,
            len(unscored),
            len(rows),
        )
    return scores
