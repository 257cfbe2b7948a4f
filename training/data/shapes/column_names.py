"""Infers a shape from the column names, or says which setting would resolve it."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from ...errors import did_you_mean
from ...settings.data import ChatFormat, Source
from ..sources.records import RowError
from .advice import listed, naming
from .fields import find_column, placeholders, plain_name, split_path
from .images import image_column
from .quizzes import option_columns
from .shape import CLASSIFICATION, IMAGE_CLASSIFICATION, Shape
from .turns import PROMPTS_ALONE

USUAL_NAMES = {
    "messages": "messages conversations conversation chat dialog dialogue turns",
    "prompt": "prompt question instruction query request problem input inputs user human q",
    "completion": "completion acceptedcompletion response reponse answer output outputs solution "
    "target targets reply assistant a",
    "text": "text content document body",
    "system": "system systemprompt",
    "context": "input context",
    "tools": "tools functions",
    "history": "history",
    "reasoning": "reasoning reasoningcontent thinking thought thoughts cot complexcot "
    "chainofthought",
    "chosen": "chosen chosenresponse responsechosen chosenanswer chosencompletion chosenmessages "
    "chosenoutput preferred preferredoutput preferredresponse accepted goodanswer goodresponse",
    "rejected": "rejected rejectedresponse responserejected rejectedanswer rejectedcompletion "
    "rejectedmessages rejectedoutput reject dispreferred dispreferredresponse nonpreferredoutput "
    "badanswer badresponse",
    "label": "label ktotag isgood desirable thumbsup",
}
# These stand in where no column has one of the usual names.
CLASSIFIED = "sentence review message tweet comment utterance ticket email sms"
_LABEL_NAMES = "labeltext labelname"
CLASSES = "class category intent sentiment emotion labels"
_ANSWER_KEYS = "correct correctanswer correctoption answerkey key gold groundtruth label"

_CHAT_COLUMNS = {"role", "from", "speaker", "prompt", "question", "instruction"}
_ASKING = ("prompt", "context", "system", "history", "tools")
OPENHERMES_FLAGS = ("bad_entry", "bad_prompt_detected", "bad_response_detected")
CAPTIONS = "image and caption"
INSTRUCTIONS = {IMAGE_CLASSIFICATION: "Classify this image.", CAPTIONS: "Describe this image."}
_CAPTION_NAMES = "caption text description transcription groundtruth"

Found = dict[str, list[str]]
"""The columns that could hold each part of a row."""


class UnclearShape(RowError):
    """The columns do not say what to learn."""


def recognise(names: tuple[str, ...], source: Source) -> Shape:
    """The shape that the settings give, or that these column names leave no doubt about."""
    image = image_column(names, source)
    shape = (image and _without_prompt(names, image, source)) or _by_names(names, source)
    shape = replace(shape, image=image) if image and shape.kind == "chat" else shape
    needed = {"pairs": {"chosen"}, "labels": {"chosen", "label"}}.get(source.learn_from or "")
    if needed and not needed & shape.columns.keys():
        parts = ("label",) if "label" in needed else ("chosen", "rejected")
        if not {"messages", "completion"} & shape.columns.keys() or shape.name == CLASSIFICATION:
            parts = ("prompt", *["completion"] * ("label" in needed), *parts)
        raise UnclearShape(
            f"the objective, or data.learn_from, needs {source.learn_from}, and the columns are "
            f"{listed(names)}. Set {naming(source, **dict.fromkeys(parts, 'COLUMN'))}, or remove "
            f"that setting to learn the file as {shape}"
        )
    return shape


def candidates(names: Sequence[str], source: Source) -> Found:
    given = source.columns.model_dump(exclude_none=True)
    free = free_columns(names, source)
    options = option_columns(free)
    free = [name for name in free if name not in options]
    found = {part: named(free, usual) for part, usual in USUAL_NAMES.items()}
    found["context"] = found["context"] or named(free, "passage")
    if options:
        found["completion"] = found["completion"] or named(free, _ANSWER_KEYS)
        found["label"] = [name for name in found["label"] if name not in found["completion"]]
    found |= {part: [path] if path else [] for part, path in given.items()}
    if len(found["prompt"]) > 1:  # beside an instruction, `input` is its context
        found["prompt"] = [name for name in found["prompt"] if name not in found["context"]]
    found["context"] = [name for name in found["context"] if name not in found["prompt"]]
    return found | {"options": list(options)}


def named(names: Sequence[str], usual: str) -> list[str]:
    """The columns that have one of these names, however it is spelt."""
    words = usual.split()
    return [name for name in names if plain_name(name) in words]


def may_use(names: Sequence[str], source: Source) -> set[str]:
    """The columns that a row could be made from, or filtered by."""
    if source.learn_from == "prompts":  # a reward may read any
        return set(names)
    paths = [*_paths(source), *source.keep_if, *(source.drop_if or ()), *named(names, CLASSIFIED)]
    paths += chain.from_iterable(candidates(names, source).values())
    paths += filter(None, [image_column(names, source)])
    return {column for path in paths if (column := split_path(names, path)[0])}


def names_columns(names: Sequence[str], source: Source) -> bool:
    """Whether a table's row is its header. Positions fit any row, so they prove nothing."""
    paths = _paths(source)
    if any(path.isdecimal() for path in paths):
        source = Source(source=source.source)
    try:
        recognise(tuple(names), source)
    except UnclearShape:
        return False
    return True


