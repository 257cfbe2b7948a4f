"""params.yaml: presets and experiments, what they extend, and the overrides on top."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, get_origin

from ...training.errors import UserError, did_you_mean
from ...training.settings.experiment import Experiment
from ...training.settings.train import LENGTHS
from .document import Node, parse_document, parse_value, read_document
from .launched import FILE, Variant, read_launched
from .presets import built_in_presets
from .validation import IMPORT_ADVICE, Keys, is_section, is_structure, kinds_at, validate

_NAME = re.compile(r"[^\W_][\w.-]{0,79}")
_NOT_TEXT = re.compile(r"[\d_.]+(e-?\d+)?|0[xob][\da-f_]+|\d{4}-\d\d-\d\d|true|false|null", re.I)
_ORIGINS = ("name", "experiment", "depth", "family")
_ALTERNATIVES: dict[Keys, list[Keys]] = {  # setting one key of a group drops the inherited others
    ("train",): [LENGTHS, ("batch_size", "batch_tokens")],
    ("model",): [_ORIGINS],
    ("data",): [("source", "mix"), ("columns", "format")],
    ("tokenizer",): [("name", "vocab_size")],
}
_DESCRIBES: dict[Keys, dict[str, Keys]] = {  # settings that make sense only beside another
    ("model",): {"name": ("revision",), "depth": ("aspect_ratio",), "family": ("config",)},
    ("data",): {"source": ("subset", "split", "revision", "size")},
    ("tokenizer",): {"name": ("revision",)},
}


class _Entry(NamedTuple):
    name: str
    is_preset: bool
    node: Node
    overrides: Sequence[str] = ()


@dataclass(frozen=True)
class Params:
    presets: dict[str, Node]
    """The user's presets, and the built-in ones that those do not shadow."""
    experiments: dict[str, Node]
    launched: dict[str, Variant]
    built_in: dict[str, str] = field(default_factory=dict)
    """The text of each built-in preset among `presets`: as pinned, or else as shipped."""

    @classmethod
    def read(cls, root: Path) -> "Params":
        top = read_document(root / "params.yaml").entries("the file")
        sections = "presets", "experiments"
        if stray := [key for key in top if key not in sections and not key.startswith("x-")]:
            advice = did_you_mean(stray[0], sections) or " Indent it under one of them."
            raise UserError(
                f"{top[stray[0]].where}: the file holds presets and experiments, not "
                f"{', '.join(stray)}.{f' {IMPORT_ADVICE}' if len(stray) > 2 else advice}"
            )
        if "experiments" in top and top["experiments"].is_null:
            raise UserError(
                f"{top['experiments'].where}: experiments is empty. Indent one under it, or write "
                "`experiments: {}`."
            )
        presets, experiments = (
            top[key].entries(key) if key in top else {} for key in ("presets", "experiments")
        )
        record = read_launched(root)
        launched = {n: variant for n, variant in record.launched.items() if n not in experiments}
        taken = {*presets, *(n for n, variant in launched.items() if variant.extends != n)}
        texts = built_in_presets() | record.pinned_presets
        built_in = {name: text for name, text in texts.items() if name not in taken}
        parsed = {name: parse_document(text, f"preset {name}") for name, text in built_in.items()}
        return cls(presets | parsed, experiments, launched, built_in)

    @property
    def names(self) -> list[str]:
        """The experiments that DVC knows."""
        return [*self.experiments, *self.launched]

    def load(self, name: str, overrides: Sequence[str] = ()) -> Experiment:
        return validate(self.tree(name, overrides))

    def require(self, name: str) -> None:
        if name not in self.names and name not in self.presets:
            raise UserError(
                f"There is no experiment or preset called {name}.{self._suggestion(name)}"
            )

    def tree(self, name: str, overrides: Sequence[str] = ()) -> Node:
        """`name` with all that it inherits, before any of it is checked."""
        self.require(name)
        check_name(name)
        tree = Node({}, name)
        for entry in reversed(self._lineage(name)):
            own = {k: node for k, node in entry.node.entries(entry.name).items() if k != "extends"}
            tree = _overridden(_merge(tree, Node(own, entry.node.where), ()), entry.overrides)
        return _overridden(tree, overrides)

    def built_in_under(self, name: str) -> dict[str, str]:
        """The built-in presets that `name` is made from."""
        used = (entry.name for entry in self._lineage(name) if entry.is_preset)
        return {preset: self.built_in[preset] for preset in used if preset in self.built_in}

    def parent_of(self, name: str) -> str | None:
        """The experiment whose export `name` starts from."""
        model = self.tree(name).entries(name).get("model")
        parent = model.entries("model").get("experiment") if model else None
        return str(parent.value) if parent and not parent.is_null else None

    def _suggestion(self, name: str) -> str:
        known = list(dict.fromkeys([*self.names, *self.presets]))
        own = ", ".join(n for n in known if n in self.names or n not in self.built_in) or "none"
        listing = f" This workspace has {own}. `fournee presets` lists the built-in ones."
        return did_you_mean(name, known) or listing

    def _lineage(self, name: str) -> list[_Entry]:
        """`name`, and then each entry that it extends."""
        lineage = [self._entry(name, is_preset=name not in self.names)]
        while base := self._base_of(lineage[-1]):
            if base[:2] in (entry[:2] for entry in lineage):
                cycle = " extends ".join(entry.name for entry in (*lineage, base))
                raise UserError(
                    f"{base.node.where}: {cycle}, which is a cycle. Remove one `extends`."
                )
            lineage.append(base)
        return lineage

    def _entry(self, name: str, is_preset: bool) -> _Entry:
        if is_preset or name in self.experiments:
            return _Entry(name, is_preset, (self.presets if is_preset else self.experiments)[name])
        variant, where = self.launched[name], f"{FILE}, {name}"
        node = Node({"extends": Node(variant.extends, where)}, where)
        return _Entry(name, False, node, variant.overrides)

    def _base_of(self, entry: _Entry) -> _Entry | None:
        name, extends = entry.name, entry.node.entries(entry.name).get("extends")
        if extends is None or extends.is_null:
            return None
        base = extends.value
        if not isinstance(base, str) or (base not in self.names and base not in self.presets):
            named = f"{base}, which" if isinstance(base, str) else "something that"
            raise UserError(
                f"{extends.where}: {name} extends {named} is not an experiment or preset."
                + (
                    self._suggestion(str(base))
                    if entry.is_preset or name in self.experiments
                    else f" Put that back, or run `fournee remove {name}`."
                )
            )
        # Of a preset and an experiment with one name, a preset extends the preset, unless that is
        # built in: then the user's own entry wins.
        prefers_preset = entry.is_preset and (name in self.built_in or base not in self.built_in)
        is_preset = base == name or prefers_preset or base not in self.experiments
        return self._entry(base, is_preset and base in self.presets)


