"""Weight files whose contents are a hole, which takes no disk and no memory."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from tests.tiny import tiny_tokenizer

_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16"}
_WEIGHTS_PER_FILE = 18  # Linux refuses to map one file that is larger than its memory


def write_empty_model(folder: Path, config: Any, dtype: torch.dtype = torch.float32) -> None:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.config.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    weights = dict(model.named_parameters())
    files = {name: f"model-{n // _WEIGHTS_PER_FILE}.safetensors" for n, name in enumerate(weights)}
    for file in set(files.values()):
        write_sparse({name: weights[name] for name in files if files[name] == file}, folder / file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def write_sparse(tensors: Mapping[str, Tensor], path: str | Path) -> None:
    entries, end = {}, 0
    for name, tensor in tensors.items():
        offsets = [end, end := end + tensor.nbytes]
        entries[name] = {
            "dtype": _DTYPES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with Path(path).open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)
