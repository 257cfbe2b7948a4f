"""A model's size and the work that it takes to train, worked out without its weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from ..settings.model import ModelSettings
from .loading import build_skeleton
from .lora import without_adapter_shell


@dataclass(frozen=True)
class ModelShape:
    parameters: int
    trainable: int
    matrix_parameters: int  # those that every token is multiplied by, the head included
    layers: int
    width: int
    ffn: int
    attention_width: int
    kv_width: int
    vocab: int
    windows: tuple[int | None, ...]  # each layer's sliding window
    body_flops: float  # for one token, forward and backward, without attention
    head_flops: float

    @classmethod
    def of(cls, model: nn.Module) -> "ModelShape":
        causal: Any = without_adapter_shell(model)
        config = causal.config.get_text_config()
        head = getattr(causal.get_output_embeddings(), "weight", None)
        lookups = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
        body = [
            (parameter, _size(parameter) * _active_share(name, config))
            for name, parameter in model.named_parameters()
            if parameter.ndim >= 2 and id(parameter) not in lookups and parameter is not head
        ]
        width, heads = config.hidden_size, getattr(config, "num_attention_heads", 0)
        head_width = getattr(config, "head_dim", None) or width // max(1, heads)
        ffn = next(filter(None, (getattr(config, key, None) for key in _FFN_KEYS)), 4 * width)
        return cls(
            parameters=sum(_size(p) for p in model.parameters()),
            trainable=sum(p.numel() for p in model.parameters() if p.requires_grad),
            matrix_parameters=round(sum(size for _, size in body)) + _size(head),
            layers=config.num_hidden_layers,
            width=width,
            ffn=ffn if isinstance(ffn, int) else max(ffn),
            attention_width=heads * head_width,
            kv_width=(getattr(config, "num_key_value_heads", None) or heads) * head_width,
            vocab=config.vocab_size,
            windows=_windows(config),
            body_flops=sum(_flops_each(parameter) * size for parameter, size in body),
            head_flops=_flops_each(head) * _size(head),
        )

    @classmethod
    def of_any(cls, model: nn.Module) -> "ModelShape":
        """For a module that is not a language model, of which only the size is known."""
        parameters = sum(p.numel() for p in model.parameters())
        trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
        return cls(parameters, trainable, parameters, 1, 0, 0, 0, 0, 0, (), 0.0, 0.0)

    def flops_per_token(self, length: float) -> float:
        spans = sum(min(length, window or length) for window in self.windows)
        return self.body_flops + self.head_flops + 12 * self.attention_width * spans

    def flops(self, tokens: int, targets: int, lengths: np.ndarray) -> float:
        """The work in a batch whose layers see `tokens` and whose head sees `targets`."""
        return tokens * self.body_flops + targets * self.head_flops + self.attention_flops(lengths)

    def attention_flops(self, lengths: np.ndarray) -> float:
        """By the field's convention, which takes no discount for the causal half."""
        pairs = sum(
            self.windows.count(window) * float(lengths @ lengths.clip(None, window or lengths))
            for window in set(self.windows)
        )
        return 12 * self.attention_width * pairs


def shape_of(
    settings: ModelSettings, vocab_size: int | None = None, max_length: int | None = None
) -> ModelShape:
    return ModelShape.of(build_skeleton(settings, vocab_size, max_length))


_FFN_KEYS = ("intermediate_size", "ffn_dim", "n_inner")


def _size(parameter: Any) -> int:
    if parameter is None:
        return 0
    quantized = getattr(parameter, "quant_state", None)  # holds two weights a byte
    return quantized.shape.numel() if quantized else parameter.numel()


def _flops_each(parameter: Any) -> int:
    """Two each for the output, the input's gradient and, unless frozen, the weight's gradient."""
    return 6 if getattr(parameter, "requires_grad", False) else 4


def _active_share(name: str, config: Any) -> float:
    experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
    chosen = getattr(config, "num_experts_per_tok", None)
    return chosen / experts if chosen and experts and ".experts." in name else 1.0


def _windows(config: Any) -> tuple[int | None, ...]:
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding"] * config.num_hidden_layers
    return tuple(window if "sliding" in kind else None for kind in kinds)
