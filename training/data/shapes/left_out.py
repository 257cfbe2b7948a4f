"""Asks about a column that a shape leaves out, and that looks like part of the task."""

import re
from contextlib import suppress
from typing import Any

from ...settings.data import Source
from ..sources.records import RawRecord, RowError
from .advice import ignoring, listed, naming, setting
from .column_names import (
    CLASSES,
    CLASSIFIED,
    USUAL_NAMES,
    UnclearShape,
    candidates,
    is_identifier,
    named,
)
from .fields import find_column, is_blank, plain_name
from .labels import is_verdict, label_of
from .quizzes import option_columns
from .shape import CLASSIFICATION, Shape

_MEDIA = "image images img imagepath imageurl picture audio audios video videos"
_INPUTS = (
    "input context contexts passage passages paragraph paragraphs article document documents text "
    "story background evidence schema table tables"
)
_ALSO_CLASSIFIED = f"title subject headline body content textpair text2 sentence2 {CLASSIFIED}"
_EXPLANATIONS = f"rationale explanation {USUAL_NAMES['reasoning']}"
_RATINGS = "rating stars feedback thumbs vote verdict judgement judgment preference reward"
_GOOD_IF_TRUE = re.compile(
    r"lab(el|le)|score|quality|correct|good|^(is)?ok$|accept|approv|like|helpful|pass|thumb|desir"
)
_BAD_IF_TRUE = re.compile("reject|^(is)?bad$|wrong|incorrect|dislike|unhelpful|undesir|thumbsdown")
_OUTPUTS = f"summary highlights translation rating stars {CLASSES} {USUAL_NAMES['label']}"
_DOCUMENT_METADATA = (
    "source url domain lang language date year timestamp meta metadata title author file filename "
    "path split subset license type"
)


def refuse_leaving_out_the_task(shape: Shape, head: list[RawRecord], given: Source) -> None:
    """`given` is the source as the user wrote it. What its settings decide is not asked again."""
    names = shape.names
    declined = " ".join(USUAL_NAMES[part] for part, column in given.columns if column == "")
    decided = {find_column(names, name) for name in given.ignore_columns}
    decided |= {*named(names, declined)}
    if given.learn_from == "answers" and (found := candidates(names, given))["chosen"]:
        decided |= {*found["chosen"], *found["rejected"]} if found["rejected"] else set()
    left = [name for name in shape.left_out(names) if name not in decided]
    values = {name: [record.fields.get(name) for record in head] for name in left}
    columns = {name: [v for v in values[name] if not is_blank(v)] for name in left}
    if shape.kind == "text":
        if given.format is None and not given.columns.text and given.columns.label is None:
            _ask_about_outputs(shape, columns, given)
        return
    if "chosen" not in shape.columns and shape.name not in ("prompts", CLASSIFICATION):
        _ask_about_judgements(shape, columns, given)
    if given.format is not None:
        return
    if given.columns.prompt and given.columns.completion:  # a quiz is no use without its options
        columns = {name: filled for name, filled in columns.items() if _are_options(filled)}
    for name in named(list(columns), _MEDIA):
        if columns[name] or all(value is None for value in values[name]):  # bytes are not read
            raise UnclearShape(
                f"the column {name!r} looks like part of the task, and cannot be learnt as it is. "
                f"To learn the rows without it, set {ignoring(given, name)}"
            )
    if shape.name != "prompts":
        _ask_about_text(shape, columns, head, given)


def _ask_about_outputs(shape: Shape, columns: dict[str, list[Any]], given: Source) -> None:
    """Beside a text: what a model is to make of it."""
    filled = [name for name, values in columns.items() if values]
    outputs = named(filled, _OUTPUTS)
    unknown = [n for n in filled if not (is_identifier(n) or named([n], _DOCUMENT_METADATA))]
    outputs += [name for name in unknown if named(re.split(r"[\W_]+", name), _OUTPUTS)]
    outputs += [name for name in unknown if {*map(label_of, columns[name])} == {True, False}]
    if not outputs and len(unknown) == 1:
        values = columns[unknown[0]]
        outputs = unknown if 2 <= len({*map(str, values)}) <= max(2, len(values) / 2) else []
    if outputs:
        text = shape.columns["text"]
        raise UnclearShape(
            f"the column {outputs[0]!r} looks like the answer to {text!r}. To learn it, set "
            f"{naming(given, prompt=text, completion=outputs[0])}. To learn the text alone, set "
            f"{naming(given, text=text)}"
        )


