"""Resumable appends: after a kill, work on a set of files resumes from its last whole shard."""

import os
import time
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import BaseModel

from ..disk.files import flush_to_disk
from ..disk.stored import StoredRecord

SHARD_BYTES = 64 << 20
SHARD_SECONDS = 30.0
Tally = TypeVar("Tally", bound=BaseModel)


class _Shard(StoredRecord):
    sizes: dict[str, int] = {}
    tally: str | None = None


class ShardLog(Generic[Tally]):
    """Records `tally`, which says how far the work is, with the size of each file at that point."""

    def __init__(self, folder: Path, fresh: Tally) -> None:
        """Truncates the files in `folder` to the last finished shard."""
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._path = folder, folder / ".ledger.json"
        last = _Shard.read(self._path) if self._path.exists() else _Shard()
        sizes = self._sizes()
        if any(sizes.get(name, -1) < size for name, size in last.sizes.items()):
            last = _Shard()  # something else removed or cut a file, so nothing can be trusted
            self._path.unlink()
        for name in sizes:
            if name in last.sizes:
                os.truncate(folder / name, last.sizes[name])
            else:
                (folder / name).unlink()
        self.resumed = last.tally is not None
        self.tally = type(fresh).model_validate_json(last.tally) if last.tally else fresh
        self._bytes, self._began = 0, time.monotonic()

    def note(self, written: int) -> None:
        """Call when the files and the tally agree. It ends the shard if that is long enough."""
        self._bytes += written
        if self._bytes >= SHARD_BYTES or time.monotonic() - self._began >= SHARD_SECONDS:
            self.end_shard()

    def end_shard(self) -> None:
        sizes = self._sizes()
        for name in sizes:
            flush_to_disk(self._folder / name)
        _Shard(sizes=sizes, tally=self.tally.model_dump_json()).write(self._path)
        self._bytes, self._began = 0, time.monotonic()

    def close(self) -> None:
        self._path.unlink(missing_ok=True)

    def _sizes(self) -> dict[str, int]:
        files = (path for path in self._folder.rglob("*") if path.is_file() and path != self._path)
        return {str(path.relative_to(self._folder)): path.stat().st_size for path in files}


def append(path: Path, content: bytes) -> None:
    with path.open("ab") as file:
        file.write(content)
