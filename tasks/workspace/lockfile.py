"""dvc.lock, one experiment at a time. Parsing all of it takes seconds in a large workspace."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from .layout import Layout

_BODY = r"(?:   .*\n?)*"
_STAGES = re.compile(r"^stages:\n(?: .*\n)+", re.MULTILINE)
_LINE_OF_ANOTHER_FORM = re.compile(r"^(?!schema: |stages:$|  |\Z)|^stages:\n(?!  \S)", re.MULTILINE)
_TextLoader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # a digest may look like a number


@dataclass(frozen=True)
class Entry:
    """What a stage read and wrote when it last finished: the MD5 of each path."""

    deps: dict[str, str]
    outs: dict[str, str]

    @classmethod
    def of(cls, fields: Any) -> "Entry":
        deps, outs = (
            {file["path"]: file["md5"] for file in fields.get(kind) or [] if "md5" in file}
            for kind in ("deps", "outs")
        )
        return cls(deps, outs)


def lock_text(root: Path) -> str:
    try:
        return (root / "dvc.lock").read_text("utf-8", errors="replace")
    except FileNotFoundError:
        return ""


def part_for(name: str, text: str) -> str:
    """The lock file with the stages of `name` alone, or all of it if DVC did not lay it out."""
    if not _can_be_cut(text):
        return text
    own = re.findall(rf"^  \w+@{re.escape(name)}:\n{_BODY}", text, re.MULTILINE)
    return f"{text.partition('stages:')[0]}stages:\n{''.join(own)}" if own else ""


def with_entry(text: str, entry: str) -> str | None:
    """`entry` in place of that stage's earlier one. None if DVC did not lay the file out."""
    stages = _STAGES.search(text)
    if not (stages and _can_be_cut(text)):
        return None
    address = re.escape(entry.partition("\n")[0])
    earlier = re.search(rf"^{address}\n{_BODY}", text, re.MULTILINE)
    start, end = earlier.span() if earlier else (stages.end(), stages.end())
    return text[:start] + entry + text[end:]


def locked_stages(layout: Layout) -> dict[str, Entry]:
    """None of them if the file is damaged."""
    with suppress(yaml.YAMLError, AttributeError, KeyError, TypeError):
        stages = parse(part_for(layout.name, lock_text(layout.root)))["stages"]
        return {
            address.partition("@")[0]: Entry.of(fields)
            for address, fields in stages.items()
            if address.partition("@")[2] == layout.name
        }
    return {}


def parse(text: str | bytes) -> Any:
    return yaml.load(text, _TextLoader)


def _can_be_cut(text: str) -> bool:
    return text.endswith("\n") and "stages:\n" in text and not _LINE_OF_ANOTHER_FORM.search(text)
