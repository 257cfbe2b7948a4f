"""Finds a text column and its label column by their values, where the names do not tell."""

import re
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from ...errors import UserError
from ...settings.data import Columns, Source
from ..sources.records import BadRow, RawRecord
from .advice import listed, naming
from .column_names import (
    CLASSES,
    CLASSIFIED,
    USUAL_NAMES,
    UnclearShape,
    is_identifier,
    named,
    recognise,
)
from .fields import find_column, is_blank
from .images import image_column
from .labels import is_short_label
from .transcripts import turns_in

_FIRST_EDITION = 4  # earlier runs learnt some such files as plain text
_SAMPLE_RECORDS = 2_000
# A file that is sorted by label shows its second label late.
_MAX_RECORDS, _MAX_CHARACTERS = 100_000, 32_000_000
_PROVENANCE = (
    "source url domain lang language meta metadata title author file filename path subset license"
)
_BOOKKEEPING = "date year timestamp split"
_LABEL_NAMES = f"{CLASSES} {USUAL_NAMES['label']} target"
_NEARLY_ALL = 0.9
_ROWS_A_LABEL = 10
_PROSE = 0.5  # the share of letters that tells words from dates, amounts and codes
_TEXT_NAMES = f"{USUAL_NAMES['prompt']} {USUAL_NAMES['text']}"
_REFERENCE = re.compile(r"#?([^\W\d_]{1,8}[-_]?)?\d[\d/-]*|[^\s@]+@[^\s@]+")


def without_references(head: list[RawRecord], source: Source) -> Source:
    """`source`, ignoring columns that are named like a text but hold its number or its sender, such
    as `Ticket`, `Question #` and `Email`. By name alone, they would be learnt in place of the text.
    """
    if not head or source.edition < _FIRST_EDITION:
        return source
    names = [name for name in head[0].fields if not find_column(source.ignore_columns, name)]
    values = {
        name: [value for record in head if not is_blank(value := record.fields.get(name))]
        for name in names
    }
    numbered = [name for name in names if name.rstrip().endswith("#")]
    named_like_text = named(names, CLASSIFIED) + named(numbered, _TEXT_NAMES)
    references = [name for name in named_like_text if _holds_references(values[name])]
    others = (values[name] for name in names if name not in references)
    if references and any(_letter_share(v) > _PROSE and not _holds_labels(v) for v in others):
        return source.model_copy(update={"ignore_columns": [*source.ignore_columns, *references]})
    return source


def with_label_columns(
    head: list[RawRecord | BadRow], rest: Iterator[RawRecord | BadRow], name: str, source: Source
) -> Source:
    """`source`, with `columns` set if the file is a text or an image beside a column of few
    distinct values.

    Records that are read from `rest` are appended to `head`.
    """
    first = next((record for record in head if isinstance(record, RawRecord)), None)
    if first is None or not _is_undecided(source):
        return source
    names = tuple(first.fields)
    try:
        shape = recognise(names, source)
    except UnclearShape:
        document = None
    else:
        if shape.kind != "text":
            return source
        document = shape.columns["text"]
    image = image_column(names, source)
    columns = [c for c in _candidates(names, source, is_document=bool(document)) if c != image]
    if len(columns) + bool(image) < 2:
        return source

    values = _sample(head, rest, columns)
    labels = [column for column in columns if _holds_labels(values[column])]
    shares = {c: _letter_share(values[c]) for c in columns if c not in labels}
    texts = [c for c in shares if shares[c] > _PROSE] or [c for c in shares if shares[c]]
    labels = named(labels, _LABEL_NAMES) or labels
    if image and len(labels) == 1 and not texts:
        return source.model_copy(update={"columns": Columns(image=image, label=labels[0])})
    if not (labels and texts) or (document and document not in texts):
        return source
    if document and turns_in(str(values[document][0])):
        return source
    if len(labels) == len(texts) == 1:
        if _lacks_header(texts[0], labels[0], values[labels[0]]):
            return source
        found = source.columns.model_copy(update={"text": texts[0], "label": labels[0]})
        return source.model_copy(update={"columns": found})
    if not document:  # the column names' own error follows
        return source
    raise UserError(
        f"{name}: {listed(labels)} may hold labels for {document!r}. To learn one, set "
        f"{naming(source, text=document, label=labels[0])}. To learn the text alone, set "
        f"{naming(source, text=document)}."
    )


