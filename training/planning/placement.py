"""The choice of devices and strategy: the fastest arrangement whose memory estimate fits."""

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..errors import UserError
from ..records import Placement, Strategy
from ..settings.hardware import HardwareSettings
from ..settings.train import TrainSettings
from ..units import size
from .devices import Devices, detect_devices
from .memory_estimate import MemoryEstimate, activation_bytes, estimate_memory, weight_bytes

if TYPE_CHECKING:
    from ..models.shape import ModelShape

USABLE_SHARE = 0.92  # the rest is lost to the allocator's fragmentation
_FILLED_SHARE = 0.88  # micro-batches are sized to this, which leaves room for the estimate's error
BUSY_TOKENS = range(2048, 32768)  # a smaller micro-batch leaves a GPU idle; a larger gains nothing


@dataclass(frozen=True)
class Workload:
    """What has to fit on a device."""

    hardware: HardwareSettings
    shape: "ModelShape"
    train: TrainSettings
    max_length: int
    quantized: bool = False
    teacher: "ModelShape | None" = None

    def precision(self, placement: Placement) -> str:
        if self.train.precision != "auto":
            return self.train.precision
        return "fp32" if placement.device == "cpu" else "bf16"

    def memory(self, placement: Placement, tokens: int, checkpointing: bool) -> MemoryEstimate:
        own = estimate_memory(
            self.shape,
            tokens,
            optimizer=self.train.optimizer or "adamw",
            precision=self.precision(placement),
            checkpointing=checkpointing,
            shards=placement.shard_size,
            zero=self.hardware.zero,
            offload=placement.offload,
            quantized=self.quantized,
            compiled=self.hardware.compiles(placement.device),
        )
        return replace(own, other_models=int(self._other_models(placement, own.activations)))

    def _other_models(self, placement: Placement, activations: int) -> float:
        """None of them is ever sharded."""
        precision, sharded = self.precision(placement), placement.sharded
        whole = weight_bytes(self.shape, precision, self.quantized)
        held = weight_bytes(self.teacher, precision) if self.teacher else 0
        if self.train.grpo.kl_weight:  # the copy shares whole weights that are frozen
            held += whole if sharded else 4 * self.shape.trainable
        if sharded and self.train.samples_answers:  # it is gathered when no activation is kept
            held += max(0, whole - activations)
        return held

    def least_memory(self, placement: Placement, checkpointing: bool = True) -> int:
        """For the smallest micro-batch that the settings allow: one sample of the full length."""
        tokens = max(self.max_length, self.hardware.micro_batch_tokens or 0)
        switch = self.hardware.activation_checkpointing
        recompute = checkpointing if switch == "auto" else switch == "on"
        return self.memory(placement, tokens, recompute).total

    def gpu_budget(self, placement: Placement, memory: int) -> tuple[int, int]:
        """The tokens of a micro-batch on a GPU, and the most that fit without recomputation."""
        fixed = self.memory(placement, BUSY_TOKENS.start, checkpointing=True).total
        room, precision = max(0, int(memory * _FILLED_SHARE) - fixed), self.precision(placement)
        compiled = self.hardware.compiles(placement.device)
        plain, recomputed = (
            room // activation_bytes(self.shape, precision, on, compiled) for on in (False, True)
        )
        switch = self.hardware.activation_checkpointing
        if switch == "off" or (switch == "auto" and plain >= BUSY_TOKENS.start):
            return max(1, min(plain, BUSY_TOKENS.stop)), plain
        return min(max(recomputed, BUSY_TOKENS.start), BUSY_TOKENS.stop), plain


def place(workload: Workload) -> Placement:
    """Decide where a run trains. Under torchrun, its count of processes is taken as given."""
    hardware = workload.hardware
    found = detect_devices(hardware.device)
    per_node, nodes = _count_processes(hardware, found)
    if found.is_gpu and per_node > found.count:
        raise UserError(
            f"{per_node} processes need a GPU each, but hardware.device: {hardware.device} gives "
            f"{found.count}. Lower hardware.devices, or set hardware.device: cpu."
        )
    memory = found.memory_bytes if found.is_gpu else found.memory_bytes // per_node
    each_node = Devices(found.device, found.name, per_node, memory)
    return choose(workload, each_node, nodes)


