"""The vision and audio towers of a multimodal model, which training leaves frozen."""

from collections.abc import Iterator
from typing import Any

from torch import nn


def towers(model: Any) -> dict[str, nn.Module]:
    """The encoders of images or sound, and their projectors, by name. A text model has none."""
    config = model.config
    if config.get_text_config() is not config:
        return dict(_outside_text(model, {model.get_decoder(), model.get_output_embeddings()}))
    others = [getattr(config, key, None) for key in ("vision_config", "audio_config")]
    return {
        name: module
        for name, module in model.named_modules()
        if any(other and getattr(module, "config", None) is other for other in others)
    }


def text_modules(model: Any) -> dict[str, nn.Module]:
    in_towers = {part for tower in towers(model).values() for part in tower.modules()}
    return {name: module for name, module in model.named_modules() if module not in in_towers}


def tower_parameters(model: Any) -> set[nn.Parameter]:
    modules = text_modules(model).values()
    return set(model.parameters()) - {p for m in modules for p in m.parameters(recurse=False)}


def _outside_text(
    parent: nn.Module, text: set[Any], prefix: str = ""
) -> Iterator[tuple[str, nn.Module]]:
    if parent in text:
        return
    for name, child in parent.named_children():
        if text.isdisjoint(child.modules()):
            yield prefix + name, child
        else:
            yield from _outside_text(child, text, f"{prefix}{name}.")
