"""Finds the column of images by its values, where its name does not tell."""

from collections.abc import Sequence
from typing import Any

from ...errors import UserError
from ...images.markers import IMAGES_EDITION
from ...settings.data import Source
from ..sources.locations import is_image
from .advice import ignoring, listed, naming
from .column_names import USUAL_NAMES, free_columns, named
from .fields import is_blank
from .images import image_column

_SAMPLE_RECORDS = 50
_NEARLY_ALL = 0.9
_TEXT_PARTS = " ".join(USUAL_NAMES.values())  # an answer may well be the name of a file


def with_image_column(head: Sequence[dict[str, Any]], name: str, source: Source) -> Source:
    """`source`, with `columns.image` set if a column such as `file_name` holds paths of images.
    Otherwise the paths would be learnt as text, or the images left out."""
    head = head[:_SAMPLE_RECORDS]
    names = list(dict.fromkeys(column for fields in head for column in fields))
    is_decided = source.columns.image is not None or image_column(names, source)
    if is_decided or source.edition < IMAGES_EDITION:
        return source
    free = [column for column in free_columns(names, source) if not named([column], _TEXT_PARTS)]
    found = [column for column in free if _holds_paths([fields.get(column) for fields in head])]
    if len(found) > 1:
        raise UserError(
            f"{name}: {listed(found)} each name images. To learn from one, set "
            f"{naming(source, image=found[0])}. To learn without one, set "
            f"{ignoring(source, found[0])}."
        )
    columns = source.columns.model_copy(update={"image": found[0]}) if found else source.columns
    return source.model_copy(update={"columns": columns})


def _holds_paths(cells: list[Any]) -> bool:
    """A URL is more often a row's provenance than part of its task."""
    filled = (cell if isinstance(cell, list) else [cell] for cell in cells if not is_blank(cell))
    values = [value for cell in filled for value in cell]
    texts = (value.strip() for value in values if isinstance(value, str))
    paths = sum(is_image(text) and "://" not in text and "\n" not in text for text in texts)
    return bool(values) and paths >= _NEARLY_ALL * len(values)
