"""Any transformers causal model under an objective: packed if it can be, else padded."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ..data.store import Sample
from ..forward.attention import IMPLEMENTATION, Kernel, PackedAttention
from ..forward.head import Head
from ..forward.packing import Pack, pack
from ..models.compiling import Compiled
from ..models.layers import Forwards, swapped
from ..models.lora import without_adapter_shell
from ..models.shape import ModelShape
from ..objectives.protocol import Loss, Objective, Scores
from ..objectives.sft import SFT
from ..system.internals import use_attention
from .model_with_loss import Batch, ModelWithLoss
from .parts import Parts

_ROUTER_SHARE_KEYS = ("router_aux_loss_coef", "aux_loss_coef")


class LanguageModelWithLoss(ModelWithLoss):
    """Starts on the padded path. `choose_path` moves it to the packed one, after checking."""

    def __init__(
        self, model: nn.Module, objective: Objective | None = None, neftune: float = 0.0
    ) -> None:
        super().__init__(model)
        self.objective, self.neftune = objective or SFT(), neftune
        self.shape = ModelShape.of(model)
        self.head = Head.of(self.causal.config.get_text_config())
        self.kernel: Kernel | None = None
        self.lean: Forwards = {}
        self.share_prefix = False
        self.last_attention: PackedAttention | None = None

    @property
    def causal(self) -> Any:
        return without_adapter_shell(self.model)

    def divide(self, get: Callable[[int], Any], sizes: list[int]) -> Parts:
        parts, sequences = [get(place) for place in range(len(sizes))], self.objective.sequences
        if isinstance(self.objective, SFT):  # no target's loss depends on another sample
            parts = [sample for example in parts for sample in sequences(example)]
            sizes = [len(sample.ids) for sample in parts]
        if self.kernel and self.share_prefix:
            return Parts.by_prefix(parts, sequences)
        return Parts.unrelated(parts.__getitem__, sizes)

    def collate(self, examples: Sequence[Any], objective: Objective | None = None) -> Batch:
        objective = objective or self.objective
        samples = [sample for example in examples for sample in objective.sequences(example)]
        if self.kernel is None:
            inputs, lengths = _padded(samples), np.array([len(sample.ids) for sample in samples])
            tokens = int(lengths.sum())
            flops = self.shape.flops(tokens, tokens, lengths)
        else:
            inputs = pack(samples, self.share_prefix)
            tokens, bounds = inputs.ids.shape[1], inputs.boundaries
            flops = self.shape.flops(tokens, len(inputs.targets), bounds.lengths)
            flops -= self.shape.attention_flops(bounds.shared)
        weight = sum(map(objective.weight, examples))
        return Batch(inputs, weight, flops, examples, objective, tokens=tokens)

    def survey_of(self, batch: Batch) -> Batch | None:
        return self.objective.survey and self.collate(batch.examples, self.objective.survey)

    def forward(self, batch: Batch) -> Loss:
        objective = batch.objective or self.objective
        slope = -batch.factor if isinstance(objective, SFT) and batch.factor is not None else None
        with self._noisy_embeddings(batch):
            if self.kernel:
                log_probs = self._packed_log_probs(batch.inputs, self.kernel, slope)
                auxiliary = None
            else:
                log_probs, auxiliary = self._padded_log_probs(**batch.inputs)
        samples = (sample for example in batch.examples for sample in objective.sequences(example))
        counts = [int(sample.mask[1:].sum()) for sample in samples]
        loss = objective.loss(Scores(batch.examples, log_probs, counts, batch.survey))
        if auxiliary is None:
            return loss
        return loss._replace(summed=loss.summed + auxiliary * batch.weight)

    def compile_layers(self, on: bool = True) -> None:
        super().compile_layers(on)
        self.head.compile(on)

    def freeze_graphs(self) -> None:
        """From now on, nothing more is compiled."""
        for function in (*self.layers.compiled, self.head.score):
            if isinstance(function, Compiled):
                function.frozen = True

    @contextmanager
    def engaged(self, recompute: bool = False) -> Iterator[None]:
        config = self.causal.config.get_text_config()
        attention = use_attention(config, IMPLEMENTATION) if self.kernel else nullcontext()
        lean = {} if self.compiled else self.lean  # the compiler chooses for itself what to keep
        with attention, super().engaged(recompute), swapped(lean):
            yield

    def _packed_log_probs(self, packed: Pack, kernel: Kernel, slope: float | None) -> Tensor:
        self.last_attention = PackedAttention(kernel, packed.boundaries)
        hidden = self.causal.base_model(
            input_ids=packed.ids,
            position_ids=packed.positions,
            use_cache=False,
            packed=self.last_attention,
        ).last_hidden_state
        predicting = hidden.squeeze(0).index_select(0, packed.predictors)
        linear = self.causal.get_output_embeddings()
        return self.head.log_probs(linear, predicting, packed.targets, slope)

    def _padded_log_probs(
        self, predictors: Tensor, targets: Tensor, **inputs: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        output = self.model(**inputs, use_cache=False)
        logits = output.logits.flatten(0, 1).index_select(0, predictors).float()
        log_probs = -nn.functional.cross_entropy(logits, targets, reduction="none")
        return log_probs, self.router_loss(output)

    def router_loss(self, output: Any) -> Tensor | None:
        """The router's auxiliary loss, which is part of training and not of validation."""
        balance = getattr(output, "aux_loss", None)
        if not (self.training and isinstance(balance, Tensor)):
            return None
        holders = self.causal, self.causal.config.get_text_config()
        shares = (getattr(holder, key, 0) for holder in holders for key in _ROUTER_SHARE_KEYS)
        return balance * next(filter(None, shares), 0)

    def _noisy_embeddings(self, batch: Batch) -> ExitStack:
        """NEFTune: uniform noise within alpha / sqrt(length x width), by each sample's length."""
        stack = ExitStack()
        if not (self.neftune and self.training):
            return stack
        if isinstance(batch.inputs, Pack):
            sizes = batch.inputs.boundaries.offsets.diff()
            lengths = sizes.repeat_interleave(sizes, output_size=batch.inputs.ids.shape[1])[None]
        else:
            lengths = batch.inputs["attention_mask"].sum(1, keepdim=True)

        def add_noise(_module: nn.Module, _inputs: Any, embedded: Tensor) -> Tensor:
            reach = self.neftune / math.sqrt(embedded.shape[-1]) * lengths[..., None].rsqrt()
            return embedded + (torch.empty_like(embedded).uniform_(-1, 1) * reach).to(embedded)

        stack.callback(self.causal.get_input_embeddings().register_forward_hook(add_noise).remove)
        return stack


def _padded(samples: list[Sample]) -> dict[str, Tensor]:
    """Masks go by position, so it does not matter which token fills the padding."""
    ids = [torch.tensor(sample.ids, dtype=torch.long) for sample in samples]
    width = max(map(len, ids))
    predictors = [n * width + np.flatnonzero(sample.mask[1:]) for n, sample in enumerate(samples)]
    targets = [sample.ids[1:][sample.mask[1:]] for sample in samples]
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        "predictors": torch.tensor(np.concatenate(predictors)),
        "targets": torch.tensor(np.concatenate(targets), dtype=torch.long),
    }
