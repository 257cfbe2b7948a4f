"""Token stores: samples concatenated in flat files, which training memory-maps."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import count, cycle, groupby, islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from ..disk.digests import file_digest, text_digest
from ..disk.stored import StoredRecord
from ..images.processor import open_processor
from ..images.store import open_images
from ..sample import Sample
from .row import Row

Kind = Literal["chat", "text"]
"""`chat`: each sample stands alone. `text`: each is a document, and the engine cuts blocks."""

LearnFrom = Literal["answers", "pairs", "labels", "prompts"]
"""`pairs`: a row is a chosen sample and then a rejected one. `labels`: a sample is good or bad.
`prompts`: a sample is a prompt, and then the row's own answer if it has one."""

_FILES = ("ids.bin", "mask.bin", "index.bin")
_FLAGS = "flags.bin"  # one byte per sample, up to the last with a flag; absent if none has
_PROMPTS = "prompts.jsonl"  # one line per sample, in a store of prompts
_IMAGE_IDS = "image_ids.bin"  # the 64-bit ids of images; absent if no sample has one
_OPTIONAL_FILES = (_FLAGS, _PROMPTS, _IMAGE_IDS)
_FIRST_IMAGE = 2**31  # in ids.bin, this plus a position in that file stands for its id
_SAME_ROW, _BAD = 1, 2
_ID = np.dtype("<u4")
_INDEX = np.dtype([("length", "<i8"), ("supervised", "<i8")])


class StoreHeader(StoredRecord):
    format: int = 2
    kind: Kind
    max_length: int
    digest: str
    learn_from: LearnFrom = "answers"


class TokenStore:
    """The samples of one split. Only the index is held in memory."""

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        header = StoreHeader.read(self.folder / "store.json")
        self.kind: Kind = header.kind
        self.max_length = header.max_length
        self.digest = header.digest
        index = np.fromfile(self.folder / "index.bin", _INDEX)
        self.lengths: np.ndarray = index["length"].copy()
        self.supervised: np.ndarray = index["supervised"].copy()
        self.learn_from: LearnFrom = header.learn_from
        flags = np.zeros(len(index), np.uint8)
        if (self.folder / _FLAGS).exists():
            written = np.fromfile(self.folder / _FLAGS, np.uint8)
            flags[: len(written)] = written
        self.rows: np.ndarray = np.cumsum(flags & _SAME_ROW == 0) - 1
        """Each sample's row. A pair has two samples, and a chat one for each context it needs."""
        self.labels: np.ndarray = flags & _BAD == 0
        """False for a sample that is labelled bad, or is the rejected side of a pair."""
        self._starts = np.cumsum(self.lengths) - self.lengths
        self._ids = _mapped(self.folder / "ids.bin", _ID)
        self._mask = _mapped(self.folder / "mask.bin", np.dtype(bool))
        self.has_images = (self.folder / _IMAGE_IDS).exists()
        if self.has_images:
            self._image_ids = _mapped(self.folder / _IMAGE_IDS, np.dtype("<i8"))
            open_images(self.folder.parent)
            open_processor(self.folder.parent / "tokenizer")

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Sample:
        return self.slice(index, 0, int(self.lengths[index]))

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenStore, (self.folder,)  # a loader's worker maps the files again, uncopied

    def slice(self, index: int, start: int, stop: int) -> Sample:
        """Tokens `start` to `stop` of one sample, or as many of them as it has."""
        first = self._starts[index]
        span = slice(first + start, first + min(stop, self.lengths[index]))
        ids = self._ids[span].astype(np.int64)
        if self.has_images:
            is_image = ids >= _FIRST_IMAGE
            ids[is_image] = self._image_ids[ids[is_image] - _FIRST_IMAGE]
        return Sample(ids, self._mask[span].copy())

    def prompt(self, index: int) -> np.ndarray:
        """The ids before the sample's first target, or all of them if it has none."""
        ids, mask = self[index]
        return ids[: mask.argmax()] if mask.any() else ids

    def row(self, index: int) -> Row:
        """What a sample was made from. Only a store of prompts keeps that."""
        with (self.folder / _PROMPTS).open("rb") as file:
            file.seek(self._line_starts[index])
            return Row(**json.loads(file.readline()))

    @cached_property
    def _line_starts(self) -> np.ndarray:
        with (self.folder / _PROMPTS).open("rb") as file:
            sizes = np.fromiter(map(len, file), np.int64)
        return np.cumsum(sizes) - sizes

    def stream(self, tokens: int) -> Iterator[Sample]:
        """All samples concatenated, `tokens` at a time. Unlike a memory map, it pins no pages."""
        for start in range(0, len(self._ids), tokens):
            ids = np.fromfile(self.folder / "ids.bin", _ID, tokens, offset=start * _ID.itemsize)
            yield Sample(ids, np.fromfile(self.folder / "mask.bin", bool, tokens, offset=start))