def load_experiment(root: Path, name: str, overrides: Sequence[str] = ()) -> Experiment:
    """An experiment or a preset as written: valid, but with nothing pinned or looked up."""
    return Params.read(root).load(name, overrides)


def from_overrides(overrides: Sequence[str]) -> Experiment:
    """An experiment that is made of `--set` values alone, with no workspace."""
    return validate(_overridden(Node({}, "--set"), overrides))


def check_name(name: str) -> None:
    """A name goes into paths and commands, and DVC has to read it as text."""
    if not _NAME.fullmatch(name) or _NOT_TEXT.fullmatch(name):
        raise UserError(
            f"{name!r} cannot name an experiment. Use up to 80 letters, digits, dots, dashes and "
            "underscores, starting with a letter."
        )


def _merge(parent: Node, child: Node, keys: Keys) -> Node:
    if not (isinstance(parent.value, dict) and isinstance(child.value, dict)):
        return child
    entries = _still_inherited(parent.value, child.value, keys)
    for key, entry in child.value.items():
        entries[key] = _merge(entries[key], entry, (*keys, key)) if key in entries else entry
    return Node(entries, child.where)


def _still_inherited(old: dict[str, Node], new: dict[str, Node], keys: Keys) -> dict[str, Node]:
    given = {key for key, entry in new.items() if not entry.is_null}
    dropped = {key for group in _ALTERNATIVES.get(keys, []) if given & set(group) for key in group}
    dropped -= given
    renamed = {
        key for key in given & {"name", "source"} & set(old) if old[key].value != new[key].value
    }
    for key, dependents in _DESCRIBES.get(keys, {}).items():
        if key in renamed or (key in dropped and key in old):
            dropped |= set(dependents)
    return {key: entry for key, entry in old.items() if key not in dropped}


def _overridden(tree: Node, overrides: Sequence[str]) -> Node:
    parsed = [_parse_override(override) for override in overrides]
    # A new source or model drops the revision that it finds, so a new revision has to come after.
    for keys, value in sorted(parsed, key=lambda override: _describes_another(override[0])):
        tree = _set(tree, keys, value, ())
    return tree


def _describes_another(keys: Keys) -> bool:
    return any(keys[1:2] == (key,) for of in _DESCRIBES.get(keys[:1], {}).values() for key in of)


def _parse_override(override: str) -> tuple[Keys, Node]:
    where = f"--set {override[:80]}"
    key, equals, text = override.partition("=")
    keys = tuple(key.strip().split("."))
    if not equals or not all(keys):
        raise UserError(f"{where}: write KEY=VALUE, such as train.lr=2e-5.")
    is_group = text[:1] in ("{", "[") and _is_group(text, kinds_at(keys))
    is_quoted = re.fullmatch(r"""'([^']|'')*'|"([^"\\]|\\.)*\"""", text)
    return keys, parse_value(text, where) if is_group or is_quoted else Node(text, where)


def _is_group(text: str, kinds: list[Any]) -> bool:
    """Where text would do too, `{smiles}` and `[START]{smiles}` are text."""
    if str not in kinds:
        return any(map(is_structure, kinds))
    if text.startswith("["):
        return text.endswith("]") and any(get_origin(kind) is list for kind in kinds)
    return any(map(is_section, kinds)) and bool(re.match(r"""\{\s*["']?\w+["']?\s*:\s""", text))


def _set(tree: Node, keys: Keys, value: Node, above: Keys) -> Node:
    if not keys:
        return value
    if isinstance(tree.value, list):
        raise UserError(f"{value.where}: {'.'.join(above)} is a list. Set all of it: [a, b].")
    key, old = keys[0], tree.value if isinstance(tree.value, dict) else {}
    entry = _set(old.get(key, Node("", value.where)), keys[1:], value, (*above, key))
    return Node(_still_inherited(old, {key: entry}, above) | {key: entry}, value.where)
