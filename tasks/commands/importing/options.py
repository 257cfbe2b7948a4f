"""The keys of another tool's file, the settings that they become, and what became of each key."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, TypeVar, overload

from ....training.errors import UserError
from ...config.document import Node, parse_file
from ...config.validation import guess

T = TypeVar("T", str, int, float, bool)
Fate = Literal["carried", "not needed", "lost"]

_MAX_BYTES = 1 << 20
_TYPO_SIMILARITY = 0.9
_CREDENTIAL = re.compile(
    r"\bhf_[A-Za-z0-9]{20,}|\bsk-[\w-]{20,}|(?<=://)[^/@\s]{1,2000}(?=@)"
    r"|(?i:(?:(?<=token=)|(?<=key=)|(?<=signature=)|(?<=credential=)|(?<=sig=))[^&\s]+)"
)
_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


@dataclass
class Draft:
    """The experiment so far."""

    settings: dict[str, Any] = field(default_factory=dict)  # by dotted name
    fates: dict[str, tuple[Fate, str]] = field(default_factory=dict)  # by the file's key
    given: set[str] = field(default_factory=set)  # the other settings are the tool's defaults
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


class RecipeOptions:
    """One mapping of the file. A key that is null counts as not given, as it does in each tool."""

    def __init__(self, node: Node, draft: Draft, prefix: str = "") -> None:
        self.draft, self.where, self._prefix = draft, node.where, prefix
        self.nodes = node.entries(prefix.rstrip(".") or "the file")
        self._groups: dict[str, list[RecipeOptions]] = {}
        self._asked: set[str] = set()

    @classmethod
    def read(cls, path: Path, draft: Draft) -> "RecipeOptions":
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise UserError(
                f"{path.name} is over 1 MiB, too large for a recipe. Name the YAML file."
            )
        try:
            text = content.decode(json.detect_encoding(content))
        except UnicodeDecodeError:
            raise UserError(f"{path.name} is not UTF-8. Save it as UTF-8.") from None
        return cls(parse_file(text, path.name, foreign=True), draft)

    def __contains__(self, key: str) -> bool:
        self._asked.add(key)
        return key in self.nodes and not self.nodes[key].is_null

    def misspells(self, key: str) -> str | None:
        """The key that was looked for and is not in the file, if `key` is nearly that one."""
        missing = self._asked - self.nodes.keys()
        return next(iter(get_close_matches(key[:100], missing, 1, _TYPO_SIMILARITY)), None)

    def name_of(self, key: str) -> str:
        return hide_credentials(self._prefix + key)

    def error(self, key: str, problem: str) -> UserError:
        where = self.nodes[key].where if key in self.nodes else self.where
        return UserError(f"{where}: {self.name_of(key)} {problem}")

    @overload
    def get(self, key: str, kind: type[T]) -> T | None: ...
    @overload
    def get(self, key: str, kind: type[T], default: T) -> T: ...
    def get(self, key: str, kind: type[T], default: T | None = None) -> T | None:
        return self._convert(key, self.nodes[key], kind) if key in self else default

    def require(self, key: str, kind: type[T]) -> T:
        if (value := self.get(key, kind)) is None:
            for typo in (other for other in self.nodes if self.misspells(other) == key):
                raise self.error(typo, f"looks like a typo for {key}, which is missing. Fix it.")
            raise self.error(key, "is missing. Add it to the file.")
        return value

    def count(self, key: str, default: int = 1) -> int:
        if (value := self.get(key, int, default)) < 1:
            raise self.error(key, "should be at least 1.")
        return value

    def items(self, key: str, kind: type[T], commas: bool = False) -> list[T]:
        """A list, or one value. With `commas`, `a, b` is a list too."""
        if key not in self:
            return []
        node = self.nodes[key]
        if commas and isinstance(node.value, str):
            parts = filter(None, map(str.strip, node.value.split(",")))
            return [self._convert(key, Node(part, node.where), kind) for part in parts]
        nodes = node.value if isinstance(node.value, list) else [node]
        return [self._convert(key, item, kind) for item in nodes]

    def holds(self, key: str, kind: type) -> bool:
        return key in self and isinstance(self.nodes[key].value, kind)

    def group(self, key: str) -> "RecipeOptions":
        """The mapping under `key`. Its keys are then accounted for one by one."""
        if key not in self._groups:
            node = self.nodes.get(key, Node("", self.where))
            self._groups[key] = [RecipeOptions(node, self.draft, f"{self._prefix}{key}.")]
        return self._groups[key][0]

    def groups(self, key: str) -> "list[RecipeOptions]":
        """The same for a list of mappings."""
        node = self.nodes.get(key)
        if node is None or not isinstance(node.value, list):
            return [self.group(key)] if key in self else []
        self._groups[key] = [
            RecipeOptions(item, self.draft, f"{self._prefix}{key}.{number}.")
            for number, item in enumerate(node.value)
        ]
        return self._groups[key]

    def include(self, name: str, node: Node) -> "RecipeOptions":
        """A mapping of another file that this one refers to. Its keys are accounted for too."""
        self._groups[name] = [RecipeOptions(node, self.draft, f"{name}.")]
        return self._groups[name][0]

    def carry(self, key: str, setting: str, kind: type[T], default: T | None = None) -> None:
        """`key` is `setting` under another name. `default` is the tool's, if ours may differ."""
        if (value := self.get(key, kind) if key in self else default) is not None:
            self.set(setting, value, key)

    def set(self, setting: str, value: Any, *keys: str) -> None:
        """`setting` follows from `keys`, or from the tool's defaults where none is given."""
        self.draft.settings[setting] = value
        if any(key in self for key in keys):
            self.draft.given.add(setting)
        self.used(setting, *keys)

    def used(self, setting: str, *keys: str) -> None:
        self._record("carried", setting, keys)

    def skip(self, why: str, *keys: str) -> None:
        self._record("not needed", why, keys)

    def lose(self, why: str, *keys: str) -> None:
        self._record("lost", why, keys)

    def unaccounted(self) -> "Iterator[tuple[RecipeOptions, str]]":
        for key in self.nodes | self._groups:
            groups = [group for group in self._groups.get(key, []) if group.nodes]
            if key in self.nodes and not groups and self.name_of(key) not in self.draft.fates:
                yield self, key
            for group in groups:
                yield from group.unaccounted()

    def _record(self, fate: Fate, detail: str, keys: tuple[str, ...]) -> None:
        """A key that is lost in part stays lost."""
        for name in (self.name_of(key) for key in keys if key in self):
            if self.draft.fates.get(name, ("carried",))[0] != "lost":
                self.draft.fates[name] = fate, detail

    def _convert(self, key: str, node: Node, kind: type[T]) -> T:
        value: Any = node.value
        if isinstance(value, str) and kind is str:
            if (value := hide_credentials(value)) != node.value:
                self.lose("a credential in it is hidden; set it in the environment", key)
            return value
        if isinstance(value, str):
            value = guess(value.strip())
            is_number = not isinstance(value, str | bool) and math.isfinite(value)
            if (is_number and kind(value) == value) or (kind is type(value) is bool):
                return kind(value)
        raise self.error(key, f"should be {_KINDS[kind]}.")


def hide_credentials(text: str) -> str:
    return _CREDENTIAL.sub("[hidden]", text)
