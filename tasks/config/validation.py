"""Converts YAML text to settings. The field's type decides what `no`, `007` and `2e-5` mean."""

import re
from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ...training.errors import UserError, did_you_mean
from ...training.settings.experiment import Experiment
from ...training.settings.hardware import HardwareSettings
from ...training.settings.section import Section
from .document import Node

_INTEGER = re.compile(r"[-+]?\d[\d_]*")
_FLOAT = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?")
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_FOREIGN_NAMES = {  # in transformers, TRL and their like
    "learning_rate": "train.lr",
    "epochs": "train.passes",
    "num_epochs": "train.passes",
    "num_train_epochs": "train.passes",
    "max_steps": "train.steps",
    "warmup_steps": "train.warmup",
    "warmup_ratio": "train.warmup",
    "max_grad_norm": "train.clip",
    "lr_scheduler_type": "train.schedule",
    "lr_scheduler": "train.schedule",
    **dict.fromkeys(("beta1", "beta2", "adam_beta1", "adam_beta2"), "train.betas"),
    "gradient_checkpointing": "hardware.activation_checkpointing",
    "save_steps": "checkpoint.every",
    "save_strategy": "checkpoint.every",
    "save_total_limit": "checkpoint.keep",
    "eval_steps": "validation.every",
    "logging_steps": "tracking.every",
    **dict.fromkeys(("max_seq_length", "sequence_len", "cutoff_len"), "data.max_length"),
    **dict.fromkeys(("dataset", "datasets", "dataset_name"), "data.source"),
    **dict.fromkeys(("base_model", "model_name_or_path"), "model.name"),
}
# Elsewhere these multiply into the batch. Their namesakes in `hardware` only divide it.
_BATCH_FACTOR = re.compile(r".*accum.*|(per_(device|gpu)(_train)?|micro)_batch(_size)?")
_MAX_TYPO_LENGTH = 2  # a key that is longer or shorter by more than this is another word
IMPORT_ADVICE = "`fournee import FILE` converts a whole Axolotl, LLaMA-Factory or TRL recipe."

Keys = tuple[str, ...]


class _UnknownKey(NamedTuple):
    key: str
    entry: Node
    section: Any
    above: Keys


def validate(tree: Node) -> Experiment:
    unknown: list[_UnknownKey] = []
    settings = _read(tree, Experiment, (), unknown)
    if unknown:
        raise UserError(_report(unknown))
    try:
        return Experiment.model_validate(settings)
    except ValidationError as error:
        # A union reports each of its members. The one that got furthest is the one that was meant.
        located = [(_locate(tree, (), details), details) for details in error.errors()]
        first = located[0][0][1]
        rivals = [entry for entry in located if entry[0][1][: len(first)] == first]
        (node, keys), details = max(
            rivals, key=lambda entry: (len(entry[0][1]), not entry[1]["type"].endswith("_type"))
        )
        raise UserError(f"{node.where}: {_explain(details, node, keys)}") from None


def kinds_at(keys: Keys) -> list[Any]:
    """The types that the setting at `keys` takes; none where there is no such setting."""
    kinds: list[Any] = [Experiment]
    for key in keys:
        annotation = _entry_type(kinds, key)
        kinds = [] if annotation is None else list(kinds_of(annotation))
    return kinds


def is_structure(kind: Any) -> bool:
    return kind is Any or is_section(kind) or get_origin(kind) in (list, tuple, dict)


def guess(text: str) -> str | bool | int | float:
    """The value of `text` for a field that takes any type."""
    if text.lower() in _TRUTH:
        return _TRUTH[text.lower()]
    if _INTEGER.fullmatch(text) and len(text) < 100:
        return int(text.replace("_", ""))
    return float(text.replace("_", "")) if _FLOAT.fullmatch(text) else text


