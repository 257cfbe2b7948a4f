"""marks.json: what a team thinks of its runs. And a run's overrides as a preset to keep."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

import yaml

from ....training.disk.stored import Record, StoredRecord
from ....training.errors import UserError, did_you_mean
from ....training.system.locks import file_lock
from ...config.params import Params, check_name
from ..layout import Layout
from ..resolved import fingerprint

Mark = Literal["baseline", "tuning", "stable", "failed"]
MARKS: tuple[Mark, ...] = get_args(Mark)
_FILE = "marks.json"


class _Marked(Record):
    mark: Mark
    run: str  # a mark is about one run, and lapses when the experiment's settings make another


class _Marks(StoredRecord):
    format: int = 2
    experiments: dict[str, _Marked] = {}

    @classmethod
    def upgrade(cls, fields: dict[str, Any], format: int) -> dict[str, Any]:
        """Format 1 had four more digits after each fingerprint."""
        marks = cls.model_validate(fields).experiments.items()
        return {"experiments": {name: {"mark": m.mark, "run": m.run[:12]} for name, m in marks}}


def mark_of(layout: Layout) -> Mark | None:
    marked = _read(layout.root).experiments.get(layout.name)
    return marked.mark if marked and marked.run == fingerprint(layout) else None


def set_mark(layout: Layout, word: str) -> None:
    """`none` takes the mark away."""
    mark: Mark | None = next((mark for mark in MARKS if mark == word), None)
    if mark is None and word != "none":
        raise UserError(
            f"{word!r} is not a mark.{did_you_mean(word, MARKS)} "
            f"Choose from {', '.join(MARKS)} and none."
        )
    with file_lock(layout.root / ".fournee" / "marks.lock"):
        marks = _read(layout.root)
        marks.experiments.pop(layout.name, None)
        if mark:
            marks.experiments[layout.name] = _Marked(mark=mark, run=fingerprint(layout))
        marks.write(layout.root / _FILE)


def as_preset(root: Path, name: str, preset: str) -> str:
    """YAML for params.yaml that gives `name`'s settings, with no need of launched.yaml."""
    check_name(preset)
    params = Params.read(root)
    settings = params.load(name)
    base = name
    while base in params.launched and params.launched[base].extends != base:
        base = params.launched[base].extends
    if base == name:
        entries = settings.model_dump(mode="json", exclude_defaults=True)
    else:
        # A preset that was launched may carry overrides of its own, which `extends` would not see.
        written = replace(params, launched={}).load(base)
        old, new = (one.model_dump(mode="json") for one in (written, settings))
        entries = {"extends": base} | _changes(old, new, settings.model_dump(exclude_defaults=True))
    return yaml.safe_dump(
        {"presets": {preset: entries}}, sort_keys=False, allow_unicode=True, default_flow_style=None
    )


def _changes(old: dict[str, Any], new: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """What turns `old` into `new`. Of a section that `old` lacks, only what was `given`."""
    changes = {}
    for key in old | new:
        before, after = old.get(key), new.get(key)
        if before == after:
            continue
        if isinstance(after, dict):
            inner = given.get(key) or {}
            before = before or {
                other: value for other, value in after.items() if other not in inner
            }
            after = _changes(before, after, inner)
        changes[key] = after
    return changes


def _read(root: Path) -> _Marks:
    try:
        return _Marks.read(root / _FILE)
    except FileNotFoundError:
        return _Marks()
    except ValueError:
        raise UserError(f"{_FILE} is damaged. Restore it from git, or delete it.") from None
