"""What the vision tower makes of an image. While the tower is frozen, that is kept on disk."""

import hashlib
import shutil
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from ..disk.files import write_atomically
from ..errors import UserError
from ..images.processor import locate
from ..images.store import features_folder
from ..models.towers import towers

_FORMAT = 1
_DISK_SHARE = 0.25  # of what is free, at most: checkpoints need the rest
_DECODED_AT_ONCE = 8

Features = dict[str, Tensor]
"""`embeddings` is [1 + layers that also take the image, its tokens, width]. Where positions have
several axes, `grid` is the image's extent along them."""

_DIGESTS: WeakKeyDictionary[Any, dict[str, str]] = WeakKeyDictionary()
_CACHING_SECONDS: WeakKeyDictionary[Any, float] = WeakKeyDictionary()


def image_features(model: Any, image_ids: Sequence[int]) -> list[Features]:
    """Each image is encoded alone, so its features are the same in any batch and after a resume."""
    parts = list(towers(model).values())
    is_frozen = not any(weight.requires_grad for part in parts for weight in part.parameters())
    folder = features_folder() / _tower_digest(model, parts) if is_frozen else None
    found = {one: folder and _read(folder / f"{-one:x}") for one in image_ids}
    missing = [one for one in image_ids if not found[one]]
    for part in parts if is_frozen else ():
        part.eval()
    began = time.perf_counter()
    with ThreadPoolExecutor(_DECODED_AT_ONCE) as pool:
        for start in range(0, len(missing), _DECODED_AT_ONCE):
            chosen = missing[start : start + _DECODED_AT_ONCE]
            for one, pixels in zip(chosen, pool.map(_pixels, chosen), strict=True):
                found[one] = features = _encode(model, pixels)
                if folder:
                    _write(folder / f"{-one:x}", features)
    if folder and model.training:
        _CACHING_SECONDS[model] = _CACHING_SECONDS.get(model, 0.0) + time.perf_counter() - began
    return [features for features in found.values() if features]


def caching_seconds() -> float:
    """What training has spent so far on encoding images that it will not encode again."""
    return sum(_CACHING_SECONDS.values())


def refuse_other_family(model: Any, image_id: int) -> None:
    if (family := locate(image_id)[0].description["family"]) != model.config.model_type:
        raise UserError(
            f"The images were prepared for a {family} model, and this is a "
            f"{model.config.model_type} model. Use the model's own tokenizer."
        )


def _pixels(image_id: int) -> dict[str, Tensor]:
    processor, key = locate(image_id)
    arrays = processor.pixels(key).items()
    return {name: torch.from_numpy(array) for name, array in arrays if name != "num_crops"}


def _encode(model: Any, pixels: dict[str, Tensor]) -> Features:
    embedding = next(model.get_input_embeddings().parameters())
    inputs = {name: tensor.to(embedding.device) for name, tensor in pixels.items()}
    output = model.base_model.get_image_features(**inputs, return_dict=True)
    levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    features = {"embeddings": torch.stack([level[0].flatten(0, -2) for level in levels])}
    return features | ({"grid": grid} if (grid := pixels.get("image_grid_thw")) is not None else {})


def _tower_digest(model: Any, parts: list[Any]) -> str:
    """Of the weights and the arithmetic, so a trained model shares its base's features."""
    weights = [weight for part in parts for weight in part.parameters()]
    device = weights[0].device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    arithmetic = f"{_FORMAT} {device} {weights[0].dtype} {dtype}"
    known = _DIGESTS.setdefault(model, {})
    if arithmetic not in known:
        options = {k: v for k, v in model.config.to_dict().items() if "vision_feature" in k}
        digest = hashlib.sha256(f"{arithmetic} {sorted(options.items())}".encode())
        for weight in weights:
            digest.update(weight.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
        known[arithmetic] = digest.hexdigest()[:24]
    return known[arithmetic]


def _read(path: Path) -> Features | None:
    with suppress(OSError, SafetensorError):
        return load_file(path)
    return None


def _write(path: Path, features: Features) -> None:
    """The cache only saves time, so a disk that is full or read-only is not an error."""
    with suppress(OSError):
        room = _room(features_folder())
        if room[0] > 0:
            write_atomically(path, content := save({k: v.cpu() for k, v in features.items()}))
            room[0] -= len(content)


@cache
def _room(folder: Path) -> list[float]:
    """The bytes that this process may still add."""
    folder.mkdir(parents=True, exist_ok=True)
    held = sum(file.stat().st_size for file in folder.glob("*/[!.]*"))
    return [_DISK_SHARE * (shutil.disk_usage(folder).free + held) - held]