def kinds_of(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Annotated:
        yield from kinds_of(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from kinds_of(member)
    else:
        yield annotation


def is_section(kind: Any) -> bool:
    return isinstance(kind, type) and get_origin(kind) is None and issubclass(kind, Section)


def _entry_type(kinds: list[Any], key: str) -> Any:
    """The type of the value under `key`, or None if a section has no such key."""
    for kind in kinds:
        if get_origin(kind) is dict:
            return get_args(kind)[1]
        if is_section(kind):
            return kind.model_fields[key].annotation if key in kind.model_fields else None
    return Any


def _item_type(kinds: list[Any]) -> Any:
    return next((get_args(kind)[0] for kind in kinds if get_origin(kind) in (list, tuple)), Any)


def _read(node: Node, annotation: Any, keys: Keys, unknown: list[_UnknownKey]) -> Any:
    kinds = list(kinds_of(annotation))
    if isinstance(node.value, list):
        item_type = _item_type(kinds)
        return [
            _read(item, item_type, (*keys, str(n)), unknown) for n, item in enumerate(node.value)
        ]
    if all(get_origin(kind) is list or kind is NoneType for kind in kinds) and not node.is_null:
        return [_read(node, _item_type(kinds), keys, unknown)]
    if isinstance(node.value, str):
        return None if node.is_null else _scalar(node.value, node.quoted, kinds)
    section = next(filter(is_section, kinds), None)
    entries = {}
    for key, entry in node.value.items():
        entry_type = _entry_type(kinds, key)
        if entry_type is None:
            unknown.append(_UnknownKey(key, entry, section, keys))
        elif not (entry.is_null and section and NoneType not in kinds_of(entry_type)):
            entries[key] = _read(entry, entry_type, (*keys, key), unknown)
    return entries


def _scalar(text: str, quoted: bool, kinds: list[Any]) -> Any:
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    meant = guess(text)
    if text in choices:
        return text
    if isinstance(meant, bool) and ("on" if meant else "off") in choices:
        return "on" if meant else "off"
    if Any in kinds:
        return text if quoted else meant
    numeric = int in kinds or float in kinds or any(isinstance(choice, int) for choice in choices)
    fits = bool in kinds if isinstance(meant, bool) else numeric
    if str in kinds:  # text stays text, unless the other type spells it the same way
        return meant if fits and not quoted and str(meant).lower() == text.lower() else text
    return meant if fits else text


def _report(unknown: list[_UnknownKey]) -> str:
    lines, unexplained = [], {}
    for key, entry, section, above in unknown:
        hint = _hint(key, entry, section)
        lines.append(f"{entry.where}: {'.'.join((*above, key))} is not a setting.{hint}")
        if not hint:
            unexplained[".".join(above) or "an experiment"] = ", ".join(section.model_fields)
    lines += [f"The settings of {name} are {keys}." for name, keys in unexplained.items()]
    is_foreign = any(
        one.key in _FOREIGN_NAMES or _BATCH_FACTOR.fullmatch(one.key) for one in unknown
    )
    lines += [IMPORT_ADVICE] * (is_foreign or len(unknown) > 2)
    return ("\n" if len(unknown) > 1 else " ").join(lines)


def _hint(key: str, entry: Node, section: Any) -> str:
    """Names a setting only if the key's value would mean the same there."""
    typos = [name for name in section.model_fields if abs(len(name) - len(key)) <= _MAX_TYPO_LENGTH]
    close = did_you_mean(key, typos)
    same_word = [path for path in _paths(Experiment) if path.endswith(f".{key}")]
    if _BATCH_FACTOR.fullmatch(key) and not (close and section is HardwareSettings):
        return " Set train.batch_size to the whole batch: micro-batch x accumulation x GPUs."
    if key in _FOREIGN_NAMES:
        return f" Did you mean {_FOREIGN_NAMES[key]}?"
    if f"{key}s" in section.model_fields:
        return close
    if same_word:
        return f" Did you mean {' or '.join(same_word[:3])}?"
    if ":" in key:
        return " Put a space after the colon."
    if entry.value == "" and not close and "_" not in key:
        return " Inside braces a comma ends a value: quote text, and write 0.5 or [1, 2]."
    if "." in key and key.partition(".")[0] in section.model_fields:
        return " Dots are for --set. Here, write {}: {{{}: ...}}.".format(*key.split(".", 1))
    return close


def _paths(section: Any, prefix: str = "") -> Iterator[str]:
    for key, field in section.model_fields.items():
        yield prefix + key
        for inner in filter(is_section, kinds_of(field.annotation)):
            yield from _paths(inner, f"{prefix}{key}.")


def _locate(node: Node, keys: Keys, details: ErrorDetails) -> tuple[Node, Keys]:
    """The typed value that an error is about. Its path also names members of unions: skip those."""
    for part in details["loc"]:
        if isinstance(node.value, dict) and part in node.value:
            node, keys = node.value[str(part)], (*keys, str(part))
        elif isinstance(node.value, list) and isinstance(part, int) and part < len(node.value):
            node, keys = node.value[part], (*keys, str(part))
    return node, keys


def _explain(details: ErrorDetails, node: Node, keys: Keys) -> str:
    name = ".".join(keys)
    if details["type"] == "missing" and not isinstance(node.value, list):
        last = str(details["loc"][-1])
        missing = name if keys[-1:] == (last,) and node.is_null else ".".join((*keys, last))
        return f"{missing} is missing. Add it."
    problem = details["msg"].removeprefix("Value error, ").rstrip(".")
    if details["type"] == "model_type":
        example = next(iter(next(filter(is_section, kinds_at(keys)), Experiment).model_fields))
        problem = f"it should be a group of settings, such as {{{example}: ...}}"
    elif details["type"] in ("missing", "tuple_type"):
        problem = "it should be a pair, such as [0.9, 0.95]"
    problem = re.sub(r"^(Input|String)", "it", problem).partition(", unable to")[0]
    if not isinstance(node.value, str):
        return f"{name}: {problem}." if name else f"{problem}."
    return f"{name} is {node.value[:80]!r}: {problem}.{_advise(details, node.value, keys)}"


def _advise(details: ErrorDetails, text: str, keys: Keys) -> str:
    section = next(filter(is_section, kinds_at(keys[:-1])), None)
    if details["type"] == "string_pattern_mismatch" and section:
        return f" The setting is: {section.model_fields[keys[-1]].description}"
    if details["type"] == "float_parsing" and re.fullmatch(r"\d+(\.\d+)? ?%", text):
        return f" Write the share as {float(text.rstrip(' %')) / 100:g}."
    choices = re.findall(r"'([^']*)'", str(details.get("ctx", {}).get("expected", "")))
    if not choices and text.lower() in ("auto", "default", "none"):
        return " For the default, leave it out or write null."
    return did_you_mean(text.lower(), choices)
