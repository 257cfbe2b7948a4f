"""Whether the rows teach classification, and each row's class."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import UserError
from ...settings.data import DataSettings
from ..row import Row
from ..shapes.labels import are_class_numbers, is_short_label
from ..shapes.shape import CLASSIFICATION, IMAGE_CLASSIFICATION
from ..shapes.turns import UNLEARNT
from ..summary import SourceSummary
from .rows import ENTRY, INDEX, read_summary, rows_at

MAX_CLASSES = 2_000
_MAX_LABELLED_SHARE = 0.8  # distinct values to rows, in a column that is known to hold labels
_MAX_SINGLETON_SHARE = 0.05  # it estimates how often a new row has an answer that none had before
_MAX_ARBITRARY_NUMBERS = 20
_NEARLY_ALL = 0.9


class Classes(NamedTuple):
    labels: tuple[str, ...]
    """Sorted."""
    of_row: np.ndarray
    """For each row, a position in `labels`, or -1 in a held-out source."""


def read_labels(folder: Path, settings: DataSettings) -> tuple[str, ...]:
    """The labels of the downloaded rows in `folder`. None at all if they teach another task."""
    summary = read_summary(folder)
    if (summary.kind, summary.learn_from) != ("chat", "answers"):
        return ()
    classes = find_classes(folder, np.fromfile(folder / INDEX, ENTRY), summary.sources, settings)
    return classes.labels if classes else ()


def find_classes(
    folder: Path, index: np.ndarray, sources: Sequence[SourceSummary], settings: DataSettings
) -> Classes | None:
    """From the training sources alone, so the result is the same before and after splitting."""
    shapes = {n: source.shape.name for n, source in enumerate(sources) if source.feeds == "train"}
    own = np.flatnonzero(np.isin(index["source"], list(shapes)))
    if not (classes := classes_of(rows_at(folder, index[own]), list(shapes.values()), settings)):
        return _refuse(settings, "all rows have the same answer")
    of_row = np.full(len(index), -1)
    of_row[own] = classes.of_row
    return classes._replace(of_row=of_row)


def classes_of(rows: Iterable[Row], shapes: list[str], settings: DataSettings) -> Classes | None:
    """One answer alone is no error here, as `rows` may be the first of a sorted file."""
    if settings.classification is False:
        return None
    numbers: dict[str, int] = {}
    of_row: list[int] = []
    for row in rows:
        if not (label := label_of_row(row)):
            return _refuse(settings, f"{row.where} is not one question with one plain answer")
        of_row.append(numbers.setdefault(label, len(numbers)))
        if len(numbers) > MAX_CLASSES:
            return _refuse(settings, f"the rows have more than {MAX_CLASSES:,} different answers")
    if len(numbers) < 2:
        return None
    counts = Counter(dict(zip(numbers, np.bincount(of_row).tolist(), strict=True)))
    if not (settings.classification or _is_closed_set(counts, shapes)):
        return None
    labels = tuple(sorted(numbers))
    return Classes(labels, np.argsort([numbers[label] for label in labels])[of_row])


def label_of_row(row: Row) -> str | None:
    """Its only target, if that is plain text."""
    targets = [t for t in row.messages if t["role"] == "assistant" and UNLEARNT not in t]
    if targets != row.messages[-1:] or not targets:
        return None
    is_plain = not (targets[0].get("tool_calls") or targets[0].get("reasoning_content"))
    return targets[0]["content"].strip() if is_plain else None


def _is_closed_set(counts: Counter[str], shapes: list[str]) -> bool:
    rows = counts.total()
    if set(shapes) <= {CLASSIFICATION, IMAGE_CLASSIFICATION}:
        return len(counts) <= _MAX_LABELLED_SHARE * rows
    are_options = all(re.fullmatch(r"\(?[A-J][).]?", label) for label in counts)
    if are_options or "quiz" in shapes:
        return False
    are_numbers = all(re.fullmatch(r"[-+]?[\d.,/ ]+", label) for label in counts)
    if are_numbers and len(counts) > _MAX_ARBITRARY_NUMBERS and not are_class_numbers(counts):
        return False
    short = sum(count for label, count in counts.items() if is_short_label(label))
    singletons = sum(count == 1 for count in counts.values())
    return short >= _NEARLY_ALL * rows and singletons <= _MAX_SINGLETON_SHARE * rows


def _refuse(settings: DataSettings, reason: str) -> None:
    if settings.classification:
        raise UserError(f"data.classification is true, but {reason}. Fix the data, or remove it.")
