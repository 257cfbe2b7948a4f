"""The experiment as YAML, under comments that account for every key of the file."""

import re
import textwrap
from typing import Any

import yaml

from ....training.settings.experiment import Experiment
from .options import Draft, Fate

_PLAIN = re.compile(r"(?!(?i:y|n|yes|no|on|off|true|false|null)\Z)[A-Za-z][\w./-]*", re.ASCII)


class _RecipeDumper(yaml.SafeDumper):
    """Quotes all text that any reader could take for something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def text(self, text: str) -> yaml.Node:
        style = None if _PLAIN.fullmatch(text) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def number(self, number: float) -> yaml.Node:
        if number.is_integer() and abs(number) < 1e15:
            return self.represent_int(int(number))
        return self.represent_float(float(f"{number:.15g}"))

    def sequence(self, items: list[Any]) -> yaml.Node:
        is_flat = not any(isinstance(item, dict) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=is_flat)


_RecipeDumper.add_representer(str, _RecipeDumper.text)
_RecipeDumper.add_representer(float, _RecipeDumper.number)
_RecipeDumper.add_representer(list, _RecipeDumper.sequence)


def experiment_text(name: str, draft: Draft) -> str:
    tree: dict[str, Any] = {section: {} for section in Experiment.model_fields}
    for setting, value in draft.settings.items():
        *sections, key = setting.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[key] = value
    experiment = {name: {section: values for section, values in tree.items() if values}}
    return yaml.dump(
        experiment, Dumper=_RecipeDumper, sort_keys=False, allow_unicode=True, width=1 << 30
    )


def comments(draft: Draft, tool: str, file_name: str) -> str:
    defaults = [setting for setting in draft.settings if setting not in draft.given]
    parts = {
        "Lost": [f"{keys}: {why}" for why, keys in _by_detail(draft, "lost")],
        "Check": draft.notes,
        "Carried over": [f"{keys} -> {to}" for to, keys in _by_detail(draft, "carried")],
        f"From {tool}'s defaults": [", ".join(defaults)],
        "Not needed": [f"{keys}: {why}" for why, keys in _by_detail(draft, "not needed")],
    }
    lines = [_one_line(f"Imported from {file_name} ({tool}).")]
    for heading, entries in parts.items():
        lines += [f"{heading}:"] * bool(entries)
        for entry in map(_one_line, entries):
            lines += textwrap.wrap(
                entry, 96, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
            )
    return "".join(f"# {line}\n" for line in lines)


def _by_detail(draft: Draft, fate: Fate) -> list[tuple[str, str]]:
    keys: dict[str, list[str]] = {}
    for key, (own, detail) in draft.fates.items():
        if own == fate:
            keys.setdefault(detail, []).append(key)
    return [(detail, ", ".join(names)) for detail, names in keys.items()]


def _one_line(text: str) -> str:
    """A key's name is the user's text, and must not end its comment."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
