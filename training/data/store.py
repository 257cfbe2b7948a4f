"""Token stores: samples laid end to end in flat files, which training memory-maps."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from ..digests import file_digest, text_digest
from ..stored import StoredRecord

Kind = Literal["chat", "text"]
"""`chat`: each sample stands alone. `text`: each is a document, and the engine cuts blocks."""

FILES = ("ids.bin", "mask.bin", "index.bin")
_ID = np.dtype("<u4")
_INDEX = np.dtype([("length", "<i8"), ("supervised", "<i8")])


class Sample(NamedTuple):
    ids: np.ndarray
    mask: np.ndarray
    """True where the token is a target. Nothing predicts the first token, so mask[0] is ignored."""


class StoreHeader(StoredRecord):
    kind: Kind
    max_length: int
    digest: str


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
        self._starts = np.cumsum(self.lengths) - self.lengths
        self._ids = _mapped(self.folder / "ids.bin", _ID)
        self._mask = _mapped(self.folder / "mask.bin", np.dtype(bool))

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
        return Sample(self._ids[span].astype(np.int64), self._mask[span].copy())

    def stream(self, tokens: int) -> Iterator[Sample]:
        """All samples end to end, `tokens` at a time. Unlike the map, this holds no pages."""
        for start in range(0, len(self._ids), tokens):
            ids = np.fromfile(self.folder / "ids.bin", _ID, tokens, offset=start * _ID.itemsize)
            yield Sample(ids, np.fromfile(self.folder / "mask.bin", bool, tokens, offset=start))


def write_store(folder: Path, samples: Iterable[Sample], kind: Kind, max_length: int) -> TokenStore:
    folder.mkdir(parents=True, exist_ok=True)
    for name in FILES:
        (folder / name).unlink(missing_ok=True)  # it may be a hard link into a cache
    remaining = iter(samples)
    while batch := list(islice(remaining, 1024)):
        append_samples(folder, batch)
    return seal_store(folder, kind, max_length)


def append_samples(folder: Path, samples: Sequence[Sample]) -> None:
    """Add to a store that is not sealed yet."""
    index = [(len(ids), np.count_nonzero(mask[1:])) for ids, mask in samples]
    contents = (
        b"".join(np.asarray(sample.ids, _ID).tobytes() for sample in samples),
        b"".join(np.asarray(sample.mask, bool).tobytes() for sample in samples),
        np.array(index, _INDEX).tobytes(),
    )
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in zip(FILES, contents, strict=True):
        with (folder / name).open("ab") as file:
            file.write(content)


def seal_store(folder: Path, kind: Kind, max_length: int) -> TokenStore:
    """Write the header, which makes the store readable."""
    append_samples(folder, [])
    parts = b"".join(bytes.fromhex(file_digest(folder / name)) for name in FILES)
    digest = text_digest(f"{kind} {max_length}".encode() + parts)
    header = StoreHeader(kind=kind, max_length=max_length, digest=digest)
    header.write(folder / "store.json")
    return TokenStore(folder)


def _mapped(path: Path, dtype: np.dtype) -> np.ndarray:
    if not path.stat().st_size:  # an empty file cannot be mapped
        return np.empty(0, dtype)
    return np.memmap(path, dtype, mode="r").view(np.ndarray)