def _is_undecided(source: Source) -> bool:
    return (
        source.edition >= _FIRST_EDITION
        and source.classification is not False
        and source.columns == Columns(image=source.columns.image)
        and source.format is None
        and source.learn_from in (None, "answers")
    )


def _candidates(names: Sequence[str], source: Source, is_document: bool) -> list[str]:
    """None for a corpus: beside a `url` or an `author`, a category only describes a document."""
    decided = (*source.ignore_columns, *source.keep_if, *(source.drop_if or ()))
    skipped = {*(find_column(names, name) for name in decided), *named(names, _BOOKKEEPING)}
    columns = [name for name in names if name not in skipped]
    is_corpus = is_document and named(columns, _PROVENANCE) and not source.classification
    return [] if is_corpus else [name for name in columns if not _is_row_id(name, names)]


def _is_row_id(name: str, names: Sequence[str]) -> bool:
    """Without a header all columns have numbers, and `category_id` numbers no rows."""
    if all(map(str.isdecimal, names)) or named([name[:-2]], _LABEL_NAMES):
        return False
    return is_identifier(name)


def _sample(
    head: list[RawRecord | BadRow], rest: Iterator[RawRecord | BadRow], columns: list[str]
) -> dict[str, list[Any]]:
    """Each column's values that are not blank."""
    values: dict[str, list[Any]] = {column: [] for column in columns}
    constant, characters, position = set(columns), 0, 0
    while position < _MAX_RECORDS and characters < _MAX_CHARACTERS:
        if position == len(head):
            awaits_second_label = len(constant) == len(columns) - 1
            if position >= _SAMPLE_RECORDS and not awaits_second_label:
                break
            if (record := next(rest, None)) is None:
                break
            head.append(record)
        record, position = head[position], position + 1
        characters += len(str(record))
        fields = record.fields if isinstance(record, RawRecord) else {}
        for column in columns:
            if not is_blank(value := fields.get(column)):
                values[column].append(value)
                if value != values[column][0]:
                    constant.discard(column)
    return values


def _holds_labels(values: list[Any]) -> bool:
    if not all(isinstance(value, str | int | float) for value in values):
        return False
    texts = [str(value).strip() for value in values]
    distinct = set(texts)
    if not 2 <= len(distinct) <= len(texts) / 2:
        return False
    if len(distinct) * _ROWS_A_LABEL <= len(texts) and fmean(map(is_short_label, distinct)) >= 0.5:
        return True  # so few values are labels, even if some read like a sentence
    return fmean(map(is_short_label, texts)) >= _NEARLY_ALL


def _holds_references(values: list[Any]) -> bool:
    """Mostly distinct, as the stars in a `review` are not."""
    texts = [str(value).strip() for value in values]
    matches = sum(bool(_REFERENCE.fullmatch(text)) for text in texts)
    return matches >= _NEARLY_ALL * len(texts) and len(set(texts)) > len(texts) / 2


def _letter_share(values: list[Any]) -> float:
    """0 for a constant column, and 1 for structures, which may be part of the task too."""
    if any(isinstance(value, list | dict) for value in values):
        return 1
    texts = {value[:200] for value in values[:_SAMPLE_RECORDS] if isinstance(value, str)}
    shares = [sum(map(str.isalpha, text)) / len(text) for text in texts]
    return fmean(shares) if len(shares) > 1 else 0


def _lacks_header(text: str, label: str, labels: list[Any]) -> bool:
    """Whether the columns' names are really the first row."""
    if text.isdecimal():
        return False
    return label in map(str, labels) or len(text) > 60 or len(text.split()) > 5
