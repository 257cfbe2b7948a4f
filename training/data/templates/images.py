"""A chat template for turns with images, and the processor that a run takes from its model."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import UserError
from ...images.markers import as_parts, keys_in
from ...images.processor import DESCRIPTION, FAMILIES, ImageTokens
from ...images.store import BadImage, find_store, store_of
from ...network.hub import hub_errors
from ...settings.data import DataSettings
from ..shapes.turns import Message
from ..sources.records import RowError
from .probes import USER
from .special_tokens import starts_with_bos
from .template import Template

_DEFAULT_SIDE = 1024  # for processors that take any size, of which some allow 16,000 tokens
_MAX_TILES = 4  # on a side
_PERCENTILE = 90


class ImageTemplate(Template):
    """Renders as the processor does: images are parts, and then become their tokens."""

    def __init__(self, tokenizer: Any, images: ImageTokens) -> None:
        super().__init__(tokenizer)
        self._images = images

    def render(
        self, messages: list[Message], tools: Any = None, prompt: bool = False, **options: Any
    ) -> str:
        if not (keys := keys_in(messages)):
            return super().render(messages, tools, prompt, **options)
        if any(find_store(key) is None for key in keys):
            raise RowError("its text holds the marker of an image that it does not have")
        text = super().render(list(map(as_parts, messages)), tools, prompt, **options)
        first, *rest = text.split(self._images.placeholder)
        if len(rest) != len(keys):
            raise RowError(f"the chat template writes {len(rest)} of its {len(keys)} image(s)")
        try:
            pairs = zip(keys, rest, strict=True)
            return first + "".join(self._images.text(key) + after for key, after in pairs)
        except BadImage as error:
            raise RowError(f"an image {error}") from None


def adopt_processor(tokenizer: Any, settings: DataSettings, images: Sequence[str]) -> None:
    """Give `tokenizer` the processor and the template of the model that it was loaded from.

    `images` are the keys of some training images, whose sizes choose the default resolution.
    """
    from transformers import ImageProcessingMixin, PreTrainedConfig, ProcessorMixin

    name, at = tokenizer.name_or_path, {"revision": getattr(tokenizer, "revision", None)}
    try:
        with hub_errors(f"The model {name}"):
            config = PreTrainedConfig.get_config_dict(name, **at)[0]
            _refuse_unknown_family(name, config)
            own = ProcessorMixin.get_processor_dict(name, **at)[0]
            image_processor = ImageProcessingMixin.get_image_processor_dict(name, **at)[0]
    except (OSError, ValueError) as error:
        reason = " ".join(str(error).split())[:200]
        raise UserError(f"The rows have images, and {name} has no processor ({reason}).") from error
    if template := own.pop("chat_template", None):
        tokenizer.chat_template = template
    own.pop("image_processor", None)
    family = FAMILIES[config["model_type"]]
    own.setdefault("processor_class", image_processor.get("processor_class", family.processor))
    resolution = _resolution(family.resolution, image_processor, settings.max_image_size, images)
    tokenizer.init_kwargs[DESCRIPTION] = {
        "family": config["model_type"],
        "token_id": config.get("image_token_id", config.get("image_token_index")),
        "processor": own,
        "image_processor": image_processor | resolution,
    }


def with_processors_bos(source: str, tokenizer: Any) -> str:
    """A processor adds the first token unless the template writes it."""
    if not starts_with_bos(tokenizer) or Template(tokenizer).attempt([USER]).startswith(
        tokenizer.bos_token
    ):
        return source
    return "{{ bos_token }}" + source


def _refuse_unknown_family(name: str, config: dict[str, Any]) -> None:
    family, tower = config.get("model_type"), config.get("vision_config")
    is_pixtral = (tower or {}).get("model_type") == "pixtral"  # a LLaVA with other tokens
    if family in FAMILIES and tower and not is_pixtral:
        return
    kind = "pixtral" if is_pixtral else family
    why = f"is a {kind} model, whose images are not supported" if tower else "reads only text"
    raise UserError(
        f"The rows have images, and {name} {why}. Choose a model of one of these types: "
        f"{', '.join(FAMILIES)}, such as HuggingFaceTB/SmolVLM-256M-Instruct. To learn the text "
        "alone, list the images' column in data.ignore_columns."
    )


def _resolution(
    kind: str, own: dict[str, Any], side: int | None, images: Sequence[str]
) -> dict[str, Any]:
    """The changes to an image processor's settings. One choice has to serve every image, since
    the export's processor must make the same tokens."""
    if kind == "fixed":
        if side:
            raise UserError(
                "data.max_image_size does nothing for this model, whose tower reads every image "
                "at one size. Remove it."
            )
        return {"do_pan_and_scan": False} if own.get("do_pan_and_scan") else {}
    size = own.get("size") or {}
    if kind == "pixels":
        least = own.get("min_pixels") or size.get("shortest_edge") or 56**2
        most = own.get("max_pixels") or size.get("longest_edge") or _DEFAULT_SIDE**2
        most = side**2 if side else min(most, _DEFAULT_SIDE**2)
        bounds = {"shortest_edge": min(least, most), "longest_edge": most}
        return {"size": bounds, "min_pixels": min(least, most), "max_pixels": most}
    tile = own["max_image_size"]["longest_edge"]
    if side:
        tiles = max(1, min(side // tile, _MAX_TILES))
    else:
        typical = np.percentile([max(store_of(key).size(key)) for key in images], _PERCENTILE)
        allowed = size["longest_edge"] // tile if own.get("do_image_splitting", True) else 1
        tiles = max(1, min(math.ceil(typical / tile), allowed))
    return {"size": {"longest_edge": tiles * tile}, "do_image_splitting": tiles > 1}
