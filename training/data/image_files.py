"""The local image files that a data file names. They count in its identity by their content."""

import re
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..images.store import SUFFIXES
from ..settings.data import Source
from .shapes.column_names import may_use, names_columns
from .shapes.image_columns import with_image_column
from .shapes.images import image_column, images_of
from .sources.compression import decompressed
from .sources.formats import read_records
from .sources.images import ImageReader
from .sources.locations import DataFile, is_image
from .sources.records import RawRecord, RowError

_JSON_NAME = re.compile(rb'"(?i:(?:input_)?image(?:s|[ _-]?path|[ _-]?url)?|img|picture)"')
_JSON_PATH = re.compile(rb'\.(?i:%b)"' % "|".join(suffix[1:] for suffix in SUFFIXES).encode())
_BLOCK = 1 << 22
_HEAD_RECORDS = 1000


def image_files(file: DataFile, source: Source) -> list[Path]:
    """Existing or not. A file that cannot be read names none: the download says why."""
    if is_image(file.name):
        return [Path(file.path)]
    reader, found = ImageReader(file, source), dict[Path, None]()
    with suppress(UserError), file.open() as (stored, _):
        if (
            mentioned := _json_mentions_images(stored, file.name)
        ) is False and not source.columns.image:
            return []
        stored.seek(0)
        rows = read_records(
            stored,
            file.name,
            source,
            is_header=lambda names: names_columns(names, source),
            may_use=lambda names: may_use(names, source),
        )
        records = (row.fields for row in rows if isinstance(row, RawRecord))
        head = list(islice(records, _HEAD_RECORDS))
        source = with_image_column(head, file.name, source)
        if not (mentioned or source.columns.image or any(_may_have(one, source) for one in head)):
            return []
        for fields in chain(head, records):
            with suppress(RowError):
                paths = map(reader.local_path, images_of(fields, source))
                found |= dict.fromkeys(filter(None, paths))
    return list(found)


def _json_mentions_images(stored: Any, name: str) -> bool | None:
    """None for another format. A search of the bytes spares a text corpus a second parsing."""
    with suppress(Exception):  # each compression has errors of its own for a damaged file
        head, content = decompressed(stored, name)
        if not head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith((b'{"', b"{\n", b"[")):
            return None
        tail = b""
        while block := content.read(_BLOCK):
            if _JSON_NAME.search(text := tail + block) or _JSON_PATH.search(text):
                return True
            tail = block[-32:]
        return False
    return None


def _may_have(fields: dict[str, Any], source: Source) -> bool:
    with suppress(RowError):
        return bool(image_column(list(fields), source) or any(images_of(fields, source)))
    return True
