"""mistakes.csv and suspects.csv: rows to look at, each with its file and line."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from ...data.sources.locations import is_image
from ...disk.csv_files import Dialect, write_csv
from ...images.markers import MARKER
from .answers import Answers, Mistake
from .metrics import JUDGE, label

_PLACE = re.compile(r"(.*) (?:line|row) (\d+(?:, item \d+)*)(?: \(row (\d+)\))?", re.DOTALL)
_SIMILARITIES = ("token_f1", "chrf", JUDGE)  # a good answer need not get full marks
_POOR_SIMILARITY = 0.5


def find_mistakes(answers: Answers) -> list[Mistake]:
    """The held-out rows that scored badly, the worst first, each under the first such metric.

    Among equals a classifier's confident mistakes lead: those are often wrong labels.
    """
    tuned, found = answers.tuned, dict[str, Mistake]()
    confidences = answers.classifier.confidences if answers.classifier else None
    for metric, scores in tuned.tasks.items():
        passing = _passing_score(metric, scores.values())
        for number, (row, reply) in enumerate(zip(answers.rows, tuned.replies, strict=True)):
            if row.key not in found and scores.get(row.key, passing) < passing:
                found[row.key] = Mistake(
                    where=row.where,
                    prompt=row.prompt,
                    expected=row.reference,
                    answer=reply.text,
                    metric=label(metric),
                    score=scores[row.key],
                    confidence=confidences[number] if confidences else None,
                )
    mistakes = [*found.values(), *(tuned.agreement.mistakes if tuned.agreement else ())]
    return sorted(mistakes, key=lambda one: (one.score, -(one.confidence or 0)))


def write_mistakes(answers: Answers, path: Path, dialect: Dialect) -> None:
    header = ("prompt", "expected", "answer", "confidence", "metric", "score")
    fields = {row.where: row.fields for row in answers.rows}
    rows = [
        (
            one.where,
            *(_naming_images(one.prompt, fields.get(one.where, {})), one.expected, one.answer),
            *(one.confidence, one.metric, round(one.score, 4)),
        )
        for one in find_mistakes(answers)
    ]
    _write_with_places(path, header, rows, dialect)


def write_suspects(answers: Answers, path: Path, dialect: Dialect) -> None:
    rows = [
        (one.where, one.text, one.label, one.suggestion, one.doubt)
        for one in (answers.classifier.suspects if answers.classifier else ())
    ]
    _write_with_places(path, ("text", "label", "suggestion", "doubt"), rows, dialect)


def _write_with_places(
    path: Path, header: Sequence[str], rows: Sequence[tuple[Any, ...]], dialect: Dialect
) -> None:
    """Each row's first cell becomes `file` and `line`, and `row` if a spreadsheet's differs."""
    places = [_file_line_and_row(where) for where, *_ in rows]
    width = 3 if any(line != row for _, line, row in places) else 2
    placed = ((*place[:width], *row[1:]) for place, row in zip(places, rows, strict=True))
    write_csv(path, (*("file", "line", "row")[:width], *header), placed, dialect)


def _naming_images(prompt: str, fields: dict[str, Any]) -> str:
    """With each image's path in place of its marker, if the row's columns have the paths."""
    cells = (cell if isinstance(cell, list) else [cell] for cell in fields.values())
    paths = (one for cell in cells for one in cell if isinstance(one, str) and is_image(one))
    return MARKER.sub(lambda _: f"[{next(paths, 'image')}] ", prompt)


def _passing_score(metric: str, scores: Collection[float]) -> float:
    """A user's metric has no known scale: beyond 0 to 1, the worse half counts as bad."""
    if metric in _SIMILARITIES:
        return _POOR_SIMILARITY
    return 1 if all(0 <= score <= 1 for score in scores) else median(scores)


def _file_line_and_row(where: str) -> tuple[str, str, str]:
    place = _PLACE.fullmatch(where)
    return (place[1], place[2], place[3] or place[2]) if place else (where, "", "")
