"""Choose devices and a parallel strategy: the fastest whose memory estimate fits."""

import math
import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..display.units import size
from ..errors import UserError
from ..records import Placement, Strategy
from ..settings.hardware import HardwareSettings, Recompute
from ..settings.train import TrainSettings
from .devices import Devices, detect_devices
from .memory_estimate import (
    ANSWERS_AT_ONCE,
    CPU_KV_CACHE_BYTES,
    FILLED_SHARE,
    HALF_PRECISIONS,
    KV_BLOCK_SIZE,
    RUNTIME_BYTES,
    MemoryEstimate,
    activation_bytes,
    cache_bytes,
    checkpoint_bytes,
    estimate_memory,
    kv_cache_budget,
    optimizer_bytes,
    sampler_workspace,
    streamed_bytes,
    trained_itemsize,
    transfer_bytes,
    weight_bytes,
)

if TYPE_CHECKING:
    from ..models.shape import ModelShape

USABLE_SHARE = 0.92  # the rest is lost to the allocator's fragmentation
EFFICIENT_TOKENS = range(2048, 32768)  # fewer leave a GPU idle; more gain nothing


@dataclass(frozen=True)
class Workload:
    """What has to fit on a device."""

    hardware: HardwareSettings
    shape: "ModelShape"
    train: TrainSettings
    max_length: int
    teacher: "ModelShape | None" = None
    from_scratch: bool = False  # new weights are drawn on the host

    @property
    def _optimizer(self) -> str:
        return self.train.optimizer or "adamw"

    def precision(self, placement: Placement) -> str:
        if self.train.precision != "auto":
            return self.train.precision
        return "fp32" if placement.device == "cpu" else "bf16"

    def memory(
        self,
        placement: Placement,
        tokens: int,
        checkpointing: bool | Recompute,
        device_bytes: float = math.inf,
    ) -> MemoryEstimate:
        """The KV cache of a run that samples is held to what is free of `device_bytes`."""
        step = self._training(placement, tokens, checkpointing)
        if not self.train.samples_answers:
            return step
        sampling = self._beside_kv_cache(placement) + self._kv_cache(placement, device_bytes)
        return replace(step, sampling=max(0, int(sampling) - step.total))

    def kv_cache_limit(self, placement: Placement, device_bytes: float) -> float:
        if placement.device == "cpu":
            return CPU_KV_CACHE_BYTES
        return kv_cache_budget(device_bytes, self._beside_kv_cache(placement))

    def _training(
        self, placement: Placement, tokens: int, checkpointing: bool | Recompute
    ) -> MemoryEstimate:
        own = estimate_memory(
            self.shape,
            tokens,
            optimizer=self._optimizer,
            precision=self.precision(placement),
            checkpointing=checkpointing,
            shards=placement.shard_size,
            zero=self.hardware.zero,
            offload=placement.offload,
            compiled=self.hardware.compiles(placement.device),
        )
        return replace(own, other_models=int(self._other_models(placement)))

    def _other_models(self, placement: Placement) -> float:
        """Bytes of the teacher and the reference model, which are never sharded."""
        precision, sharded = self.precision(placement), placement.sharded
        whole = weight_bytes(self.shape, precision)
        held = weight_bytes(self.teacher, precision) if self.teacher else 0
        if self.train.algorithm.holds_reference and not self.train.teacher:
            # The copy shares whole weights that are frozen.
            held += whole if sharded else trained_itemsize(precision) * self.shape.trainable
        return held

    def _beside_kv_cache(self, placement: Placement) -> float:
        """While the model samples it keeps no activations, and no gradients but DDP's buckets.
        A sharded model is gathered whole."""
        step = self._training(placement, 0, checkpointing=False)
        held = step.total - (0 if placement.strategy == "ddp" else step.gradients)
        gathered = weight_bytes(self.shape, self.precision(placement)) if placement.sharded else 0
        workspace = sampler_workspace(self.shape, self._decode_rows(placement), self.max_length)
        return held + gathered + workspace

    def _kv_cache(self, placement: Placement, device_bytes: float) -> float:
        """Every answer at its limit, and each prompt's full blocks once."""
        block, sampling = KV_BLOCK_SIZE[placement.device.partition(":")[0]], self.train.sampling
        rows, whole = self._decode_rows(placement), math.ceil(self.max_length / block)
        shared = max(0, self.max_length - sampling.max_new_tokens) // block
        blocks = math.ceil(rows / (sampling.group_size or 1)) * shared + rows * (whole - shared)
        itemsize = 2 if self.precision(placement) in HALF_PRECISIONS else 4
        each = block * cache_bytes(self.shape, itemsize)
        return max(whole * each, min(blocks * each, self.kv_cache_limit(placement, device_bytes)))

    def _decode_rows(self, placement: Placement) -> int:
        prompts = math.ceil((self.train.batch_size or 1) / placement.devices)
        most = ANSWERS_AT_ONCE[placement.device.partition(":")[0]]
        return min(prompts * (self.train.sampling.group_size or 1), most)

    def host_memory(self, placement: Placement, device_bytes: int) -> int:
        """Peak host memory on the first node, in the dry run and in training."""
        shape, processes = self.shape, placement.devices // placement.nodes
        precision = self.precision(placement)
        whole, offloaded = weight_bytes(shape, precision), 0.0
        if self.recompute(placement, device_bytes, self.min_tokens) == Recompute.OFFLOAD:
            offloaded = processes * self.min_tokens * checkpoint_bytes(shape, precision)
        if placement.sharded:  # only rank 0 loads the model, and it assembles the export
            state = whole + trained_itemsize(precision) * shape.trainable
            state += optimizer_bytes(shape, self._optimizer, precision)
            held = whole + placement.offload * state * processes / placement.shard_size
        elif self.from_scratch or placement.device == "cpu":
            held = processes * whole
        else:
            held = processes * transfer_bytes(shape, precision)
        return int(held + offloaded) + processes * RUNTIME_BYTES

    def later_host_memory(self, placement: Placement, device_bytes: int) -> int:
        """The same for a stage that runs the trained model."""
        if placement.device == "cpu":
            return int(weight_bytes(self.shape, "fp32")) + RUNTIME_BYTES
        loading = transfer_bytes(self.shape, self.precision(placement))
        return max(loading, streamed_bytes(self.shape, device_bytes)) + RUNTIME_BYTES

    def fits(self, placement: Placement, device_bytes: int) -> bool:
        """Whether a device holds training. The stages after it need no more."""
        return self.min_memory(placement, device_bytes) <= USABLE_SHARE * device_bytes

    def min_memory(
        self, placement: Placement, device_bytes: int, most: Recompute = Recompute.OFFLOAD
    ) -> int:
        """For the smallest micro-batch that the settings allow: one sample of the full length."""
        level = self.recompute(placement, device_bytes, self.min_tokens, most)
        return self.memory(placement, self.min_tokens, level, device_bytes).total

    @property
    def min_tokens(self) -> int:
        return max(self.max_length, self.hardware.micro_batch_tokens or 0)

    def recompute(
        self,
        placement: Placement,
        device_bytes: int,
        tokens: int,
        most: Recompute = Recompute.OFFLOAD,
    ) -> Recompute:
        """The level that a micro-batch takes: the first that fits, up to `most`."""
        first, *further = self.hardware.recompute_levels
        if placement.device == "cpu":  # offloading frees nothing there
            most = min(most, Recompute.TILES)
        levels = [first, *(level for level in further if level <= most)]
        fits = self.max_tokens(placement, device_bytes)
        return next((level for level in levels if tokens <= fits[level]), levels[-1])

    def max_tokens(self, placement: Placement, memory: int) -> dict[Recompute, int]:
        """The largest micro-batch at each level. Only long samples go beyond checkpointing."""
        fixed = replace(self.memory(placement, EFFICIENT_TOKENS.start, True), sampling=0).total
        usable_bytes = max(0, int(memory * FILLED_SHARE) - fixed)
        precision, compiled = self.precision(placement), self.hardware.compiles(placement.device)
        return {
            level: max(
                usable_bytes // max(1, activation_bytes(self.shape, precision, level, compiled)),
                EFFICIENT_TOKENS.start if level else 0,
            )
            for level in Recompute
        }

    def gpu_budget(self, placement: Placement, memory: int) -> tuple[int, int]:
        """The tokens of a micro-batch on a GPU, and the most that fit without recomputation."""
        fits, switch = self.max_tokens(placement, memory), self.hardware.activation_checkpointing
        plain = fits[Recompute.NOTHING]
        if switch == "off" or (switch == "auto" and plain >= EFFICIENT_TOKENS.start):
            return max(1, min(plain, EFFICIENT_TOKENS.stop)), plain
        return min(fits[Recompute.LAYERS], EFFICIENT_TOKENS.stop), plain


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
    """Choose the strategy for given devices. Where nothing fits, take the one of least memory."""
    hardware = workload.hardware
    candidates = _candidates(workload, each_node, nodes)
    usable_bytes = each_node.memory_bytes * USABLE_SHARE
    # Recomputing activations costs more than sharding does, so balanced tries without it first.
    for most in list(Recompute)[hardware.preset == "speed" :]:
        for placement in candidates:
            if workload.min_memory(placement, each_node.memory_bytes, most) <= usable_bytes:
                return _explained(placement, workload, each_node, most, candidates[0])
    return _explained(candidates[-1], workload, each_node, Recompute.OFFLOAD, candidates[0])


