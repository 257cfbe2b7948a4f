"""Distributes a model over the devices: replicated (DDP), or sharded (FSDP2)."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from inspect import signature
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..models.layers import repeated_layers, swapped
from ..records import Placement
from ..settings.hardware import HardwareSettings
from ..system.internals import reset_ddp_reducer
from . import shards
from .world import World

_SYNC_BUFFERS = "forward_sync_buffers"
if _SYNC_BUFFERS not in signature(DistributedDataParallel).parameters:
    _SYNC_BUFFERS = "broadcast_buffers"  # its name in torch 2.11


class Unwrapped:
    """One device holds everything. The other strategies differ from this as little as they can."""

    sharded = False

    def __init__(self, module: nn.Module, world: World) -> None:
        self.module, self.world = module, world
        self.forward: nn.Module = module

    def begin(self, idle_weights: bool) -> None:
        """Call this once before the first step, saying whether some weights get no gradient."""

    def clear_gradients(self) -> None:
        self.module.zero_grad()

    @contextmanager
    def accumulating(self, last: bool) -> Iterator[None]:
        """Hold this over a micro-batch. Gradients are reduced with the `last` one."""
        yield

    def abandon_step(self) -> None:
        """Every device must call this together."""
        self.module.zero_grad()

    def reshard(self) -> None:
        """Put the parameters back as the optimizer knows them, after forward-only work."""

    def gathered(self) -> nn.Module:
        """A module with all the weights, on every device, to sample from. All must call this."""
        return self.module

    def assemble(self) -> nn.Module | None:
        """A plain module with all the weights, on the main process. All must call this."""
        return self.module if self.world.is_main else None

    def broadcast_weights(self, values: dict[str, Tensor]) -> None:
        """Set each weight and buffer to the main process's `values`, one tensor at a time."""
        for name, tensor in named_tensors(self.module):
            if hasattr(tensor, "quant_state"):  # frozen, and another device may round it otherwise
                continue
            if self.world.is_main:
                value = values[name].detach().to(self.world.device, tensor.dtype).contiguous()
            else:
                value = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.world.device)
            if self.world.size > 1:
                dist.broadcast(value, src=0)
            shards.fill(tensor, value)


class Replicated(Unwrapped):
    def __init__(
        self, module: nn.Module, world: World, placement: Placement, hardware: HardwareSettings
    ) -> None:
        super().__init__(module, world)
        self.placement, self.hardware = placement, hardware
        self._in_buckets: dict[Tensor, Tensor] = {}

    def begin(self, idle_weights: bool) -> None:
        idle_weights |= self.hardware.find_unused_parameters
        syncing: dict[str, Any] = {_SYNC_BUFFERS: self.hardware.broadcast_buffers}
        self.forward = self.ddp = DistributedDataParallel(
            self.module,
            bucket_cap_mb=self.placement.bucket_mb,
            find_unused_parameters=idle_weights,
            gradient_as_bucket_view=True,
            **syncing,
        )
        if not idle_weights:  # those need a gradient of None, or the optimizer would move them
            self._move_gradients_into_buckets()

    def clear_gradients(self) -> None:
        """A gradient set to None would be made anew, as a second copy beside its bucket."""
        super().clear_gradients()
        for parameter, gradient in self._in_buckets.items():
            parameter.grad = gradient.zero_()

    def _move_gradients_into_buckets(self) -> None:
        """DDP does so as it reduces, and lays its buckets out again after the first time."""
        trained = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        self._in_buckets = {}
        with swapped({self.module: lambda: sum(parameter.sum() for parameter in trained)}):
            for _ in range(2):
                self.module.zero_grad()
                self.ddp().backward()
        self._in_buckets = {p: p.grad for p in trained if p.grad is not None}

    @contextmanager
    def accumulating(self, last: bool) -> Iterator[None]:
        with nullcontext() if last else self.ddp.no_sync():
            yield

    def abandon_step(self) -> None:
        super().abandon_step()
        # Devices stopped at different places: one that had come to the last backward pass would
        # reduce on its next, alone.
        reset_ddp_reducer(self.ddp)
        if self._in_buckets:  # or they would keep the old buckets alive beside the new
            self._move_gradients_into_buckets()


