"""Writes a model's weights a few layers at a time, so that memory does not grow with its depth."""

from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from .lora import without_adapter_shell
from .merging import merge_layers
from .portable import json_text
from .weights import free_weights

SHARD_BYTES = 2**31  # on the host at once, unless one layer is larger


def save_merged(model: Any, folder: Path, dtype: torch.dtype) -> None:
    """The files of `save_pretrained`, with any adapter merged in. It frees what it has written."""
    causal, shards = without_adapter_shell(model), _Shards(folder)
    names = {module: f"{name}." for name, module in causal.named_modules()}
    # transformers stores a tied weight once, if it is given all of its names together.
    uses = Counter(weight for _, weight in causal.named_parameters(remove_duplicate=False))
    tied = {id(weight) for weight, count in uses.items() if count > 1}
    del uses
    taken: set[str] = set()
    pending: dict[str, Tensor] = {}
    for part in merge_layers(model, dtype):
        is_last = part is causal
        state = part.state_dict(prefix="" if is_last else names[part], keep_vars=True)
        own = {n: t for n, t in state.items() if n not in taken and (is_last or id(t) not in tied)}
        if pending and _bytes(pending) + _bytes(own) > SHARD_BYTES:
            shards.write(causal, pending)
            pending = {}
        pending |= own
        taken |= own.keys()
    shards.write(causal, pending)
    shards.finish()


class _Shards:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.total_bytes = folder, 0
        self.files: list[Path] = []

    def write(self, causal: Any, weights: dict[str, Tensor]) -> None:
        """Through transformers, which restores the names and layouts that the family stores."""
        with TemporaryDirectory(dir=self.folder) as scratch:
            state = {name: weight.detach() for name, weight in weights.items()}
            causal.save_pretrained(scratch, state_dict=state, max_shard_size=SHARD_BYTES)
            for file in sorted(Path(scratch).iterdir()):
                if file.suffix == ".safetensors":
                    self.files.append(file.replace(self.folder / f".shard-{len(self.files)}"))
                elif file.name != SAFE_WEIGHTS_INDEX_NAME:
                    file.replace(self.folder / file.name)
        self.total_bytes += _bytes(weights)
        free_weights(
            weight for weight in weights.values() if isinstance(weight, torch.nn.Parameter)
        )

    def finish(self) -> None:
        if len(self.files) == 1:
            self.files[0].replace(self.folder / SAFE_WEIGHTS_NAME)
            return
        weight_map = {}
        for number, file in enumerate(self.files, 1):
            name = f"model-{number:05}-of-{len(self.files):05}.safetensors"
            with safe_open(file.replace(self.folder / name), "pt") as shard:
                weight_map |= dict.fromkeys(shard.keys(), name)
        index = {"metadata": {"total_size": self.total_bytes}, "weight_map": weight_map}
        (self.folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json_text(index))


def _bytes(weights: dict[str, Tensor]) -> int:
    return sum(weight.nbytes for weight in set(weights.values()))
