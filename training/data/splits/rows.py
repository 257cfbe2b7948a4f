"""Clean rows as the download stage keeps them: one file in reading order, and an index to it."""

import json
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from ...images.store import open_images
from ..row import Row
from ..summary import SPLITS, RowsSummary

ROWS, INDEX, SKIPPED, SUMMARY = "rows.jsonl", "index.bin", "skipped.jsonl", "summary.json"
MAX_COLUMN_LENGTH = 20_000  # characters, of a column that is not learnt
_SAMPLED_IMAGES = 500
ENTRY = np.dtype(
    [
        ("offset", "<u8"),
        ("size", "<u4"),
        ("content", "<u8"),  # a hash of the whole row
        ("prompt", "<u8"),  # a hash that rows which ask the same thing share
        ("start", "<u4"),  # the row's characters; a long document is held out in part
        ("stop", "<u4"),
        ("source", "<u2"),
        ("split", "u1"),  # a position in SPLITS
    ]
)


def line_of(row: Row, content: bytes) -> bytes:
    """The row's line in the file, given its content as JSON. A turn's text is written once."""
    head: dict[str, Any] = {"where": row.where}
    if row.columns and not row.is_prompt:
        turns = {turn["content"]: number for number, turn in enumerate(row.messages)}
        texts = ((name, value) for name, value in row.columns.items() if isinstance(value, str))
        head["said_in"] = said = {name: turns[text] for name, text in texts if text in turns}
        head["columns"] = {
            name: None if name in said else value
            for name, value in row.columns.items()
            if name in said or _is_light(value)
        }
    return b"%b, %b\n" % (json.dumps(head, default=str).encode()[:-1], content[1:])


def _is_light(value: Any) -> bool:
    inner = value if isinstance(value, list) else [value]
    if any(isinstance(one, dict) and isinstance(one.get("bytes"), bytes) for one in inner):
        return False  # an image, as Hub data sets hold it
    return not isinstance(value, bytes) and len(str(value)) <= MAX_COLUMN_LENGTH


def prompt_hash(prompt: str) -> int:
    """The same for prompts that differ only in letter case and spacing."""
    return xxh3_64_intdigest(" ".join(prompt.casefold().split()).encode())


def read_summary(folder: Path) -> RowsSummary:
    return RowsSummary.read(folder / SUMMARY)


def skipped_rows(folder: Path) -> set[str]:
    """Where each row stands that the stage which wrote `folder` left out."""
    with (folder / SKIPPED).open("rb") as file:
        return {json.loads(line)["where"] for line in file}


def read_index(folder: Path, split: str) -> np.ndarray:
    index = np.fromfile(folder / INDEX, ENTRY)
    return index[index["split"] == SPLITS.index(split)]


def read_rows(folder: Path, split: str) -> Iterator[Row]:
    """The rows of one split, in the order of their files."""
    return rows_at(folder, read_index(folder, split))


def some_images(folder: Path) -> list[str]:
    """The keys of a fair sample of the training images, or else of any. None for text alone."""
    if not read_summary(folder).has_images:
        return []
    index = np.fromfile(folder / INDEX, ENTRY)
    for entries in (index[index["split"] == 0], index):
        rows = rows_at(folder, entries[np.argsort(entries["content"])])
        if keys := list(islice(chain.from_iterable(row.images for row in rows), _SAMPLED_IMAGES)):
            return keys
    return []


def rows_at(folder: Path, entries: np.ndarray) -> Iterator[Row]:
    open_images(folder)
    with (folder / ROWS).open("rb") as file:
        for first in range(0, len(entries), 1024):
            chosen = entries[first : first + 1024][["offset", "size", "start", "stop"]]
            for offset, size, start, stop in chosen.tolist():
                file.seek(offset)
                fields = json.loads(file.read(size))
                for name, turn in fields.pop("said_in", {}).items():
                    fields["columns"][name] = fields["messages"][turn]["content"]
                yield Row(**fields | {"text": fields.get("text", "")[start:stop]})
