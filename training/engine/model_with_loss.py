"""A model, how examples become its input, and how that becomes a loss."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from ..forward.working_copies import working_copies
from ..models.hub_code import drop_hub_kernels
from ..models.layers import Layers
from ..models.lora import keep_four_bit_weights_trainable
from ..models.sdpa import without_cudnn
from ..objectives.protocol import Loss, Objective
from ..system.internals import map_nested
from .parts import Parts


class Batch(NamedTuple):
    inputs: Any  # tensors, in any nest of tuples, lists and dicts
    weight: float  # its share of the step's divisor
    flops: float = 0.0
    examples: Sequence[Any] = ()
    objective: Objective | None = None
    survey: Mapping[str, float] = {}
    tokens: int = 0  # that pass through the layers
    factor: float | None = None  # a promise: the loss is multiplied by this, and sent backward


def map_tensors(batch: Batch, change: Callable[[Tensor], Tensor]) -> Batch:
    return batch._replace(inputs=map_nested(change, batch.inputs))


class ModelWithLoss(nn.Module):
    """The module that DDP or FSDP wraps. Its forward pass gives a batch's `Loss`."""

    attention = "the model's own"
    padded_because: str | None = "it has its own loss function"
    compiled = False
    has_idle_weights = False  # trainable ones that get no gradient

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        drop_hub_kernels(model)
        keep_four_bit_weights_trainable(model)
        self.model = model
        self.layers = Layers(model)
        self.copied: list[nn.Linear] = []  # the layers whose weights are cast once a step
        self.fallbacks: list[str] = []

    def collate(self, examples: Sequence[Any]) -> Batch:
        raise NotImplementedError

    def divide(self, get: Callable[[int], Any], sizes: list[int]) -> Parts:
        return Parts.unrelated(get, sizes)

    def survey_of(self, batch: Batch) -> Batch | None:
        """The same examples, for a pass with no gradients that must come first."""

    def compile_layers(self, on: bool = True) -> None:
        self.layers.compile(on)
        self.compiled = on

    def weights_cast(self, dtype: torch.dtype) -> AbstractContextManager[None]:
        """Hold this over all the passes that use the same weights."""
        return working_copies(self.copied, dtype)

    @contextmanager
    def engaged(self, recompute: bool = False) -> Iterator[None]:
        """Hold this over a forward pass and its backward pass. Outside, the model is as it came."""
        with self.layers.wrapped(recompute), without_cudnn():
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

    def collate(self, examples: Sequence[Any]) -> Batch:
        return Batch(self._collate(list(examples)), len(examples))

    def forward(self, batch: Batch) -> Loss:
        return Loss(self._loss(self.model, batch.inputs).float() * batch.weight)
