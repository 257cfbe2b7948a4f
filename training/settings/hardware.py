"""Where training runs, and how a step is split to fit. None of it changes a step's result."""

from enum import IntEnum
from typing import Literal

from .section import Section, setting
from .slurm import SlurmSettings

TILE_TOKENS = 8192


class Recompute(IntEnum):
    """How far a micro-batch trades time for memory. Each level includes those before it."""

    NOTHING = 0
    LAYERS = 1  # activation checkpointing
    TILES = 2  # feed-forward blocks and norms take TILE_TOKENS at a time
    OFFLOAD = 3  # each layer's input waits in the host's memory

    @property
    def description(self) -> str:
        tiles = "activation checkpointing in tiles"
        return ("no recomputation", "activation checkpointing", tiles, f"{tiles}, offloaded")[self]


_MIN_RECOMPUTE = {"on": Recompute.LAYERS, "tiled": Recompute.TILES, "offload": Recompute.OFFLOAD}


class HardwareSettings(Section):
    """Devices, parallelism and memory. A change here never retrains."""

    affects = ("dry_run",)

    device: str = setting("auto", "auto, cpu, cuda or cuda:N.", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    devices: int | None = setting(
        None, "Processes on each machine. By default, one a GPU, or one on a CPU.", ge=1
    )
    nodes: int = setting(
        1, "Machines that train together. Each of the others runs `fournee join NAME`.", ge=1
    )
    rendezvous: str | None = setting(
        None,
        "HOST:PORT at which the other machines reach this one. By default, its name and 29400.",
        pattern=r"^[^\s:]+:\d+$",
        affects=(),
    )
    strategy: Literal["auto", "single", "ddp", "hybrid", "full"] = setting(
        "auto", "The parallel strategy; full is FSDP. auto takes the fastest that fits."
    )
    preset: Literal["balanced", "speed", "memory_efficient"] = setting(
        "balanced", "What auto favours: speed takes DDP whenever it fits; memory_efficient shards."
    )
    shard_size: int | None = setting(
        None, "With hybrid: the devices that share one copy. By default, one machine's.", ge=1
    )
    zero: Literal[2, 3] = setting(
        3, "The ZeRO stage: 3 reshards a layer's weights after its forward pass; 2 keeps them."
    )
    wrap_size: int | None = setting(
        None, "When sharded: shard each module of this many parameters, not each layer.", ge=1
    )
    prefetch_layers: int = setting(1, "When sharded: layers gathered ahead of their use.", ge=1)
    offload: bool | None = setting(
        None, "When sharded: hold the state in CPU memory. By default, as the preset says."
    )
    checkpoint_layout: Literal["sharded", "full"] = setting(
        "sharded", "When sharded: each device writes its part, or one writes everything."
    )
    bucket_mb: int | None = setting(
        None, "DDP's gradient bucket. By default 25, or 100 with the speed preset.", ge=1
    )
    find_unused_parameters: bool = setting(False, "DDP: some parameters may get no gradient.")
    broadcast_buffers: bool = setting(False, "DDP: copy the first device's buffers each step.")
    timeout_seconds: float = setting(
        600.0, "A device that is silent for this long ends the job.", gt=0, affects=()
    )

    micro_batch_tokens: int | None = setting(
        None, "Tokens in one micro-batch. By default, found from the device's memory.", ge=1
    )
    micro_batch_size: int | None = setting(None, "At most this many samples a micro-batch.", ge=1)
    accumulation: int | None = setting(
        None, "Gradient accumulation: at least this many micro-batches a step on each device.", ge=1
    )
    activation_checkpointing: Literal["auto", "on", "off", "tiled", "offload"] = setting(
        "auto",
        "Recompute activations. auto does so for micro-batches that need it, then runs "
        "feed-forward blocks in tiles, then moves checkpointed activations to the host. on, tiled "
        "and offload start at that level.",
    )
    compile: Literal["auto", "on", "off"] = setting(
        "auto", "torch.compile each layer. auto does so on a GPU."
    )
    fast_path: bool = setting(True, "Pack samples with no padding where the architecture allows.")
    workers: int = setting(1, "Data loader threads.", ge=0, affects=())
    prefetch: int = setting(2, "Batches that each worker prefetches.", ge=1, affects=())

    accelerate_config: str | None = setting(
        None, "An accelerate config file to take the devices, machines and strategy from."
    )
    slurm: SlurmSettings | None = setting(None, "Train as a Slurm job.")

    @property
    def recompute_levels(self) -> list[Recompute]:
        """Those that `activation_checkpointing` allows, fastest first."""
        if self.activation_checkpointing == "off":
            return [Recompute.NOTHING]
        return list(Recompute)[_MIN_RECOMPUTE.get(self.activation_checkpointing, 0) :]

    def compiles(self, device: str) -> bool:
        """Whether a language model's layers are compiled on this device."""
        return self.compile == "on" or (self.compile == "auto" and device != "cpu")

    def local_files(self) -> dict[str, list[str]]:
        return {"dry_run": [self.accelerate_config]} if self.accelerate_config else {}
