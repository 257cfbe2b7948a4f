"""A model's dimensions and training FLOPs, computed without its weights."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import cycle, islice
from statistics import fmean
from typing import Any

import numpy as np
from torch import nn

from ..errors import UserError
from ..settings.model import ModelSettings
from ..settings.train import TrainSettings
from .layers import repeated_layers
from .loading import build_skeleton
from .lora import without_adapter_shell
from .targets import linear_layers
from .towers import tower_parameters

_WITHOUT_ATTENTION = ("linear_attention", "mamba", "conv", "recurrent", "mlp", "moe")
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_ACTIVE_EXPERTS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
_FFN = ("intermediate_size", "ffn_dim", "n_inner")


@dataclass(frozen=True)
class ModelShape:
    """Towers count among the parameters, and in nothing else. Where layers differ, a width is
    their mean."""

    parameters: int
    trainable: int
    matrix_parameters: int  # those that every token is multiplied by, the head included
    layers: int
    width: int
    ffn: int  # for a mixture of experts, the active width per token
    attention_width: int  # of the layers that attend
    kv_width: int
    vocab: int
    windows: tuple[int | None, ...]  # each layer's sliding window
    body_flops: float  # for one token, forward and backward, without attention
    head_flops: float
    attention_widths: tuple[int, ...] = ()  # each layer's, and 0 where it does not attend
    layer_parameters: int = 0  # all that the repeated layers hold, idle experts too
    linear_parameters: int = 0  # what QLoRA packs into 4 bits
    quantized: bool = False  # whether those are quantized
    active_experts: int = 0  # that each token is routed to

    @classmethod
    def of(cls, model: nn.Module) -> "ModelShape":
        causal: Any = without_adapter_shell(model)
        config = causal.config.get_text_config()
        layers = list(config.per_layer_config)
        head = causal.get_output_embeddings()
        head = getattr(getattr(head, "original_module", head), "weight", None)
        unmultiplied = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
        unmultiplied |= tower_parameters(causal) | {head}
        body = [
            (parameter, _size(parameter) * _active_share(name, layers[-1]))
            for name, parameter in model.named_parameters()
            if parameter.ndim >= 2 and parameter not in unmultiplied
        ]
        kinds = _layer_kinds(config, len(layers))
        widths, kv_widths = zip(*map(_attention_widths, layers, kinds), strict=True)
        linear = [m for name, m in linear_layers(causal).items() if ".lora_" not in name]
        return cls(
            parameters=sum(map(_size, model.parameters())),
            trainable=sum(p.numel() for p in model.parameters() if p.requires_grad),
            matrix_parameters=round(sum(size for _, size in body)) + _size(head),
            layers=len(layers),
            width=layers[0].hidden_size,
            ffn=_mean(map(_ffn, layers)),
            attention_width=_mean(widths),
            kv_width=_mean(kv_widths),
            vocab=config.vocab_size,
            windows=tuple(map(_window, layers, kinds)),
            body_flops=sum(_flops_per_weight(parameter) * size for parameter, size in body),
            head_flops=_flops_per_weight(head) * _size(head),
            attention_widths=widths,
            layer_parameters=sum(map(_size, nn.ModuleList(repeated_layers(causal)).parameters())),
            linear_parameters=sum(_size(layer.weight) for layer in linear),
            quantized=_is_quantized(model),
            active_experts=_first(layers[-1], *_EXPERTS) and _first(layers[-1], *_ACTIVE_EXPERTS),
        )

    @classmethod
    def of_any(cls, model: nn.Module) -> "ModelShape":
        """For a module that is not a language model, of which only the size is known."""
        size = sum(p.numel() for p in model.parameters())
        trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
        return cls(
            parameters=size,
            trainable=trainable,
            matrix_parameters=size,
            layers=1,
            width=0,
            ffn=0,
            attention_width=0,
            kv_width=0,
            vocab=0,
            windows=(),
            body_flops=0.0,
            head_flops=0.0,
            layer_parameters=size,
            linear_parameters=size,
            quantized=_is_quantized(model),
        )

    def flops_per_token(self, length: float) -> float:
        attention = self.attention_flops(np.array([length])) / length if length else 0.0
        return self.body_flops + self.head_flops + attention

    def flops(self, tokens: int, targets: int, lengths: np.ndarray) -> float:
        """The FLOPs of a batch whose layers see `tokens` and whose head sees `targets`."""
        return tokens * self.body_flops + targets * self.head_flops + self.attention_flops(lengths)

    def attention_flops(self, lengths: np.ndarray) -> float:
        """By the field's convention, which takes no discount for the causal half."""
        widths = self.attention_widths or [self.attention_width] * len(self.windows)
        layer_counts = Counter(zip(widths, self.windows, strict=True))
        return sum(
            12 * count * width * float(lengths @ lengths.clip(None, window or lengths))
            for (width, window), count in layer_counts.items()
        )