def no_such_column(names: Sequence[str], path: str, setting: str) -> str:
    hint = did_you_mean(path, names).rstrip("?")
    return f"{setting} names {path!r}, but the columns are {listed(names)}" + (
        f" ({hint.strip()}?)" if hint else ""
    )


def is_identifier(name: str) -> bool:
    """Whether a column only numbers the rows. A table's unnamed column has its position."""
    is_id = re.search(r"(^|[\W_])(id|ID|Id)$|[a-z](Id|ID)$", name)
    return bool(is_id or re.fullmatch(r"idx|index|uuid|uid|(unnamed)?\d+", plain_name(name)))


def free_columns(names: Sequence[str], source: Source) -> list[str]:
    """The columns to which the settings give no part."""
    taken = {split_path(names, path)[0] for path in (*_paths(source), *source.ignore_columns)}
    return [name for name in names if name not in taken]


def _by_names(names: tuple[str, ...], source: Source) -> Shape:
    found = candidates(names, source)
    given = {part for part, path in source.columns if path}

    def columns(*parts: str) -> dict[str, str]:
        return {part: found[part][0] for part in parts if found.get(part)}

    _require(names, [path for _, path in source.columns if path], "data.columns")
    if source.format is not None:
        return _format_shape(names, source, source.format, columns("label"))
    if source.learn_from == "prompts":
        return _prompt_shape(names, found, source)
    if "text" in given and "label" not in given:
        return Shape("plain text", "text", columns("text"), source, names)
    names_sides = bool(given & {"prompt", "text"} or ("completion" in given and found["prompt"]))
    has_turns = len(found["messages"]) == 1 and not names_sides
    has_answer = len(found["prompt"]) == len(found["completion"]) == 1 and len(found["context"]) < 2
    if found["rejected"] and _holds_pairs(found, source, has_turns or has_answer):
        found["chosen"] = found["chosen"] or named(found["completion"], "completion response")
        if has_turns and not found["chosen"]:  # ms-swift's: the chat ends with the better answer
            found["chosen"], found["messages"] = found["messages"], []
        found["chosen"] = found["chosen"] or found["completion"]
        parts = ("messages", "system", "tools") if has_turns else _ASKING
        if found["chosen"] and (has_turns or len(found["prompt"]) < 2):
            sides = columns(*parts, "chosen", "rejected")
            options = () if has_turns else tuple(found["options"])
            return Shape("pairs", "chat", sides, source, names, options=options)
    if has_turns:
        name = "ShareGPT" if plain_name(found["messages"][0]) == "conversations" else "messages"
        parts = ("messages", *given & {"completion"}, "reasoning", "system", "tools", "label")
        return Shape(name, "chat", columns(*parts), source, names)
    if has_answer:
        parts = (*_ASKING[:2], "completion", "reasoning", *_ASKING[2:], "label")
        return _exchange_shape(names, columns(*parts), tuple(found["options"]), source)
    if labelled := _text_and_label(names, found, source):
        return Shape(CLASSIFICATION, "chat", labelled | columns("context", "system"), source, names)
    is_chat = given & {"prompt", "completion"} or set(map(plain_name, names)) & _CHAT_COLUMNS
    if len(found["text"]) == 1 and not (is_chat or found["completion"]):
        return Shape("plain text", "text", columns("text"), source, names)
    raise UnclearShape(_columns_advice(names, found, source))


