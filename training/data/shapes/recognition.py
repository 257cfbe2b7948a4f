"""Infers a file's shape from the column names and values of its first records."""

import logging
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ...errors import UserError
from ...settings.data import Source
from ..sources.records import RawRecord, RowError
from .advice import ignoring, listed, naming, setting
from .column_names import (
    OPENHERMES_FLAGS,
    UnclearShape,
    candidates,
    named,
    no_such_column,
    recognise,
)
from .fields import find_column, is_blank, plain_name, split_path, value_at
from .images import with_markers
from .labels import label_of, usual_classes
from .left_out import refuse_leaving_out_the_task
from .quizzes import options_of
from .shape import CLASSIFICATION, Shape
from .transcripts import turns_in
from .turns import read_turns

log = logging.getLogger(__name__)

_TYPO_RATIO = 4  # a value this many times rarer than its rival counts as a typo


def usual_shape(head: list[RawRecord], name: str, source: Source) -> Shape:
    """The shape of most of the first records, so that one odd row is a bad row and no more."""
    _check_named_columns(head, name, source)
    errors = []
    for columns, _ in Counter(tuple(record.fields) for record in head).most_common():
        try:
            by_names = recognise(columns, source)
        except UnclearShape as error:
            errors.append(error)
            continue
        try:
            shape = _ByValues(by_names, head, name).settled()
            refuse_leaving_out_the_task(shape, head, source)
        except UnclearShape as error:
            raise UserError(f"{name}: {error}.") from None
        return shape
    raise UserError(f"{name}: {errors[0]}.")


def own_shape(record: RawRecord, usual: Shape) -> Shape:
    """Records may differ in their columns: one has a system prompt, the next other names."""
    if tuple(record.fields) == usual.names and usual.fits(record.fields):
        return usual
    filled = tuple(key for key, value in record.fields.items() if value is not None)
    try:
        shape = recognise(filled, usual.source)
    except UnclearShape:
        return usual
    lacks_label = "label" in usual.columns and "label" not in shape.columns
    lacks_answer = shape.name == CLASSIFICATION != usual.name
    lacks_image_or_prompt = shape.instruction != usual.instruction
    if shape.kind != usual.kind or lacks_label or lacks_answer or lacks_image_or_prompt:
        return replace(usual, image=shape.image) if shape.image and not usual.image else usual
    image = shape.image or usual.image
    return replace(shape, first_option=usual.first_option, classes=usual.classes, image=image)


class LateColumns:
    """Asks about a left-out column that was empty in the first records, once one fills it."""

    def __init__(self, head: list[RawRecord], source: Source) -> None:
        self._source = source
        self._met = {name for one in head for name, v in one.fields.items() if not is_blank(v)}

    def check(self, record: RawRecord, usual: Shape, left_out: list[str]) -> None:
        new = {n for n in left_out if n not in self._met and not is_blank(record.fields[n])}
        if not new:
            return
        self._met |= new
        names = tuple(name for name in record.fields if name in new or name not in left_out)
        try:
            shape = replace(own_shape(record, usual), names=names)
            refuse_leaving_out_the_task(shape, [record], self._source)
        except UnclearShape as error:
            raise UserError(f"{record.where}: {error}.") from None


def _check_named_columns(head: list[RawRecord], name: str, source: Source) -> None:
    names = list(dict.fromkeys(column for record in head for column in record.fields))
    for key, paths in (("keep_if", source.keep_if), ("drop_if", source.drop_if or [])):
        missing = [path for path in paths if split_path(names, path)[0] is None]
        if key == "drop_if" and missing and {*missing} <= {*OPENHERMES_FLAGS}:
            log.info("%s has no column %s, so no row is flagged.", name, " or ".join(missing))
        elif missing:
            raise UserError(f"{name}: {no_such_column(names, missing[0], f'data.{key}')}.")


