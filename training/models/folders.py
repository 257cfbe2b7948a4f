"""A model and its tokenizer, loaded and saved together."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from ..hub import hub_errors
from .export import export_model
from .loading import open_model


def load(name: str | Path, device: str = "cpu") -> tuple[Any, Any]:
    """The model and the tokenizer of a Hub id or a folder. On the CPU, weights come in fp32."""
    model = open_model(name, device)
    with hub_errors(f"the tokenizer of {name}"):
        return model, AutoTokenizer.from_pretrained(name)


def save(model: Any, tokenizer: Any, folder: str | Path) -> None:
    """A folder that plain transformers loads, and that stops on the tokenizer's end token."""
    export_model(model, tokenizer, Path(folder))
