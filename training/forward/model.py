"""A model, how examples become its input, and how that becomes a loss."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from ..algorithms.base import Algorithm, Loss
from ..models.hub_code import drop_hub_kernels
from ..models.layers import Layers
from ..models.lora import keep_four_bit_weights_trainable
from ..models.sdpa import without_cudnn
from ..settings.hardware import TILE_TOKENS, Recompute
from ..system.internals import map_nested
from .long_context import tiled_layers
from .working_copies import working_copies

_UNTILED_TILES = 4  # a pass without gradients takes this many tiles' tokens whole


class Batch(NamedTuple):
    """One micro-batch, ready for the forward pass."""

    inputs: Any  # tensors, in any nest of tuples, lists and dicts
    weight: float  # its share of the step's divisor
    flops: float = 0.0
    tokens: int = 0  # that pass through the layers
    examples: Sequence[Any] = ()
    algorithm: Algorithm | None = None
    prepass: Mapping[str, float] = {}
    factor: float | None = None  # if known: the loss is multiplied by this before backward()

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return self._replace(inputs=map_nested(change, self.inputs))

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))


class ModelWithLoss(nn.Module):
    """The module that DDP or FSDP wraps. Its forward pass gives a batch's `Loss`."""

    attention = "the model's own"
    padded_because: str | None = "it has its own loss function"
    compiled = False
    has_unused_weights = False  # trainable ones that get no gradient
    max_recompute = Recompute.LAYERS  # the further levels need a trial

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        drop_hub_kernels(model)
        keep_four_bit_weights_trainable(model)
        self.model = model
        self.layers = Layers(model)
        self.copied: list[nn.Linear] = []  # the layers whose weights are cast once a step
        self.tiled: list[nn.Module] = []  # the blocks that a long sample passes in tiles
        self.tile_tokens = TILE_TOKENS
        self.fallbacks: list[str] = []

    def collate(self, examples: Sequence[Any], algorithm: Algorithm | None = None) -> Batch:
        raise NotImplementedError

    def compile_layers(self, on: bool = True) -> None:
        self.layers.compile(on)
        self.compiled = on

    def weights_cast(self, dtype: torch.dtype) -> AbstractContextManager[None]:
        """Hold this over all the passes that use the same weights."""
        return working_copies(self.copied, dtype)

    def recompute_without_gradients(self, tokens: int) -> Recompute:
        """With no backward pass to keep anything for, only tiles save memory."""
        is_long = self.tiled and tokens > _UNTILED_TILES * self.tile_tokens
        return Recompute.TILES if is_long else Recompute.NOTHING

    @contextmanager
    def patched(self, recompute: Recompute = Recompute.NOTHING) -> Iterator[None]:
        """Hold this over a forward pass and its backward pass. Outside, the model is unmodified."""
        recompute = min(recompute, self.max_recompute)
        if recompute < Recompute.TILES:
            layers = self.layers.wrapped(recompute == Recompute.LAYERS)
        else:
            offload = recompute == Recompute.OFFLOAD
            layers = tiled_layers(self.layers.modules, self.tiled, self.tile_tokens, offload)
        with layers, without_cudnn():
            yield


class CustomModelWithLoss(ModelWithLoss):
    """Any module, with a function `loss(model, batch)` that gives the mean over a batch."""

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[Any, Any], Tensor],
        collate: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        super().__init__(model)
        self._loss, self._collate = loss, collate or default_collate

    def collate(self, examples: Sequence[Any], algorithm: Algorithm | None = None) -> Batch:
        return Batch(self._collate(list(examples)), len(examples))

    def forward(self, batch: Batch) -> Loss:
        return Loss(self._loss(self.model, batch.inputs).float() * batch.weight)