def choose(workload: Workload, each_node: Devices, nodes: int) -> Placement:
    """Choose the strategy for given devices. Where nothing fits, it is the most frugal one."""
    hardware = workload.hardware
    candidates = _candidates(hardware, each_node, nodes)
    room = each_node.memory_bytes * USABLE_SHARE
    # Recomputing activations costs more than sharding does, so balanced tries without it first.
    for checkpointing in (True,) if hardware.preset == "speed" else (False, True):
        for placement in candidates:
            if workload.least_memory(placement, checkpointing) <= room:
                return _explained(placement, workload, each_node, checkpointing, candidates[0])
    return _explained(candidates[-1], workload, each_node, True, candidates[0])


def _count_processes(hardware: HardwareSettings, found: Devices) -> tuple[int, int]:
    """Processes on each machine, and machines."""
    if "WORLD_SIZE" in os.environ:
        world = int(os.environ["WORLD_SIZE"])
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE", world))
        return per_node, max(1, world // per_node)
    if hardware.slurm:
        return hardware.slurm.gpus_per_node or hardware.devices or 1, hardware.slurm.nodes
    return hardware.devices or (1 if hardware.strategy == "single" else found.count), hardware.nodes


def _candidates(hardware: HardwareSettings, each_node: Devices, nodes: int) -> list[Placement]:
    """The arrangements that the settings allow, fastest first."""
    devices = each_node.count * nodes
    offload = hardware.offload
    if offload is None:
        offload = hardware.preset == "memory_efficient" and each_node.is_gpu
    shard_sizes = {"single": 1, "ddp": 1, "full": devices}
    return [
        Placement(
            device=each_node.device,
            device_name=each_node.name,
            devices=devices,
            nodes=nodes,
            strategy=strategy,
            shard_size=shard_sizes.get(strategy) or _hybrid_size(hardware, each_node.count, nodes),
            offload=offload and strategy in ("hybrid", "full"),
            bucket_mb=hardware.bucket_mb or (100 if hardware.preset == "speed" else 25),
        )
        for strategy in _strategies(hardware, devices, nodes, offload and each_node.is_gpu)
    ]


def _strategies(
    hardware: HardwareSettings, devices: int, nodes: int, offload: bool
) -> list[Strategy]:
    forced = hardware.strategy
    if hardware.offload and forced in ("single", "ddp"):
        raise UserError(
            f"hardware.offload needs sharding, and hardware.strategy is {forced}. "
            "Set the strategy to auto, hybrid or full."
        )
    if devices == 1:
        return ["full" if offload and forced not in ("single", "ddp") else "single"]
    if forced == "single":
        raise UserError(
            f"hardware.strategy is single, but there are {devices} processes. "
            "Set hardware.devices: 1, or choose another strategy."
        )
    if forced != "auto":
        return [forced]
    if hardware.preset == "memory_efficient":
        return ["full"]
    has_groups = 1 < nodes < devices or hardware.shard_size
    sharded: list[Strategy] = ["hybrid", "full"] if has_groups else ["full"]
    return sharded if offload else ["ddp", *sharded]


def _hybrid_size(hardware: HardwareSettings, per_node: int, nodes: int) -> int:
    devices = per_node * nodes
    if hardware.shard_size is None:
        # All of one machine would be full sharding, so a lone machine holds two copies.
        return per_node // 2 if nodes == 1 and per_node > 2 and per_node % 2 == 0 else per_node
    if devices % hardware.shard_size:
        raise UserError(
            f"hardware.shard_size is {hardware.shard_size}, which does not divide the {devices} "
            "devices. Choose a divisor, or leave it out."
        )
    return hardware.shard_size


def _explained(
    chosen: Placement, workload: Workload, each: Devices, checkpointing: bool, fastest: Placement
) -> Placement:
    hardware = workload.hardware
    if chosen.devices == 1:
        why = "there is one device" + (", with the state in CPU memory" if chosen.offload else "")
    elif hardware.strategy != "auto":
        why = "hardware.strategy asks for it"
    elif hardware.preset == "memory_efficient":
        why = "the memory_efficient preset shards"
    elif chosen is not fastest:
        need = workload.least_memory(fastest, checkpointing)
        why = f"{fastest.strategy} would need {size(need)} on each device"
    else:
        why = "hardware.offload needs sharding" if chosen.offload else "a whole copy fits on each"
    need = workload.least_memory(chosen, checkpointing)
    reason = f"{why}; the longest sample needs about {size(need)} of {size(each.memory_bytes)}"
    if need < workload.least_memory(chosen, checkpointing=False):
        reason += " with activation checkpointing"
    return chosen.model_copy(update={"reason": reason})