def unshardable(shape: "ModelShape", train: TrainSettings) -> str | None:
    """The setting that prevents sharding, if there is one."""
    if shape.quantized:
        return "model.lora.quantize"
    if train.optimizer == "adamw-8bit":
        return "train.optimizer: adamw-8bit"
    return "train.best_by" if train.best_by else None  # it generates with the live model


def require_shardable(shape: "ModelShape", train: TrainSettings) -> None:
    if setting := unshardable(shape, train):
        raise UserError(
            f"A run with {setting} cannot be sharded or offloaded. Remove that setting, or set "
            "hardware.strategy: auto and remove hardware.offload."
        )


def _count_processes(hardware: HardwareSettings, found: Devices) -> tuple[int, int]:
    """The processes per node, and the number of nodes."""
    if "WORLD_SIZE" in os.environ:
        world = int(os.environ["WORLD_SIZE"])
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE", world))
        return per_node, max(1, world // per_node)
    if hardware.slurm:
        return hardware.slurm.gpus_per_node or hardware.devices or 1, hardware.slurm.nodes
    return hardware.devices or (1 if hardware.strategy == "single" else found.count), hardware.nodes


def _candidates(workload: Workload, each_node: Devices, nodes: int) -> list[Placement]:
    """The placements that the settings allow and the engine can run, fastest first."""
    hardware, devices = workload.hardware, each_node.count * nodes
    shardable = not unshardable(workload.shape, workload.train)
    offload = hardware.offload
    if offload is None:
        offload = hardware.preset == "memory_efficient" and each_node.is_gpu and shardable
    strategies: list[Strategy] = _strategies(hardware, devices, nodes, offload and each_node.is_gpu)
    if not shardable and strategies[-1] in ("hybrid", "full"):
        if offload or hardware.strategy != "auto":
            require_shardable(workload.shape, workload.train)
        strategies = ["ddp"]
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
        for strategy in strategies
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
    chosen: Placement, workload: Workload, each: Devices, most: Recompute, fastest: Placement
) -> Placement:
    hardware = workload.hardware
    if chosen.devices == 1:
        why = "there is one device" + (", with the state in CPU memory" if chosen.offload else "")
    elif hardware.strategy != "auto":
        why = "hardware.strategy asks for it"
    elif setting := unshardable(workload.shape, workload.train):
        why = f"a run with {setting} cannot be sharded"
    elif hardware.preset == "memory_efficient":
        why = "the memory_efficient preset shards"
    elif chosen is not fastest:
        need = workload.min_memory(fastest, each.memory_bytes, most)
        why = f"{fastest.strategy} would need {size(need)} on each device"
    else:
        why = "hardware.offload needs sharding" if chosen.offload else "a whole copy fits on each"
    need = workload.min_memory(chosen, each.memory_bytes)  # at the level that the run will take
    reason = f"{why}; the longest sample needs about {size(need)} of {size(each.memory_bytes)}"
    if level := workload.recompute(chosen, each.memory_bytes, workload.min_tokens):
        reason += f" with {level.description}"
    return chosen.model_copy(update={"reason": reason})
