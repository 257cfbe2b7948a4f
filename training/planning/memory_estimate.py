"""The memory that a run takes on one device, from the model's dimensions alone."""

from dataclasses import astuple, dataclass, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..models.shape import ModelShape

HALF_PRECISIONS = ("bf16", "fp16")
RUNTIME_BYTES = 2**30  # torch itself: its CUDA context and workspaces, or the Python process
ANSWERS_AT_ONCE = {"cpu": 64, "cuda": 256}  # rollouts sampled together, if their KV cache fits
FILLED_SHARE = 0.88  # of a GPU, by a micro-batch or a KV cache; the rest allows for errors
KV_BLOCK_SIZE = {"cpu": 16, "cuda": 256}  # tokens; paged flash attention takes multiples of 256
CPU_KV_CACHE_BYTES = 2**31  # not what is free: a resumed run must form the same batches
PREFILL_TOKENS = 4096  # in one pass, unless a single prompt is longer
_LOGITS_PER_CHUNK = 2**28  # on a GPU; the head never holds more at once
_QUANTIZED_BYTES = 0.5 + 4 / 64  # four bits, and an fp32 scale for each block of 64


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes on one device at the peak of a step."""

    weights: int
    gradients: int
    optimizer: int
    working_copies: int  # weights cast to half precision, or gathered from their shards
    activations: int
    runtime: int
    other_models: int = 0  # a teacher, or the reference model
    sampling: int = 0  # what the KV cache and a gathered model take beyond what a step frees

    @property
    def total(self) -> int:
        return sum(astuple(self))


def estimate_memory(
    shape: "ModelShape",
    tokens: int,
    *,
    optimizer: str = "adamw",
    precision: str = "bf16",
    checkpointing: bool = False,
    shards: int = 1,
    zero: int = 3,
    offload: bool = False,
    quantized: bool = False,
    compiled: bool = False,
) -> MemoryEstimate:
    """Estimate a micro-batch of `tokens`, with the model sharded over `shards` devices."""
    shape = replace(shape, quantized=True) if quantized else shape
    share = 0 if offload else 1 / shards
    logits = 8 * min(tokens * shape.vocab, _LOGITS_PER_CHUNK)  # in fp32, with their gradient
    return MemoryEstimate(
        weights=int(share * weight_bytes(shape, precision)),
        gradients=int((1 if zero == 2 else share) * 4 * shape.trainable),  # 2 reduces once a step
        optimizer=int(share * optimizer_bytes(shape, optimizer)),
        working_copies=_working_copies(shape, precision, shards > 1 or offload, zero),
        activations=tokens * activation_bytes(shape, precision, checkpointing, compiled) + logits,
        runtime=RUNTIME_BYTES,
    )


def activation_bytes(
    shape: "ModelShape", precision: str, checkpointing: bool, compiled: bool = False
) -> int:
    """What one token's forward pass keeps for the backward pass, in a Llama-like model."""
    if precision in HALF_PRECISIONS and compiled:  # norms and activations are recomputed
        layer = 16 * shape.width + 4 * shape.kv_width + 6 * shape.ffn
    elif precision in HALF_PRECISIONS:  # norms stay in fp32, and each projection casts its input
        layer = 30 * shape.width + 4 * shape.kv_width + 8 * shape.ffn
    else:
        layer = 32 * shape.width + 8 * shape.kv_width + 16 * shape.ffn
    if checkpointing:
        return shape.layers * 4 * shape.width + layer
    return shape.layers * layer


def optimizer_bytes(shape: "ModelShape", optimizer: str) -> int:
    """The optimizer's state for the whole model."""
    if optimizer == "muon":  # one moment for the blocks' matrices, and AdamW's two for the rest
        in_blocks = min(shape.trainable, shape.linear_parameters)
        return 8 * shape.trainable - 4 * in_blocks
    return {"adamw": 8, "adamw-8bit": 2, "sgd": 4}[optimizer] * shape.trainable


def cache_bytes(shape: "ModelShape", itemsize: int) -> int:
    """The keys and values that sampling keeps for one token."""
    return 2 * shape.layers * (shape.kv_width or shape.width) * itemsize


def kv_cache_budget(gpu_bytes: float, taken_bytes: float) -> float:
    """The most that the sampler's cache takes of a GPU."""
    return max(0.0, FILLED_SHARE * gpu_bytes - taken_bytes)


def sampler_workspace(shape: "ModelShape", rows: int, longest_prompt: int) -> int:
    """Beside the cache: one layer of a prefill, and the logits that tokens are drawn from."""
    layer = activation_bytes(shape, "bf16", checkpointing=False) // shape.layers
    return max(PREFILL_TOKENS, longest_prompt) * layer + 16 * rows * shape.vocab


def weight_bytes(shape: "ModelShape", precision: str) -> float:
    """Trained weights are kept in fp32, and frozen ones in the compute precision."""
    return 4 * shape.trainable + _frozen_bytes(shape, precision)


def inference_bytes(shape: "ModelShape", device: str) -> int:
    """The minimum memory of the stages after training.

    They hold the whole model on one device, however it was trained: in bf16 on a GPU, and in fp32
    on the host for a merge.
    """
    return (4 if device == "cpu" else 2) * shape.parameters + RUNTIME_BYTES


def _frozen_bytes(shape: "ModelShape", precision: str) -> float:
    frozen = shape.parameters - shape.trainable
    itemsize = 2 if precision in HALF_PRECISIONS else 4
    quantized = shape.linear_parameters if shape.quantized else 0  # experts stay whole
    return (frozen - quantized) * itemsize + quantized * _QUANTIZED_BYTES


def _working_copies(shape: "ModelShape", precision: str, sharded: bool, zero: int) -> int:
    half = precision in HALF_PRECISIONS
    if not sharded:
        return 2 * shape.trainable if half else 0
    layer = shape.layer_parameters // shape.layers  # with all of its experts
    outside_layers = shape.parameters - layer * shape.layers
    in_use = outside_layers + 2 * layer  # the current layer, and the prefetched one
    gathered = shape.parameters if zero == 2 else in_use
    return (2 if half else 4) * gathered + 4 * min(in_use, shape.trainable)
