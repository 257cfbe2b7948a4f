"""The processes that train together, and their collectives on host values."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..errors import UserError
from ..records import Placement


@dataclass(frozen=True)
class World:
    """These collectives use gloo, between the hosts, so they never synchronise with a GPU."""

    device: torch.device
    rank: int = 0
    size: int = 1
    group: Any = None

    @classmethod
    def join(cls, placement: Placement, timeout_seconds: float) -> "World":
        """Join the processes that torchrun's environment variables describe, if there are any."""
        device = torch.device(placement.device)
        if device.type == "cuda":
            local_rank = int(os.environ.get("LOCAL_RANK", "0"))
            device = torch.device("cuda", local_rank if device.index is None else device.index)
            torch.cuda.set_device(device)
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        if placement.devices == 1:
            if placement.offload and not dist.is_initialized():  # offloading is FSDP's work
                store = dist.HashStore()  # pyright: ignore[reportPrivateImportUsage]
                dist.init_process_group(backend, store=store, rank=0, world_size=1)
            return cls(device)
        timeout = timedelta(seconds=timeout_seconds)
        if not dist.is_initialized():
            if "RANK" not in os.environ:
                raise UserError("Start one process a device, with torchrun or accelerate launch.")
            dist.init_process_group(backend, timeout=timeout)
        group = dist.new_group(backend="gloo", timeout=timeout)
        return cls(device, dist.get_rank(), dist.get_world_size(), group)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def new_group(self, timeout_seconds: float) -> "World":
        """The same processes, in a new group: for another thread, or a longer timeout."""
        if self.size == 1:
            return self
        group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_seconds))
        return World(self.device, self.rank, self.size, group)

    def sum(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.MAX)

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, by rank."""
        if self.size == 1:
            return [value]
        values = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def broadcast(self, value: Any) -> Any:
        """The main process's value. It is a barrier too."""
        return self.gather(value if self.is_main else None)[0]

    def barrier(self) -> None:
        self.gather(None)

    def leave(self) -> None:
        if self.size > 1:
            dist.destroy_process_group()

    def _reduce(self, values: Sequence[float], operation: Any) -> list[float]:
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, operation, group=self.group)
        return tensor.tolist()
