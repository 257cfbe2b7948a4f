"""Settings as a page shows them."""

import json
from typing import Any


def dotted(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted keys."""
    flat = {}
    for key, value in values.items():
        is_group = isinstance(value, dict) and value
        flat |= dotted(value, f"{prefix}{key}.") if is_group else {prefix + key: value}
    return flat


def spelled(value: Any, longest: int | None = None) -> str:
    if value is None:
        return "–"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"{text[: longest - 1]}…" if longest and len(text) > longest else text