class StoredRow(NamedTuple):
    samples: Sequence[Sample]
    labels: Sequence[bool]
    prompt: Row | None = None


def write_store(
    folder: Path,
    samples: Iterable[Sample],
    kind: Kind,
    max_length: int,
    learn_from: LearnFrom = "answers",
    labels: Iterable[bool] | None = None,
    rows: Iterable[int] | None = None,
) -> TokenStore:
    """`labels` and `rows` are as a store gives them. Pairs need neither."""
    width = 2 if learn_from == "pairs" else 1
    rows = (number // width for number in count()) if rows is None else rows
    labels = cycle([True, False][:width]) if labels is None else labels
    groups = groupby(zip(rows, samples, labels, strict=False), lambda entry: entry[0])
    columns = (zip(*group, strict=True) for _, group in groups)
    grouped = (StoredRow(own, judged) for _, own, judged in columns)
    return write_rows(folder, grouped, kind, max_length, learn_from)


def write_rows(
    folder: Path, rows: Iterable[StoredRow], kind: Kind, max_length: int, learn_from: LearnFrom
) -> TokenStore:
    for name in (*_FILES, *_OPTIONAL_FILES):
        (folder / name).unlink(missing_ok=True)  # it may be a hard link into a cache
    remaining = iter(rows)
    while batch := list(islice(remaining, 1024)):
        append_rows(folder, batch)
    return seal_store(folder, kind, max_length, learn_from)


def append_rows(folder: Path, rows: Sequence[StoredRow]) -> None:
    """Add to a store that is not sealed yet."""
    samples = [sample for row in rows for sample in row.samples]
    index = [(len(ids), np.count_nonzero(mask[1:])) for ids, mask in samples]
    folder.mkdir(parents=True, exist_ok=True)
    contents = (
        _stored_ids(folder, samples).tobytes(),
        b"".join(np.asarray(sample.mask, bool).tobytes() for sample in samples),
        np.array(index, _INDEX).tobytes(),
    )
    for name, content in zip(_FILES, contents, strict=True):
        with (folder / name).open("ab") as file:
            file.write(content)
    if prompts := [{"where": row.prompt.where} | row.prompt.content for row in rows if row.prompt]:
        with (folder / _PROMPTS).open("a", encoding="ascii") as file:
            file.writelines(json.dumps(prompt, default=str) + "\n" for prompt in prompts)
    flags = bytes(
        _SAME_ROW * (place > 0) + _BAD * (not label)
        for row in rows
        for place, label in enumerate(row.labels)
    )
    if any(flags):
        with (folder / _FLAGS).open("ab") as file:
            file.truncate((folder / "index.bin").stat().st_size // _INDEX.itemsize - len(flags))
            file.write(flags.rstrip(b"\0"))


def _stored_ids(folder: Path, samples: Sequence[Sample]) -> np.ndarray:
    """The samples' ids in 32 bits. Those of their images are appended to a file of their own."""
    ids = np.concatenate([np.empty(0, np.int64), *(np.asarray(s.ids, np.int64) for s in samples)])
    if (is_image := ids < 0).any():
        images, numbers = np.unique(ids[is_image], return_inverse=True)
        with (folder / _IMAGE_IDS).open("ab") as file:
            ids[is_image] = _FIRST_IMAGE + file.tell() // images.itemsize + numbers
            file.write(images.astype("<i8").tobytes())
    return ids.astype(_ID)


def seal_store(
    folder: Path, kind: Kind, max_length: int, learn_from: LearnFrom = "answers"
) -> TokenStore:
    """Write the header, which makes the store readable."""
    append_rows(folder, [])
    files = [folder / name for name in (*_FILES, *_OPTIONAL_FILES) if (folder / name).exists()]
    parts = b"".join(bytes.fromhex(file_digest(file)) for file in files)
    # The digest identifies the data of stored runs, so how it is computed cannot change.
    is_plain = learn_from == "answers" and len(files) == len(_FILES)
    prefix = f"{kind} {max_length}" if is_plain else f"{kind} {max_length} {learn_from}"
    digest = text_digest(prefix.encode() + parts)
    header = StoreHeader(kind=kind, max_length=max_length, digest=digest, learn_from=learn_from)
    header.write(folder / "store.json")
    return TokenStore(folder)


def _mapped(path: Path, dtype: np.dtype) -> np.ndarray:
    if not path.stat().st_size:  # an empty file cannot be mapped
        return np.empty(0, dtype)
    return np.memmap(path, dtype, mode="r").view(np.ndarray)
