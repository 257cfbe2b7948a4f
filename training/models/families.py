"""Validate a model type without importing transformers, which takes seconds."""

from importlib.util import find_spec
from pathlib import Path
from runpy import run_path

from ..errors import UserError, did_you_mean


def refuse_unknown_family(family: str, known: list[str] | None = None) -> None:
    """Without `known` this is best effort: if transformers moves its list, building decides."""
    if known is None:
        spec = find_spec("transformers")
        listing = Path((spec and spec.origin) or "").parent / "models/auto/auto_mappings.py"
        known = run_path(str(listing)).get("CONFIG_MAPPING_NAMES") if listing.is_file() else None
    if known and family not in known:
        hint = did_you_mean(family, known) or " Name one such as llama, mistral or opt."
        raise UserError(f"model.family: transformers has no model type {family!r}.{hint}")