class _ByValues:
    """Resolves what the column names leave open, as if `data.columns` had been set."""

    def __init__(self, shape: Shape, head: list[RawRecord], name: str) -> None:
        self._shape, self._head, self._name = shape, head, name
        self._given = shape.source

    def settled(self) -> Shape:
        self._transcripts()
        self._pairs()
        self._answer_beside_turns()
        self._labels()
        if self._is_open("reasoning") and not self._mostly("reasoning", _is_text, if_none=True):
            self._assign(reasoning="")
        if self._shape.is_classification:
            column = self._shape.columns["completion"]
            labels = (value_at(record.fields, column) for record in self._head)
            return replace(self._shape, classes=usual_classes(labels, _TYPO_RATIO))
        if not self._shape.options:
            if self._given.first_option is not None:
                raise UnclearShape("it is not read as a quiz, so remove data.first_option")
            return self._shape
        return replace(self._shape, first_option=_first_option(self._shape, self._head))

    def _transcripts(self) -> None:
        texts = self._found("text")
        is_read = texts and texts[0] in map(self._shape.columns.get, ("text", "prompt"))
        if not is_read or self._given.columns.text or self._given.learn_from == "prompts":
            return
        if self._mostly("text", lambda text: _is_text(text) and turns_in(text)):
            log.warning(
                "%s holds chats with a template applied, which are read as turns. "
                "%s learns them as plain text.",
                *(self._name, naming(self._given, text=texts[0])),
            )
            self._assign(messages=texts[0])

    def _pairs(self) -> None:
        shape, rejected = self._shape, self._found("rejected")
        if shape.kind == "text" or self._given.format or self._given.columns.rejected is not None:
            return
        if not rejected:
            answers = self._values("completion") if shape.name == "Alpaca" else []
            if answers and all(map(_is_two_texts, answers)):  # LLaMA-Factory's first form
                column = shape.columns["completion"]
                self._assign(chosen=f"{column}.0", rejected=f"{column}.1")
        elif not self._found("chosen") and self._is_no_answer(rejected[0]):
            self._assign(rejected="")
        elif "rejected" in shape.columns or self._given.learn_from == "prompts":
            return
        elif "messages" in shape.columns and self._mostly("messages", self._asks):
            self._assign(rejected=rejected[0])
        elif self._given.learn_from is None:
            raise UnclearShape(
                f"it holds both answers, as {shape}, and pairs, with {listed(rejected)}. Set "
                "data.learn_from: pairs to learn from the pairs, or data.learn_from: answers"
            )

    def _is_no_answer(self, rejected: str) -> bool:
        """Whether the column is empty, or only says that the row's answer was rejected."""
        if plain_name(rejected) not in ("rejected", "reject") or not self._values("rejected"):
            return not self._values("rejected")
        return self._mostly("rejected", _is_label) and not self._mostly("completion", _is_label)

    def _answer_beside_turns(self) -> None:
        """A prompt that is not answered has its answer, or its class, in a column."""
        columns, is_prompt = self._shape.columns, self._given.learn_from == "prompts"
        if columns.keys() & {"completion", "chosen"} or self._given.columns.completion is not None:
            return
        if "messages" in columns:
            is_unanswered = self._mostly("messages", self._asks)
        else:
            is_unanswered = is_prompt and not self._given.format
        answers = self._found("completion") or self._found("label")
        if not is_prompt:  # a `solution` or a `target` may be for a reward, which was forgotten
            answers = named(answers, "completion response label")
        if is_unanswered and len(answers) == 1 and not self._given.columns.label:
            self._assign(completion=answers[0])

    def _labels(self) -> None:
        """A few odd values are bad rows. More mean that the column is of another kind."""
        given = self._given
        if "label" not in self._shape.columns or given.label_values:
            return
        values = sorted({str(value).strip() for value in self._values("label")})
        has_three_levels = {"0", "-1"} <= {value.removesuffix(".0") for value in values}
        if self._mostly("label", _is_label) and not has_three_levels:
            return
        column = self._shape.columns["label"]
        is_a_filter = column in {find_column(self._shape.names, name) for name in given.keep_if}
        if not given.columns.label and (is_a_filter or given.learn_from == "prompts"):
            self._assign(label="")
            return
        words = setting("label_values", {"good": ["VALUE"], "bad": ["VALUE"]})
        unrelated = "remove it from data.columns and " * bool(given.columns.label)
        raise UnclearShape(
            f"the column {column!r} holds {listed(values) or 'nothing in the first rows'}. If "
            f"it says which answers are good, set {words}. If it does not, {unrelated}set "
            f"{ignoring(given, column)}, and every answer is learnt"
        )

    def _assign(self, **columns: str) -> None:
        source = self._shape.source
        assigned = source.columns.model_copy(update=columns)
        self._shape = recognise(self._shape.names, source.model_copy(update={"columns": assigned}))

    def _found(self, part: str) -> list[str]:
        return candidates(self._shape.names, self._shape.source)[part]

    def _is_open(self, part: str) -> bool:
        return part in self._shape.columns and getattr(self._given.columns, part) is None

    def _values(self, part: str) -> list[Any]:
        columns = self._found(part)[:1]
        values = (value_at(record.fields, column) for column in columns for record in self._head)
        return [value for value in values if not is_blank(value)]

    def _mostly(self, part: str, test: Callable[[Any], object], if_none: bool = False) -> bool:
        values = self._values(part)
        return 2 * sum(bool(test(value)) for value in values) > len(values) if values else if_none

    def _asks(self, turns: Any) -> bool:
        """Whether a chat ends before its answer."""
        try:
            turns = with_markers(turns, lambda _: "")
            return read_turns(turns, self._given.roles)[-1]["role"] != "assistant"
        except RowError:
            return False


