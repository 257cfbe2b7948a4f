"""Editions: how a release changes what the same settings give, and still repeats no run.

A run keeps the edition that it began under, and every section of its settings carries that number
as `edition`. New runs get `EDITION`. Code that changes rows, tokens or weights keeps its earlier
behaviour for `settings.edition < N`, and a plain default that changes goes in `FORMER_DEFAULTS`.
"""

from typing import Any

EDITION = 4
"""Releases 0.1 and 0.2 are edition 2, and 0.3 is edition 4. Raise it at most once a release."""

FORMER_DEFAULTS: dict[int, dict[str, dict[str, Any]]] = {
    2: {"data": {"max_length": 2048, "too_long": "truncate"}},
}
"""By the last edition that had them, and then by section."""


def former_defaults(edition: int, section: str) -> dict[str, Any]:
    """The defaults of `section` under `edition`, where they are not today's."""
    defaults: dict[str, Any] = {}
    for last in sorted(FORMER_DEFAULTS, reverse=True):
        if edition <= last:
            defaults |= FORMER_DEFAULTS[last].get(section, {})
    return defaults
