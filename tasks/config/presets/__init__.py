"""The built-in presets: one YAML file each, whose first line describes it."""

from functools import cache
from pathlib import Path


@cache
def built_in_presets() -> dict[str, str]:
    """Each preset's text, by its name."""
    files = sorted(Path(__file__).parent.glob("*.yaml"), key=lambda file: file.stem)
    return {file.stem: file.read_text("utf-8") for file in files}


def description(text: str) -> str:
    return text.partition("\n")[0].removeprefix("# ")