class Sharded(Unwrapped):
    """Only the main process's `module` needs weights; the others' may be on the meta device."""

    sharded = True

    def __init__(
        self,
        module: nn.Module,
        world: World,
        placement: Placement,
        hardware: HardwareSettings,
        dtype: torch.dtype,
    ) -> None:
        from torch.distributed import fsdp
        from torch.distributed.device_mesh import init_device_mesh

        super().__init__(module, world)
        self.zero = hardware.zero
        weights = {name: tensor.detach() for name, tensor in named_tensors(module)}
        self._template = _with_tensors(module, {n: t.to("meta") for n, t in weights.items()})

        copies = world.size // placement.shard_size if placement.strategy == "hybrid" else 1
        sizes = {"copy": copies} if copies > 1 else {}
        sizes["shard"] = world.size // copies
        mesh = init_device_mesh(
            world.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes)
        )
        on_gpu = world.device.type == "cuda"
        options: dict[str, Any] = {
            "mesh": mesh,
            "reshard_after_forward": hardware.zero == 3,
            "mp_policy": fsdp.MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
            "offload_policy": (
                fsdp.CPUOffloadPolicy(on_gpu) if placement.offload else fsdp.OffloadPolicy()
            ),
        }
        units: list[Any] = _units(module, hardware.wrap_size)
        for unit in [*units, module]:
            fsdp.fully_shard(unit, **options)
        if hardware.prefetch_layers > 1:
            for place, unit in enumerate(units):
                unit.set_modules_to_forward_prefetch(units[place + 1 :][: hardware.prefetch_layers])
                unit.set_modules_to_backward_prefetch(
                    units[:place][::-1][: hardware.prefetch_layers]
                )

        if any(tensor.is_meta for tensor in weights.values()):
            module.to_empty(device="cpu" if placement.offload else world.device)
        for buffer in module.buffers():
            buffer.data = buffer.data.to(world.device)
        self.broadcast_weights(weights)
        self.root: Any = module

    @contextmanager
    def accumulating(self, last: bool) -> Iterator[None]:
        # Reducing only once means holding whole gradients, which ZeRO-3 is chosen to avoid.
        self.root.set_requires_gradient_sync(last or self.zero == 3)
        self.root.set_requires_all_reduce(last)
        yield

    def reshard(self) -> None:
        for unit in self.root.modules():
            if hasattr(unit, "reshard"):
                unit.reshard()

    def gathered(self) -> nn.Module:
        device = self.world.device
        weights = {name: shards.whole(t).to(device) for name, t in named_tensors(self.module)}
        return _with_tensors(self._template, weights)

    def assemble(self) -> nn.Module | None:
        weights = {}
        for name, tensor in named_tensors(self.module):
            gathered = shards.whole(tensor)
            if self.world.is_main:
                weights[name] = gathered.cpu()
        return _with_tensors(self._template, weights) if self.world.is_main else None


def distribute(
    module: nn.Module,
    world: World,
    placement: Placement,
    hardware: HardwareSettings,
    dtype: torch.dtype,
) -> Unwrapped:
    if world.size == 1 and not placement.offload:
        return Unwrapped(module.to(world.device), world)
    if placement.strategy in ("single", "ddp"):
        return Replicated(module.to(world.device), world, placement, hardware)
    return Sharded(module, world, placement, hardware, dtype)


def named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return chain(module.named_parameters(), module.named_buffers())


def _units(module: nn.Module, size: int | None) -> list[nn.Module]:
    """What is gathered as one: each layer, or the smallest parts of a layer that reach `size`."""

    def split(unit: nn.Module) -> list[nn.Module]:
        parts = [part for child in unit.children() for part in split(child)]
        callable_ = type(unit).forward is not nn.Module.forward
        large = sum(parameter.numel() for parameter in unit.parameters()) >= (size or 0)
        return parts or ([unit] if large and callable_ else [])

    layers = repeated_layers(module)
    return [unit for layer in layers for unit in split(layer)] if size else layers


def _with_tensors(module: nn.Module, tensors: dict[str, Tensor]) -> nn.Module:
    """A copy of `module` that holds `tensors` in place of its own, with tied weights still tied."""
    memo: dict[int, Any] = {id(buffer): tensors[name] for name, buffer in module.named_buffers()}
    for name, parameter in module.named_parameters():
        memo[id(parameter)] = nn.Parameter(tensors[name], parameter.requires_grad)
    return deepcopy(module, memo)
