"""A file's shape, told from the names and the values of its first records."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

from ..errors import UserError
from ..settings.data import Source
from .column_names import OPENHERMES_FLAGS, UnclearShape, candidates, no_such_column, recognise
from .fields import is_label, split_path, value_at
from .reading.records import Record, RowError
from .shapes import Shape
from .transcripts import turns_in
from .turns import read_turns

log = logging.getLogger(__name__)


def usual_shape(head: list[Record], name: str, source: Source) -> Shape:
    """The shape of most of the first records, so that one odd row is a bad row and no more."""
    _check_filters(head, name, source)
    doubts = []
    for columns, _ in Counter(tuple(record.fields) for record in head).most_common():
        try:
            return _by_values(recognise(columns, source), head, name)
        except UnclearShape as doubt:
            doubts.append(doubt)
    raise UserError(f"{name}: {doubts[0]}.")


def own_shape(record: Record, usual: Shape) -> Shape:
    """Records may differ in their columns: one has a system prompt, the next other names."""
    if tuple(record.fields) == usual.names and usual.fits(record.fields):
        return usual
    filled = tuple(key for key, value in record.fields.items() if value is not None)
    try:
        shape = recognise(filled, usual.source)
    except UnclearShape:
        return usual
    return shape if shape.kind == usual.kind else usual


def _check_filters(head: list[Record], name: str, source: Source) -> None:
    names = list(dict.fromkeys(column for record in head for column in record.fields))
    for setting, paths in (("keep_if", source.keep_if), ("drop_if", source.drop_if or [])):
        missing = [path for path in paths if split_path(names, path)[0] is None]
        if setting == "drop_if" and missing and {*missing} <= {*OPENHERMES_FLAGS}:
            log.info("%s has no column %s, so no row is flagged.", name, " or ".join(missing))
        elif missing:
            raise UserError(f"{name}: {no_such_column(names, missing[0], f'data.{setting}')}.")


def _by_values(shape: Shape, head: list[Record], name: str) -> Shape:
    """Settles what the columns' names leave open, as if `data.columns` had said it."""
    source, found, said = shape.source, candidates(shape.names, shape.source), {}

    def mostly(part: str, test: Callable[[Any], object]) -> bool:
        """Of a column that was recognised, and not named in the settings."""
        values = [value_at(record.fields, found[part][0]) for record in head]
        filled = [value for value in values if value is not None]
        return 2 * sum(map(bool, map(test, filled))) > len(filled)

    def is_open(part: str) -> bool:
        return part in shape.columns and getattr(source.columns, part) is None

    if is_open("label") and source.learn_from != "labels":
        labels = [value_at(record.fields, found["label"][0]) for record in head]
        others = {str(label) for label in labels if label not in (None, "") and not is_label(label)}
        is_plain = mostly("label", lambda label: isinstance(label, bool))
        said |= {} if is_plain or (not others and mostly("label", is_label)) else {"label": ""}
    if is_open("reasoning") and mostly("reasoning", lambda value: not isinstance(value, str)):
        log.warning(
            "%s: the column %s is not text, and is not learnt.", name, found["reasoning"][0]
        )
        said["reasoning"] = ""
    if is_open("text") and mostly("text", lambda text: isinstance(text, str) and turns_in(text)):
        log.warning(
            "%s holds chats with a template applied, which are read as turns. "
            "data.columns: {text: %s} learns them as plain text.",
            *(name, found["text"][0]),
        )
        said["messages"] = found["text"][0]
    if found["rejected"] and shape.kind == "chat" and "rejected" not in shape.columns:
        if "messages" in shape.columns and mostly("messages", lambda turns: _asks(turns, source)):
            said["rejected"] = found["rejected"][0]
        elif source.learn_from is None:
            log.warning(
                "%s is learnt as %s, and its column %s is not used. To learn from pairs, set "
                "train.objective: dpo, or data.learn_from: pairs.",
                *(name, shape, found["rejected"][0]),
            )
    columns = source.columns.model_copy(update=said)
    return recognise(shape.names, source.model_copy(update={"columns": columns}))


def _asks(turns: Any, source: Source) -> bool:
    """Whether a chat ends before its answer."""
    try:
        return read_turns(turns, source.roles)[-1]["role"] != "assistant"
    except RowError:
        return False