def _first_option(shape: Shape, head: list[RawRecord]) -> int | None:
    """The number that the answers give the first option, or None if they give no numbers."""
    column, quizzes = shape.columns.get("completion", ""), []
    for record in head:
        with suppress(RowError):  # such a row says so itself
            options = [
                text.strip() for text in options_of(record.fields, shape.options, 0).values()
            ]
            quizzes.append((str(value_at(record.fields, column)).strip(), options))
    _refuse_operands(shape, quizzes)
    if shape.source.first_option is not None:
        return shape.source.first_option
    numbered = [(answer, options) for answer, options in quizzes if re.fullmatch(r"\d\d?", answer)]
    if 2 * len(numbered) <= len(quizzes) or all(answer in own for answer, own in numbered):
        return None
    if (own_number := plain_name(shape.options[0])[-1:]) in ("0", "1"):
        return int(own_number)
    # Only counting from 0 has an answer 0, and only counting from 1 has one that is the count.
    from_0 = sum(int(answer) == 0 for answer, _ in numbered)
    from_1 = sum(int(answer) == len(own) for answer, own in numbered)
    if max(from_0, from_1) > _TYPO_RATIO * min(from_0, from_1):
        return int(from_1 > from_0)
    raise UnclearShape(
        f"the answers in {column!r} are numbers, and the first option may be 0 or 1. Set "
        "data.first_option: 0, or data.first_option: 1"
    )


def _refuse_operands(shape: Shape, quizzes: list[tuple[str, list[str]]]) -> None:
    """The columns `a` and `b` may as well hold the numbers of a sum."""
    are_bare = all(len(plain_name(name)) == 1 for name in shape.options)
    are_numbers = all(re.fullmatch(r"-?[\d.]+", text) for _, own in quizzes for text in own)
    naming_one = sum((len(a) == 1 and a.isalpha()) or a in own for a, own in quizzes)
    if are_bare and are_numbers and 2 * naming_one < len(quizzes):
        raise UnclearShape(
            f"the columns {listed(shape.options)} look like a quiz's options, but no answer names "
            f"one. Show them with data.format, or set {ignoring(shape.source, *shape.options)}"
        )


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_label(value: Any) -> bool:
    return label_of(value) is not None


def _is_two_texts(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(map(_is_text, value))
