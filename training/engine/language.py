"""Next-token prediction with any transformers causal model: packed if it can be, else padded."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ..data.store import Sample
from ..fastpath.attention import IMPLEMENTATION, Kernel, PackedAttention
from ..fastpath.head import Head
from ..fastpath.packing import Pack, pack
from ..models.layers import Forwards, swapped
from ..models.lora import without_adapter_shell
from ..models.shape import ModelShape
from .objective import Batch, Objective

_NO_TARGET = -100  # what transformers' losses ignore


class LanguageObjective(Objective):
    """Starts on the padded path. `choose_path` moves it to the packed one, after checking."""

    def __init__(self, model: nn.Module, neftune: float = 0.0) -> None:
        super().__init__(model)
        self.neftune = neftune
        self.shape = ModelShape.of(model)
        self.head = Head.of(self.causal.config.get_text_config())
        # Left unset, as in GPT-2, this means the same and prints a warning.
        self.causal.loss_type = getattr(self.causal, "loss_type", None) or "ForCausalLM"
        self.kernel: Kernel | None = None
        self.lean: Forwards = {}
        self.share_prefix = False
        self.last_attention: PackedAttention | None = None

    @property
    def causal(self) -> Any:
        return without_adapter_shell(self.model)

    def collate(self, examples: list[Sample]) -> Batch:
        weight = sum(int(sample.mask[1:].sum()) for sample in examples)
        if self.kernel is None:
            lengths = np.array([len(sample.ids) for sample in examples])
            tokens = int(lengths.sum())
            return Batch(_padded(examples), weight, self.shape.flops(tokens, tokens, lengths))
        packed = pack(examples, self.share_prefix)
        flops = self.shape.flops(packed.ids.shape[1], weight, packed.boundaries.lengths)
        return Batch(packed, weight, flops)

    def forward(self, batch: Batch) -> Tensor:
        with self._noisy_embeddings(batch):
            if self.kernel is None:
                return self.model(**batch.inputs, use_cache=False).loss.float() * batch.weight
            return self._packed_loss(batch.inputs, self.kernel)

    def compile_layers(self) -> None:
        super().compile_layers()
        self.head.compile()
        self.lean = {}  # the compiler chooses for itself what to keep

    @contextmanager
    def engaged(self, recompute: bool = False) -> Iterator[None]:
        config = self.causal.config.get_text_config()
        own = config._attn_implementation
        config._attn_implementation = IMPLEMENTATION if self.kernel else own
        try:
            with super().engaged(recompute), swapped(self.lean):
                yield
        finally:
            config._attn_implementation = own

    def _packed_loss(self, packed: Pack, kernel: Kernel) -> Tensor:
        self.last_attention = PackedAttention(kernel, packed.boundaries)
        hidden = self.causal.base_model(
            input_ids=packed.ids,
            position_ids=packed.positions,
            use_cache=False,
            packed=self.last_attention,
        ).last_hidden_state
        predicting = hidden.squeeze(0).index_select(0, packed.predictors)
        return self.head.summed_loss(
            self.causal.get_output_embeddings(), predicting, packed.targets
        )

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
    labels = [
        row.masked_fill(~torch.tensor(sample.mask), _NO_TARGET)
        for row, sample in zip(ids, samples, strict=True)
    ]
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=_NO_TARGET),
    }
