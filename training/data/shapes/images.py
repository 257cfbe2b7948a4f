"""A record's images, in a column or as parts of its turns, become markers in the turns' text."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...images.markers import IMAGES_EDITION, OBJECT, keys_in, marker
from ...settings.data import Source
from ..sources.json_files import parse
from ..sources.records import RowError
from .fields import find_column, is_blank, plain_name, split_path, value_at
from .turns import Message

ReadImage = Callable[[Any], str]
"""From a path, a URL or bytes to the key of the image, which it stores."""

IMAGE_NAMES = "image images img imagepath imageurl picture"
_PART_TYPES = ("image", "image_url", "input_image")
_PART_KEYS = ("image", "image_url", "url", "path", "base64", "source")
_SLOT = f"{OBJECT}[image]"  # a part that stands for the next image of the column
_TAG = re.compile(r"<image>\n?")


def image_column(names: Sequence[str], source: Source) -> str | None:
    if source.columns.image is not None:
        return source.columns.image or None
    usual = [name for name in names if plain_name(name) in IMAGE_NAMES.split()]
    if not usual or source.edition < IMAGES_EDITION:
        return None
    given = (*source.ignore_columns, *(path for _, path in source.columns if path))
    taken = {split_path(names, path)[0] for path in given}
    free = [name for name in usual if name not in taken]
    return find_column(free, "image") or find_column(free, "images") or next(iter(free), None)


def column_images(fields: dict[str, Any], column: str | None) -> list[Any]:
    value = value_at(fields, column) if column else None
    if isinstance(value, str) and value.startswith('["'):  # a list in a table's cell
        value = parse(value)
    return [one for one in (value if isinstance(value, list) else [value]) if not is_blank(one)]


def images_of(fields: dict[str, Any], source: Source) -> Iterator[Any]:
    """Every image that the record gives, as it gives it."""
    yield from column_images(fields, image_column(list(fields), source))
    for turn in (turn for value in fields.values() if isinstance(value, list) for turn in value):
        content = turn.get("content") if isinstance(turn, dict) else None
        parts = filter(_is_image, content if isinstance(content, list) else [turn])
        yield from filter(None, map(_image_of, parts))


def with_markers(value: Any, read: ReadImage) -> Any:
    """A list of turns or of parts, in which each image part has become a text part."""
    if not isinstance(value, list):
        return value
    changed = []
    for item in value:
        if _is_image(item):
            given = _image_of(item)
            item = {"type": "text", "text": marker(read(given)) if given else _SLOT}
        elif isinstance(item, dict) and isinstance(item.get("content"), list):
            item = item | {"content": with_markers(item["content"], read)}
        changed.append(item)
    return changed


def place_images(turns: list[Message], keys: list[str], has_column: bool) -> list[Message]:
    """The column's images go where `<image>` or an empty image part stands, or else first."""
    slots = sum(turn["content"].count(_SLOT) for turn in turns)
    pattern = re.compile(re.escape(_SLOT)) if slots or not has_column else _TAG
    asking = [number for number, turn in enumerate(turns) if turn["role"] == "user"]
    places = slots or (has_column and sum(turns[n]["content"].count("<image>") for n in asking))
    if places and places != len(keys):
        raise RowError(f"the turns have places for {places} image(s), and the row has {len(keys)}")
    if keys and not asking:
        raise RowError("an image, and no user's turn to show it in")
    turns, markers = list(turns), map(marker, keys)
    if places:
        for number in range(len(turns)) if slots else asking:
            text = pattern.sub(lambda _: next(markers), turns[number]["content"])
            turns[number] = turns[number] | {"content": text}
    elif keys and keys != keys_in(turns):  # some files repeat the parts' images in a column
        first = turns[asking[0]]
        turns[asking[0]] = first | {"content": "".join(markers) + first["content"]}
    if keys_in(turn for turn in turns if turn["role"] != "user"):
        raise RowError("an image outside the user's turns")
    return turns


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _PART_TYPES


def _image_of(part: dict[str, Any]) -> Any:
    """In the forms of transformers, OpenAI and Anthropic."""
    key = next((key for key in _PART_KEYS if part.get(key)), None)
    given = part[key] if key else None
    if isinstance(given, dict) and given.get("data"):
        return f"data:;base64,{given['data']}"
    if key == "base64" and not str(given).startswith("data:"):
        return f"data:;base64,{given}"
    return given.get("url") or given if isinstance(given, dict) else given