def _without_prompt(names: tuple[str, ...], image: str, source: Source) -> Shape | None:
    """An image beside its label or its caption, and no text that asks anything."""
    found, free = candidates(names, source), free_columns(names, source)
    asks = found["messages"] or found["prompt"] or found["rejected"] or named(free, CLASSIFIED)
    if asks or source.format is not None or source.columns.text or source.learn_from == "prompts":
        return None
    labels = found["label"] if source.columns.label else named(free, _LABEL_NAMES)
    labels = labels or found["label"] or named(free, CLASSES)
    if labels and found["text"] and not source.columns.completion:  # the text is classified too
        return None
    captions = found["completion"] or ([] if labels else named(free, _CAPTION_NAMES))
    if len(answers := captions or labels) != 1:
        return None
    _require(names, [image, *answers], "data.columns")
    name, columns = CAPTIONS if captions else IMAGE_CLASSIFICATION, {"image": image}
    columns["completion"] = answers[0]
    return Shape(name, "chat", columns, source, names, instruction=INSTRUCTIONS[name])


def _holds_pairs(found: Found, source: Source, has_own_answer: bool) -> bool:
    """With no chosen column, the row's own answer is the better one. With one, it is a third."""
    is_asked = source.columns.chosen or source.columns.rejected
    if is_asked or source.learn_from in ("pairs", "labels") or not has_own_answer:
        return True
    return source.learn_from is None and not found["chosen"]


def _text_and_label(names: Sequence[str], found: Found, source: Source) -> dict[str, str]:
    """The text as the prompt, and its class as the answer."""
    free = free_columns(names, source)
    texts = found["prompt"] or found["text"] or named(free, CLASSIFIED)
    texts = found["text"] if source.columns.text else texts
    labels = found["label"]
    if source.columns.label is None:
        labels = named(free, _LABEL_NAMES) or labels
        others = [name for name in free if name not in texts and not is_identifier(name)]
        is_filtered = {find_column(names, name) for name in source.keep_if} & {*others}
        if not (labels or found["prompt"] or is_filtered) and len(others) == 1:
            labels = named(others, CLASSES)  # beside more columns, it may only describe a corpus
    if found["completion"] or found["options"] or not len(texts) == len(labels) == 1:
        return {}
    return {"prompt": texts[0], "completion": labels[0]}