def shape_of(
    settings: ModelSettings, vocab_size: int | None = None, max_length: int | None = None
) -> ModelShape:
    shape = ModelShape.of(build_skeleton(settings, vocab_size, max_length))
    return replace(shape, quantized=bool(settings.lora and settings.lora.quantize))


def teacher_shape(train: TrainSettings) -> ModelShape | None:
    if not (teacher := train.teacher_model):
        return None
    try:
        return replace(shape_of(teacher), trainable=0)
    except UserError as error:
        raise UserError(f"train.teacher ({teacher.name}): {error}") from None


def _is_quantized(model: nn.Module) -> bool:
    return any(hasattr(parameter, "quant_state") for parameter in model.parameters())


def _size(parameter: Any) -> int:
    if parameter is None:
        return 0
    quantized = getattr(parameter, "quant_state", None)  # holds two weights a byte
    return quantized.shape.numel() if quantized else parameter.numel()


def _flops_per_weight(parameter: Any) -> int:
    """Two each for the output, the input's gradient and, unless frozen, the weight's gradient."""
    return 6 if getattr(parameter, "requires_grad", False) else 4


def _first(config: Any, *keys: str) -> int:
    """The first of `keys` that is set, as families spell the same thing in several ways."""
    value: Any = next(filter(None, (getattr(config, key, None) for key in keys)), 0)
    return value if isinstance(value, int) else max(value)


def _mean(widths: Iterable[int]) -> int:
    return round(fmean([width for width in widths if width] or [0]))


def _active_share(name: str, layer: Any) -> float:
    chosen, experts = _first(layer, *_ACTIVE_EXPERTS), _first(layer, *_EXPERTS)
    return chosen / experts if chosen and experts and ".experts." in name else 1.0


def _ffn(layer: Any) -> int:
    dense = _first(layer, *_FFN) or 4 * layer.hidden_size
    if not _first(layer, *_EXPERTS):
        return dense
    active = _first(layer, *_ACTIVE_EXPERTS) + _first(layer, "n_shared_experts")
    each = _first(layer, "moe_intermediate_size") or dense
    return max(1, active) * each + _first(layer, "shared_expert_intermediate_size")


def _layer_kinds(config: Any, count: int) -> list[str]:
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    return list(islice(cycle(kinds or ["sliding"]), count))


def _attention_widths(layer: Any, kind: str) -> tuple[int, int]:
    """The query width and the key width. Where values have another width, the mean of both."""
    heads = _first(layer, "num_attention_heads")
    if kind in _WITHOUT_ATTENTION or not heads:
        return 0, 0
    key = _first(layer, "qk_head_dim", "head_dim") or layer.hidden_size // heads
    each = (key + (_first(layer, "v_head_dim") or key)) // 2
    return heads * each, (_first(layer, "num_key_value_heads") or heads) * each


def _window(layer: Any, kind: str) -> int | None:
    key = "attention_chunk_size" if "chunked" in kind else "sliding_window"
    return _first(layer, key) or None if "sliding" in kind or "chunked" in kind else None
