"""Weights and optimizer state as safetensors files that any number of devices can read.

Each device writes the rows that it holds. A file's metadata says where its rows start.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from ..disk.files import flush_to_disk
from ..distributed import shards
from ..errors import UserError

PART_BYTES = 2**30  # what a save holds on the host at once, unless one tensor is larger


@dataclass
class Part:
    """What one device writes to one file."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    first_rows: dict[str, int] = field(default_factory=dict)
    numbers: dict[str, Any] = field(default_factory=dict)  # state that is not a tensor

    def write(self, path: Path) -> None:
        """Releases the tensors, so that the next part can use their memory."""
        notes = {"first_rows": json.dumps(self.first_rows), "numbers": json.dumps(self.numbers)}
        save_file(self.tensors, path, notes)
        self.tensors.clear()
        flush_to_disk(path)
        with safe_open(path, "pt"):  # refuses a file that is shorter than its header says
            pass


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """The trainable weights: with LoRA, the adapter alone."""
    persistent = model.state_dict().keys()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in persistent}
    return buffers | {name: p for name, p in model.named_parameters() if p.requires_grad}


def state_of(model: nn.Module, optimizers: Sequence[Optimizer]) -> dict[str, Any]:
    return {
        f"{name}/{key}": value
        for optimizer, _, name, parameter in _optimised(model, optimizers)
        for key, value in optimizer.state.get(parameter, {}).items()
    }


def take_parts(values: dict[str, Any], rank: int, *, gather: bool, copy: bool) -> Iterator[Part]:
    """This device's share, brought to the host one part at a time.

    With `gather` rank 0 takes all, and every device must go through to the end. With `copy`
    training may continue.
    """
    numbers = {key: value for key, value in values.items() if not isinstance(value, Tensor)}
    part, held = Part(numbers=numbers if rank == 0 else {}), 0
    for key in (key for key in values if key not in numbers):
        tensor = shards.whole(values[key]) if gather else values[key]
        if not shards.is_first_copy(tensor, rank):
            continue
        rows = shards.local(tensor)
        if held and held + rows.nbytes > PART_BYTES:
            yield part
            part, held = Part(), 0
        # Optimizers share small tensors between parameters, which safetensors refuses.
        part.tensors[key] = rows.to("cpu", copy=copy or tensor.numel() <= 256).contiguous()
        part.first_rows[key] = shards.first_row(tensor)
        held += rows.nbytes
    if part.tensors or rank == 0:
        yield part


def saved_weight_names(checkpoint: Path) -> set[str]:
    return set(_Saved(checkpoint, "weights").pieces)


def load_weights(folder: Path, model: nn.Module) -> None:
    saved = _Saved(folder, "weights")
    weights = weights_of(model)
    for name in weights.keys() | saved.pieces.keys():
        if name not in weights or saved.shape(name) != tuple(weights[name].shape):
            raise UserError(
                f"{folder} was saved from another model: {name} does not match. "
                "Name a checkpoint of this model."
            )
    for name, tensor in weights.items():
        saved.read_into(name, tensor)


def load_optimizers(folder: Path, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    saved = _Saved(folder, "optimizer")
    keys = defaultdict(list)
    for full_key in [*saved.pieces, *saved.numbers]:
        keys[full_key.rpartition("/")[0]].append(full_key)
    for optimizer, group, name, parameter in _optimised(model, optimizers):
        state = optimizer.state[parameter] = {}
        for full_key in keys[name]:
            key = full_key.rpartition("/")[2]
            if full_key in saved.numbers:
                state[key] = saved.numbers[full_key]
                continue
            shape, dtype = saved.shape(full_key), saved.dtype(full_key)
            if shape == tuple(parameter.shape) and key != "step":
                state[key] = torch.empty_like(parameter, dtype=dtype, requires_grad=False)
            else:
                on_host = key == "step" and not (group.get("fused") or group.get("capturable"))
                device = "cpu" if on_host else parameter.device
                state[key] = torch.empty(shape or (), dtype=dtype, device=device)
            saved.read_into(full_key, state[key])


def _optimised(
    model: nn.Module, optimizers: Sequence[Optimizer]
) -> Iterator[tuple[Optimizer, dict[str, Any], str, Tensor]]:
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                yield optimizer, group, names[id(parameter)], parameter


class _Saved:
    """The tensors of one kind in a checkpoint, whichever devices wrote them."""

    def __init__(self, folder: Path, kind: str) -> None:
        self.pieces: dict[str, list[tuple[int, Any]]] = {}
        self.numbers: dict[str, Any] = {}
        for path in sorted(folder.glob(f"{kind}-*.safetensors")):
            # Plain reads, as mapped pages would count as memory until the whole file is closed.
            file = safe_open(path, "pt", backend="pread")
            self.numbers |= json.loads(file.metadata()["numbers"])
            for key, first_row in json.loads(file.metadata()["first_rows"]).items():
                self.pieces.setdefault(key, []).append((first_row, file))

    def shape(self, key: str) -> tuple[int, ...] | None:
        shapes = [file.get_slice(key).get_shape() for _, file in self.pieces.get(key, [])]
        if not shapes:
            return None
        return (sum(shape[0] for shape in shapes), *shapes[0][1:]) if shapes[0] else ()

    def dtype(self, key: str) -> torch.dtype:
        file = self.pieces[key][0][1]
        return (file.get_slice(key)[:1] if self.shape(key) else file.get_tensor(key)).dtype

    def read_into(self, key: str, tensor: Tensor) -> None:
        rows, start = shards.local(tensor), shards.first_row(tensor)
        for first, file in self.pieces[key]:
            if not rows.ndim:
                rows.copy_(file.get_tensor(key))
                continue
            piece = file.get_slice(key)
            low, high = max(start, first), min(start + len(rows), first + piece.get_shape()[0])
            if low < high:
                rows[low - start : high - start].copy_(piece[low - first : high - first])