def _prompt_shape(names: tuple[str, ...], found: Found, source: Source) -> Shape:
    """Other columns go to the rewards, so an ambiguous answer only leaves the row without one."""
    if not found["completion"] and source.columns.completion is None:
        free = free_columns(names, source)
        of_verl = [f"{name}.ground_truth" for name in named(free, "rewardmodel")]
        found["completion"] = named(free, "groundtruth") or of_verl
    sure = {part: columns[0] for part, columns in found.items() if len(columns) == 1}
    if not found["prompt"] and not found["messages"] and "text" in sure:
        sure["prompt"] = sure["text"]
    if "messages" in sure and not source.columns.prompt:
        parts = ["messages"]
    elif "prompt" in sure:
        parts = ["prompt", "context", "history"]
    elif {"chosen", "rejected"} <= sure.keys() and not found["prompt"]:
        parts = []
    else:
        raise UnclearShape(
            f"cannot tell the prompt among the columns {listed(names)}. Set "
            f"{naming(source, prompt='COLUMN')}, or data.format to combine columns"
        )
    is_pair = {"chosen", "rejected"} <= sure.keys()
    parts += [*(("chosen", "rejected") if is_pair else ("completion", "label")), "system", "tools"]
    columns = {part: sure[part] for part in parts if part in sure}
    options = tuple(found["options"]) if "prompt" in columns else ()
    return Shape("prompts", "chat", columns, source, names, options=options)


def _paths(source: Source) -> list[str]:
    if isinstance(source.format, ChatFormat):
        return placeholders(" ".join(source.format.model_dump(exclude_none=True).values()))
    if source.format is not None:
        return placeholders(source.format)
    return [path for _, path in source.columns if path]


def _format_shape(
    names: tuple[str, ...], source: Source, format: str | ChatFormat, label: dict[str, str]
) -> Shape:
    paths = _paths(source)
    if not paths:
        raise UnclearShape("data.format names no column, as {text} would")
    _require(names, paths, "data.format")
    kind = "text" if isinstance(format, str) and source.learn_from != "prompts" else "chat"
    columns = {f"{{{path}}}": path for path in paths} | (label if kind == "chat" else {})
    return Shape(f"formatted {kind}", kind, columns, source, names)


def _exchange_shape(
    names: tuple[str, ...], columns: dict[str, str], options: tuple[str, ...], source: Source
) -> Shape:
    if plain_name(columns["completion"]) == "acceptedcompletion":
        is_overruled = source.drop_if == [] or {*(source.drop_if or ())} & {*OPENHERMES_FLAGS}
        flags = tuple(f for f in OPENHERMES_FLAGS if find_column(names, f) and not is_overruled)
        return Shape("openhermes-fr", "chat", columns, source, names, flags)
    name = "Alpaca" if plain_name(columns["prompt"]) == "instruction" else "prompt and completion"
    return Shape("quiz" if options else name, "chat", columns, source, names, options=options)


def _require(names: Sequence[str], paths: list[str], setting: str) -> None:
    for path in paths:
        if split_path(names, path)[0] is None:
            raise UnclearShape(no_such_column(names, path, setting))


def _columns_advice(names: Sequence[str], found: Found, source: Source) -> str:
    if any(len(name) > 60 for name in names):
        return (
            "the first row looks like data, not a header. Name the columns by position, as in "
            "data.columns: {prompt: 1, completion: 2}"
        )
    prompts = found["prompt"] or found["text"]
    answers = found["completion"] or _likely_answers(names, found)
    parts = {"prompt": prompts, "completion": answers}
    parts |= {"context": found["context"]} if len(found["context"]) > 1 else {}
    guesses = {part: columns[0] if columns else "COLUMN" for part, columns in parts.items()}
    return (
        f"cannot tell what to learn from the columns {listed(names)}. Set "
        f"{naming(source, **guesses)} for chats, "
        "data.columns: {text: COLUMN, label: COLUMN} for a classifier, "
        "data.columns: {text: COLUMN} for plain text, or data.format to combine columns. "
        "Without a header, the columns are 1, 2 and so on"
        + f"; {PROMPTS_ALONE}"
        * bool(found["prompt"] and not found["completion"])
    )


def _likely_answers(names: Sequence[str], found: Found) -> list[str]:
    """Never a wrong answer, nor one of several to choose from: advice gets followed."""
    unlikely = re.compile(r"incorrect|wrong|bad|false|reject|(answer|response)(s|[a-z]|\d+)$|id$")
    return [
        name
        for name in names
        if re.search("answer|respon", plain_name(name))
        and not unlikely.search(plain_name(name))
        and name not in found["options"]
    ]