def _ask_about_judgements(shape: Shape, columns: dict[str, list[Any]], given: Source) -> None:
    """Beside an answer: whether it is a good one."""
    for name, values in columns.items():
        kinds = sorted({str(value).strip() for value in values})
        are_labels = 2 * sum(label_of(value) is not None for value in values) > len(values)
        are_verdicts = 2 * sum(map(is_verdict, values)) > len(values)
        is_rating = bool(named([name], _RATINGS))
        if are_labels and _BAD_IF_TRUE.search(plain_name(name)):
            dropping = setting("drop_if", [*(given.drop_if or ()), name])
            use = f"To leave out the rows that it marks, set {dropping}"
        elif "label" in shape.columns:
            continue
        elif are_verdicts or (are_labels and (is_rating or _GOOD_IF_TRUE.search(plain_name(name)))):
            use = f"To learn from the good and the bad, set {naming(given, label=name)}"
        elif len(kinds) > 1 and is_rating:
            use = f"To learn only the good ones, set {setting('keep_if', {name: ['VALUE']})}"
        else:
            continue
        raise UnclearShape(
            f"the column {name!r} ({listed(kinds[:8])}) looks like a judgement of the answers. "
            f"{use}. To learn every answer, set {ignoring(given, name)}"
        )


def _ask_about_text(
    shape: Shape, columns: dict[str, list[Any]], head: list[RawRecord], given: Source
) -> None:
    """What a prompt may need in order to be answered, and what leads up to its answer."""
    texts = [name for name, values in columns.items() if any(map(_is_wordy, values))]
    if shape.name == "Alpaca":  # its `text` is the whole row again, inside a template
        texts = [name for name in texts if name != "text"]
    inputs = named(texts, _INPUTS + f" {_ALSO_CLASSIFIED}" * (shape.name == CLASSIFICATION))
    inputs += [*option_columns(texts)[:1], *(name for name in texts if _are_options(columns[name]))]
    explanations = named(texts, _EXPLANATIONS) if "completion" in shape.columns else []
    for name in (*inputs, *explanations):
        if 2 * sum(_repeats_the_row(shape, record, name) for record in head) > len(head):
            continue
        part = "context" if name in inputs else "reasoning"
        is_text = all(isinstance(value, str) for value in columns[name])
        if is_text and "prompt" in shape.columns and part not in shape.columns:
            use = f"To learn with it, set {naming(given, **{part: name})}"
        elif {"prompt", "completion"} <= shape.columns.keys() and not shape.options:
            use = f"To learn with it, set {_format_with(shape, name, part)}"
            use += " in place of data.columns" * bool(given.columns.model_fields_set)
        else:
            use = "To learn with it, write it into the turns"
        raise UnclearShape(
            f"the column {name!r} looks like part of the task. {use}. To learn without it, set "
            f"{ignoring(given, name)}"
        )


def _format_with(shape: Shape, name: str, part: str) -> str:
    def joined(*columns: str | None) -> str:
        return "\n\n".join(f"{{{column}}}" for column in columns if column)

    column, is_input = shape.columns.get, part == "context"
    chat = {
        "prompt": joined(column("prompt"), column("context"), name if is_input else None),
        "completion": joined(column("reasoning"), None if is_input else name, column("completion")),
        "system": joined(column("system")),
    }
    return setting("format", {key: text for key, text in chat.items() if text})


def _are_options(values: list[Any]) -> bool:
    keys = (
        {*map(str.lower, map(str, value))} if isinstance(value, dict) else () for value in values
    )
    return any("a" in own and "b" in own for own in keys)


def _is_wordy(value: Any) -> bool:
    return isinstance(value, list | dict) or (isinstance(value, str) and label_of(value) is None)


def _repeats_the_row(shape: Shape, record: RawRecord, name: str) -> bool:
    """Whether the column stands in the row's turns already, or is those turns written out."""
    value = record.fields.get(name)
    with suppress(RowError):
        row = shape.row(record.fields, record.where)
        turns = [turn["content"].strip() for turn in row.messages if turn["role"] != "system"]
        whole = "\n".join(
            turn["content"] + turn.get("reasoning_content", "") for turn in row.messages
        )
        parts = [str(part).strip() for part in (value if isinstance(value, list) else [value])]
        lines = (line for turn in turns for line in turn.splitlines())
        return all(part in whole for part in parts) or all(line in str(value) for line in lines)
    return False
