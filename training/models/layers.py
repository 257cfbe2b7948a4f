"""A model's repeated layers: the unit of compilation, recomputation and sharding."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig

from .compiling import Compiled

Forwards = dict[nn.Module, Callable[..., Any]]


def text_model(model: Any) -> nn.Module:
    """The text decoder, which is only a part of a multimodal model."""
    config = getattr(model, "config", None)
    nested = isinstance(config, PreTrainedConfig) and config.get_text_config() is not config
    return model.get_decoder() if nested else model


def repeated_layers(model: nn.Module) -> list[nn.Module]:
    """The decoder layers: the text model's module list with the most parameters."""
    whole = next((part for part in model.modules() if hasattr(part, "get_decoder")), None)
    text = text_model(whole)
    searched = model if text is whole else text
    lists = [module for module in searched.modules() if isinstance(module, nn.ModuleList)]
    largest = max(lists, key=lambda found: sum(p.numel() for p in found.parameters()), default=[])
    return [layer for layer in largest if type(layer).forward is not nn.Module.forward]


class Layers:
    def __init__(self, model: nn.Module) -> None:
        self.modules = repeated_layers(model)
        self.compiled: list[Compiled] = []

    def compile(self, on: bool = True) -> None:
        """Layers share their code, so one compilation with dynamic shapes serves them all."""
        self.compiled = [Compiled(layer.forward) for layer in self.modules if on]

    def wrapped(self, recompute: bool) -> AbstractContextManager[None]:
        if not (recompute or self.compiled):
            return nullcontext()
        forwards = self.compiled or [layer.forward for layer in self.modules]
        if recompute:
            forwards = [partial(checkpoint, forward, use_reentrant=False) for forward in forwards]
        return swapped(dict(zip(self.modules, forwards, strict=True)))


@contextmanager
def swapped(forwards: Forwards) -> Iterator[None]:
    """Swaps `forward`, not `__call__`, which keeps FSDP's hooks out of a recomputation."""
    own = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module, forward in own.items():
            if forward is None:
                del module.forward
            else:
                module.forward = forward
