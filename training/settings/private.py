"""Settings that are needed as typed and may hold a secret. No file that git tracks gets them."""

from copy import deepcopy
from typing import Any

# Each with its placeholder in a clone, until `fournee run` reads it from params.yaml again.
_PLACEHOLDERS: dict[str, Any] = {
    "evaluate.judge.url": "https://kept-out-of-git.invalid",
    "finish.command": None,
    "hardware.slurm.setup": [],
    "hardware.slurm.options": {},
}


def private_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The private settings that are set, by their dotted keys."""
    located = {key: _locate(settings, key) for key in _PLACEHOLDERS}
    return {key: section[name] for key, (section, name) in located.items() if section.get(name)}


def without_private(settings: dict[str, Any]) -> dict[str, Any]:
    return with_values(settings, {key: _PLACEHOLDERS[key] for key in private_settings(settings)})


def with_values(settings: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """A copy, with each dotted key that it holds set anew."""
    settings = deepcopy(settings)
    for key, value in values.items():
        section, name = _locate(settings, key)
        if name in section:
            section[name] = value
    return settings


def is_private_override(override: str) -> bool:
    """A judge's or a cluster's overrides go together: half of them would not be valid."""
    key, _, value = override.partition("=")
    typed = f"{key.strip()}."
    groups = {private.rpartition(".")[0] for private in _PLACEHOLDERS}
    return any(
        typed.startswith(f"{group}.") or (group.startswith(typed) and group.split(".")[-1] in value)
        for group in groups
    )


def _locate(settings: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    *sections, name = key.split(".")
    for section in sections:
        settings = settings.get(section) or {}
    return settings, name
