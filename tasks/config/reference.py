"""docs/settings.md, from the declarations. `python -m fournee.tasks.config.reference` writes it
and the JSON Schema, from the root of the checkout."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from ...training.settings.data import Reading, Source
from ...training.settings.experiment import Experiment
from ...training.settings.section import Section
from .schema import SCHEMA_FILE, schema_text
from .validation import is_section, kinds_of

REFERENCE_FILE = "docs/settings.md"
_INTRODUCTION = """\
# Settings

Every key of an experiment or preset in params.yaml. [pipeline.md](pipeline.md) explains the file,
`extends` and `--set`. A change reruns the stages that are named for its group or key. Later stages
run only if their input then differs.

This page and `params.schema.json` are generated: edit `training/settings/`, and run
`python -m fournee.tasks.config.reference`.
"""
_TYPE_NAMES = {str: "text", int: "integer", float: "number", bool: "yes or no", Any: "anything"}
_LIMITS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def reference_text() -> str:
    pages = _sections(Experiment, "", None, {})
    return "\n".join([_INTRODUCTION, *pages])


def _sections(
    section: type[Section], path: str, stages: tuple[str, ...] | None, seen: dict[type, str]
) -> Iterator[str]:
    """A table for `section`, then one for each group of settings in it."""
    if section in seen:
        yield f"## {path}\n\nThe same keys as `{seen[section]}`.\n"
        return
    fields, about = dict(section.model_fields), " ".join((section.__doc__ or "").split())
    if section is Source:  # `data` lists the keys that it shares
        first, *_, last = Reading.model_fields
        about += f" It also has `data`'s keys from `{first}` to `{last}`."
        fields = {key: field for key, field in fields.items() if key not in Reading.model_fields}
    seen[section] = path
    reruns = {key: stages or section.stages_of(key) for key in fields}
    ((typical, _),) = Counter(reruns.values()).most_common(1)
    rows = [_row(key, field, reruns[key], typical) for key, field in fields.items()]
    heading = f"## {path or 'An experiment'}\n\n{about}{_reruns(typical) if path else ''}\n"
    table = ["| Key | Type | Default | Meaning |", "|---|---|---|---|", *rows]
    yield "\n".join([heading, *table]) + "\n"
    for key, field in fields.items():
        for inner in _sections_in(field.annotation):
            yield from _sections(inner, f"{path}.{key}".lstrip("."), reruns[key] or None, seen)


def _reruns(stages: tuple[str, ...]) -> str:
    return f" Reruns {', '.join(stages) or 'nothing'}."


def _sections_in(annotation: Any) -> Iterator[type[Section]]:
    for kind in kinds_of(annotation):
        if is_section(kind):
            yield kind
        elif get_origin(kind) is list:
            yield from _sections_in(get_args(kind)[0])


def _row(key: str, field: FieldInfo, stages: tuple[str, ...], typical: tuple[str, ...]) -> str:
    limits = [
        f"{sign} {getattr(limit, name):g}"
        for limit in field.metadata
        for name, sign in _LIMITS.items()
        if hasattr(limit, name)
    ]
    kind = ", ".join([_type_name(field.annotation), *limits])
    meaning = (field.description or "") + ("" if stages == typical else _reruns(stages))
    cells = [f"`{key}`", kind, _default(field), meaning]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _type_name(annotation: Any) -> str:
    names = []
    for kind in kinds_of(annotation):
        arguments = get_args(kind)
        if get_origin(kind) is Literal:
            names.append(", ".join(f"`{choice}`" for choice in arguments))
        elif get_origin(kind) in (list, tuple):
            names.append(f"list ({_type_name(arguments[0])})")
        elif get_origin(kind) is dict:
            names.append(f"map ({_type_name(arguments[1])})")
        elif kind is not NoneType:
            names.append("group" if is_section(kind) else _TYPE_NAMES.get(kind, kind.__name__))
    return " or ".join(names)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default in (None, [], {}) or isinstance(field.default, Section):
        return ""
    return f"`{json.dumps(field.default, default=str, ensure_ascii=False).strip(chr(34))}`"


if __name__ == "__main__":
    Path(REFERENCE_FILE).write_text(reference_text(), encoding="utf-8")
    Path(SCHEMA_FILE).write_text(schema_text(), encoding="utf-8")
