"""A model's own processor, as a run fixes it: the pixels and the tokens that an image becomes.

Among token ids, each position of an image holds one negative id, made from the image's key and the
processor's settings. Equal ids then mean equal inputs, so prefixes are shared and results are
cached as they are for text, and code that does not know about images fails on them.
"""

import json
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..disk.digests import digest_of
from ..errors import UserError
from .markers import KEY_DIGITS
from .store import BadImage, find_store, load_image, store_of

DESCRIPTION = "image_processing"
"""In tokenizer_config.json: all of the processor's settings, so that they go where it goes."""


class Family(NamedTuple):
    processor: str
    resolution: str
    """`tiles`, `pixels` or `fixed`: how the processor chooses an image's tokens."""
    attends_both_ways: bool = False
    has_position_axes: bool = False


_QWEN = {"resolution": "pixels", "attends_both_ways": False, "has_position_axes": True}
FAMILIES = {
    "idefics3": Family("Idefics3Processor", "tiles"),
    "smolvlm": Family("Idefics3Processor", "tiles"),  # its own differs only for video
    "gemma3": Family("Gemma3Processor", "fixed", attends_both_ways=True),
    "llava": Family("LlavaProcessor", "fixed"),
    "qwen2_vl": Family("Qwen2VLProcessor", **_QWEN),
    "qwen2_5_vl": Family("Qwen2_5_VLProcessor", **_QWEN),
    "qwen3_vl": Family("Qwen3VLProcessor", **_QWEN),
    "qwen3_5": Family("Qwen3VLProcessor", **_QWEN),
}
"""By model type. Each is tested against plain transformers, and any other is refused."""

_KNOWN: dict[int, "ImageProcessor"] = {}


class ImageProcessor:
    """Always on Pillow, so that torchvision is not needed and cannot change a pixel."""

    def __init__(self, description: dict[str, Any], salt: int) -> None:
        self.description, self._salt = description, salt
        self.family = FAMILIES[description["family"]]
        self.token_id: int = description["token_id"]
        """The model's own id for a position of an image."""

    @classmethod
    def of(cls, description: dict[str, Any]) -> "ImageProcessor":
        salt = int(digest_of(description, KEY_DIGITS), 16)
        return _KNOWN.setdefault(salt, cls(description, salt))

    def id_of(self, key: str) -> int:
        return -1 - (int(key, 16) ^ self._salt)

    def key_of(self, image_id: int) -> str:
        return f"{(-1 - image_id) ^ self._salt:0{KEY_DIGITS}x}"

    def pixels(self, key: str, **options: Any) -> dict[str, Any]:
        """The tower's inputs for one image."""
        return dict(self.image_processor([load_image(key)], return_tensors="np", **options))

    @cached_property
    def image_processor(self) -> Any:
        import transformers

        settings = self.description["image_processor"]
        name = settings["image_processor_type"].removesuffix("Fast").removesuffix("Pil")
        return getattr(transformers, f"{name}Pil").from_dict(deepcopy(settings))

    def save(self, folder: Path) -> None:
        """As transformers saves a processor, and as its older releases read one."""
        images = self.description["image_processor"]
        whole = self.description["processor"] | {"image_processor": images}
        for name, content in (("processor", whole), ("preprocessor", images)):
            (folder / f"{name}_config.json").write_text(json.dumps(content, indent=2) + "\n")


class ImageTokens:
    """The text that a processor puts in place of each image's placeholder."""

    def __init__(self, processor: ImageProcessor, tokenizer: Any) -> None:
        import transformers

        self.processor = processor
        own = getattr(transformers, processor.family.processor)
        # Without its video processor, which needs torchvision.
        parts = classmethod(lambda _: ["image_processor", "tokenizer"])
        without_video = type(own.__name__, (own,), {"get_attributes": parts})
        settings = processor.description["processor"].items()
        plain = {k: v for k, v in settings if k != "processor_class" and not isinstance(v, dict)}
        self._own = without_video(processor.image_processor, deepcopy(tokenizer), **plain)
        self.placeholder: str = self._own.image_token
        self.token: str = tokenizer.convert_ids_to_tokens(processor.token_id)
        self._by_size: dict[tuple[int, int], str] = {}

    def text(self, key: str) -> str:
        if (size := store_of(key).size(key)) not in self._by_size:
            tiled = (
                {"return_row_col_info": True} if self.processor.family.resolution == "tiles" else {}
            )
            try:
                inputs = self.processor.pixels(key, **tiled)
            except ValueError as error:
                raise BadImage(f"is refused by the model's processor ({error})") from None
            self._by_size[size] = self._own.replace_image_token(inputs, 0)
        return self._by_size[size]

    def count(self, key: str) -> int:
        """The positions that the tower fills."""
        return self.text(key).count(self.token)

    def with_image_ids(self, ids: np.ndarray, keys: list[str]) -> np.ndarray:
        """`ids` are of a chat with these images, or of its first turns."""
        slots = np.flatnonzero(ids == self.processor.token_id)
        own = np.repeat([*map(self.processor.id_of, keys)], [*map(self.count, keys)])
        ids = ids.astype(np.int64)
        ids[slots] = own[: len(slots)]
        return ids


def processor_of(tokenizer: Any) -> ImageProcessor | None:
    description = tokenizer.init_kwargs.get(DESCRIPTION)
    return ImageProcessor.of(description) if description else None


def open_processor(tokenizer_folder: Path) -> None:
    """Make the processor of a saved tokenizer known to this process."""
    if (path := tokenizer_folder / "tokenizer_config.json").exists() and (
        description := json.loads(path.read_bytes()).get(DESCRIPTION)
    ):
        ImageProcessor.of(description)


def locate(image_id: int) -> tuple[ImageProcessor, str]:
    """The processor and the key that an id was made from."""
    for processor in [*_KNOWN.values()]:
        if find_store(key := processor.key_of(image_id)) is not None:
            return processor, key
    raise UserError(
        "The tokens refer to an image that is not stored beside them. Copy their whole folder, or "
        "prepare the data again."
    )
