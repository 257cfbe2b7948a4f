"""The changes that would make a run fit. Each is checked against the memory estimate."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..display.units import size
from ..errors import UserError
from ..settings.hardware import Recompute
from ..settings.model import LoraSettings, ModelSettings
from .devices import GPUS, Devices
from .placement import Workload, choose

_MIN_USEFUL_LENGTH = 512
_MAX_DEVICES = 1024

_Change = tuple[str, Workload, Devices, int]  # the advice, and the run after following it


def remedies(work: Workload, model: ModelSettings, each_node: Devices, nodes: int) -> list[str]:
    """The smallest sufficient change of each kind."""
    kinds = [
        *([(advice, changed, each_node, nodes)] for advice, changed in _settings(work)),
        [(advice, changed, each_node, nodes) for advice, changed in _pure_bf16(work, model)],
        [(advice, changed, each_node, nodes) for advice, changed in _adapters(work, model)],
        [(advice, changed, each_node, nodes) for advice, changed in _lengths(work)],
        _more_devices(work, each_node, nodes),
        _larger_gpus(work, each_node, nodes),
    ]
    found = (next(filter(None, map(_if_it_fits, options)), None) for options in kinds)
    return [remedy for remedy in found if remedy]


def _if_it_fits(option: _Change) -> str | None:
    advice, work, each_node, nodes = option
    try:
        placement = choose(work, each_node, nodes)
    except UserError:  # the change conflicts with other settings
        return None
    if not work.fits(placement, each_node.memory_bytes):
        return None
    need = work.min_memory(placement, each_node.memory_bytes)
    level = work.recompute(placement, each_node.memory_bytes, work.min_tokens)
    on_host = size(work.host_memory(placement, each_node.memory_bytes))
    offloads = placement.offload or level == Recompute.OFFLOAD
    host = f", with {on_host} of CPU memory" if offloads else ""
    return f"{advice}{host} ({size(need)} a device at the least)"


def _settings(work: Workload) -> Iterator[tuple[str, Workload]]:
    hardware = work.hardware

    def changed(**values: Any) -> Workload:
        return replace(work, hardware=hardware.model_copy(update=values))

    if hardware.micro_batch_tokens:
        yield "--set hardware.micro_batch_tokens=null", changed(micro_batch_tokens=None)
    if hardware.activation_checkpointing == "off":
        yield (
            "--set hardware.activation_checkpointing=auto",
            changed(activation_checkpointing="auto"),
        )
    if hardware.micro_batch_tokens and hardware.activation_checkpointing == "off":
        yield (
            "--set hardware.micro_batch_tokens=null --set hardware.activation_checkpointing=auto",
            changed(micro_batch_tokens=None, activation_checkpointing="auto"),
        )
    if hardware.strategy != "auto":
        yield "--set hardware.strategy=auto", changed(strategy="auto")
    if hardware.zero == 2:
        yield "--set hardware.zero=3", changed(zero=3)
    if work.train.optimizer == "adamw":
        train = work.train.model_copy(update={"optimizer": "adamw-8bit"})
        yield "--set train.optimizer=adamw-8bit", replace(work, train=train)
    yield "--set hardware.offload=true", changed(offload=True)


def _pure_bf16(work: Workload, model: ModelSettings) -> Iterator[tuple[str, Workload]]:
    """An adapter's weights are too few for it to matter."""
    if model.lora or work.train.precision == "pure-bf16":
        return
    advice, changes = "--set train.precision=pure-bf16", {"precision": "pure-bf16"}
    yield advice, replace(work, train=work.train.model_copy(update=changes))
    if work.train.optimizer == "adamw":
        train = work.train.model_copy(update=changes | {"optimizer": "adamw-8bit"})
        yield f"{advice} --set train.optimizer=adamw-8bit", replace(work, train=train)


def _adapters(work: Workload, model: ModelSettings) -> Iterator[tuple[str, Workload]]:
    shape = work.shape
    if model.from_scratch:
        return
    if not model.lora:
        sides = 9 * shape.width + 2 * shape.kv_width + 3 * shape.ffn  # of a layer's seven matrices
        adapter = LoraSettings().rank * sides * shape.layers
        shape = replace(shape, parameters=shape.parameters + adapter, trainable=adapter)
        yield "--set 'model.lora={}', to train an adapter", replace(work, shape=shape)
    shape = replace(shape, quantized=True)
    yield "--set model.lora.quantize=true, for QLoRA", replace(work, shape=shape)


def _lengths(work: Workload) -> Iterator[tuple[str, Workload]]:
    length = work.max_length
    while (length := length // 2) >= _MIN_USEFUL_LENGTH:
        advice = (
            f"--set data.max_length={length} --set data.too_long=drop, to leave longer chats out"
        )
        yield advice, replace(work, max_length=length)


def _more_devices(work: Workload, each_node: Devices, nodes: int) -> Iterator[_Change]:
    while each_node.count * nodes < _MAX_DEVICES:
        if each_node.count <= 4 and nodes == 1:
            each_node = replace(each_node, count=2 * each_node.count)
        else:
            nodes *= 2
        yield f"--gpus {each_node.count * nodes}", work, each_node, nodes


def _larger_gpus(work: Workload, each_node: Devices, nodes: int) -> Iterator[_Change]:
    for gpu in sorted(GPUS, key=lambda gpu: gpu.memory_bytes):
        card = replace(each_node, name=gpu.key, memory_bytes=gpu.memory_bytes)
        yield f"--gpu {gpu.key}", work, card, nodes
