"""The memory that a run takes on one device, from the model's dimensions alone."""

from dataclasses import astuple, dataclass, replace
from typing import TYPE_CHECKING

from ..settings.hardware import TILE_TOKENS, Recompute

if TYPE_CHECKING:
    from ..models.shape import ModelShape

HALF_PRECISIONS = ("bf16", "pure-bf16", "fp16")
RUNTIME_BYTES = 2**30  # torch itself: its CUDA context and workspaces, or the Python process
ANSWERS_AT_ONCE = {"cpu": 64, "cuda": 256}  # rollouts sampled together, if their KV cache fits
FILLED_SHARE = 0.88  # of a GPU, by a micro-batch or a KV cache; the rest allows for errors
INFERENCE_WEIGHT_SHARE = 0.75  # of a device, by the weights that the later stages keep on it
KV_BLOCK_SIZE = {"cpu": 16, "cuda": 256}  # tokens; paged flash attention takes multiples of 256
CPU_KV_CACHE_BYTES = 2**31  # not what is free: a resumed run must form the same batches
PREFILL_TOKENS = 4096  # in one pass, unless a single prompt is longer
_LOGITS_PER_CHUNK = 2**28  # on a GPU; the head never holds more at once
_SHARD_BYTES = 2**31  # of an export, which is written a shard at a time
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
    checkpointing: bool | Recompute = False,
    shards: int = 1,
    zero: int = 3,
    offload: bool = False,
    quantized: bool = False,
    compiled: bool = False,
) -> MemoryEstimate:
    """Estimate a micro-batch of `tokens`, with the model sharded over `shards` devices."""
    shape = replace(shape, quantized=True) if quantized else shape
    share = 0 if offload else 1 / shards
    gradients = trained_itemsize(precision) * shape.trainable
    logits = 8 * min(tokens * shape.vocab, _LOGITS_PER_CHUNK)  # in fp32, with their gradient
    activations = tokens * activation_bytes(shape, precision, checkpointing, compiled)
    if checkpointing < Recompute.TILES:
        activations += logits
    else:  # the peak is in one layer's backward pass, unless the sample is short
        tile = min(tokens, TILE_TOKENS) * (8 if precision in HALF_PRECISIONS else 16) * shape.ffn
        activations = max(activations + tile, logits)
    if precision == "pure-bf16" and optimizer == "adamw-8bit":  # it widens each weight whole
        activations = max(activations, 12 * min(shape.trainable, shape.vocab * shape.width))
    return MemoryEstimate(
        weights=int(share * weight_bytes(shape, precision)),
        gradients=int((1 if zero == 2 else share) * gradients),  # 2 reduces once a step
        optimizer=int(share * optimizer_bytes(shape, optimizer, precision)),
        working_copies=_working_copies(shape, precision, shards > 1 or offload, zero),
        activations=activations,
        runtime=RUNTIME_BYTES,
    )


def activation_bytes(
    shape: "ModelShape", precision: str, checkpointing: bool | Recompute, compiled: bool = False
) -> int:
    """What one token takes at the peak of a step, in a Llama-like model."""
    stream = checkpoint_bytes(shape, precision) // shape.layers
    if precision not in HALF_PRECISIONS:
        attention, ffn = 32 * shape.width + 8 * shape.kv_width, 16 * shape.ffn
    elif compiled and checkpointing < Recompute.TILES:  # norms and activations are recomputed
        attention, ffn = 16 * shape.width + 4 * shape.kv_width, 6 * shape.ffn
    else:  # norms stay in fp32, and each projection casts its input
        attention, ffn = 30 * shape.width + 4 * shape.kv_width, 8 * shape.ffn
    # Each of a token's experts keeps its own input and output, and backward makes their gradients.
    routed = (4 if precision in HALF_PRECISIONS else 8) * shape.active_experts * shape.width
    if not checkpointing:
        return shape.layers * (attention + ffn + routed) + routed
    if checkpointing == Recompute.LAYERS:
        return shape.layers * stream + attention + ffn + 2 * routed
    if stream == 2 * shape.width:  # tiled norms keep no fp32 copy of a half-precision input
        attention -= 8 * shape.width
    return (shape.layers if checkpointing == Recompute.TILES else 1) * stream + attention


def checkpoint_bytes(shape: "ModelShape", precision: str) -> int:
    """One token's inputs to all layers. They have the dtype of the embeddings."""
    is_frozen = 2 * shape.trainable < shape.parameters
    itemsize = 2 if is_frozen and precision in HALF_PRECISIONS else trained_itemsize(precision)
    return shape.layers * shape.width * itemsize


def optimizer_bytes(shape: "ModelShape", optimizer: str, precision: str) -> int:
    """The optimizer's state for the whole model."""
    if optimizer == "adamw-8bit":
        return 2 * shape.trainable
    moments = (1 if optimizer == "sgd" else 2) * shape.trainable
    if optimizer == "muon":  # one moment for the blocks' matrices, and AdamW's two for the rest
        moments -= min(shape.trainable, shape.linear_parameters)
    return trained_itemsize(precision) * moments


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
    """Frozen weights are kept in the compute precision."""
    return trained_itemsize(precision) * shape.trainable + _frozen_bytes(shape, precision)


def trained_itemsize(precision: str) -> int:
    """The bytes of a trained weight, of its gradient, and of each of its moments."""
    return 2 if precision == "pure-bf16" else 4


def streamed_bytes(shape: "ModelShape", gpu_bytes: float) -> int:
    """The weights that the stages after training read from the host for each forward pass."""
    if shape.quantized:  # it is evaluated in 4 bits, if not whole
        return 0
    return int(max(0, 2 * shape.parameters - INFERENCE_WEIGHT_SHARE * gpu_bytes))


def transfer_bytes(shape: "ModelShape", precision: str) -> int:
    """What loading or exporting holds on the host at once, however deep the model is."""
    itemsize = 2 if precision.endswith("bf16") else 4
    largest = max(shape.layer_parameters // shape.layers, shape.vocab * shape.width)
    return min(itemsize * shape.parameters, max(_SHARD_BYTES, itemsize * largest))


def _frozen_bytes(shape: "ModelShape", precision: str) -> float:
    frozen = shape.parameters - shape.trainable
    itemsize = 2 if precision in HALF_PRECISIONS else 4
    quantized = shape.linear_parameters if shape.quantized else 0  # experts stay whole
    return (frozen - quantized) * itemsize + quantized * _QUANTIZED_BYTES


def _working_copies(shape: "ModelShape", precision: str, sharded: bool, zero: int) -> int:
    half = precision in HALF_PRECISIONS
    if not sharded:
        return 2 * shape.trainable if half and precision != "pure-bf16" else 0
    layer = shape.layer_parameters // shape.layers  # with all of its experts
    outside_layers = shape.parameters - layer * shape.layers
    in_use = outside_layers + 2 * layer  # the current layer, and the prefetched one
    gathered = shape.parameters if zero == 2 else in_use
    return (2 if half else 4) * gathered + 4 * min(in_use, shape.trainable)
