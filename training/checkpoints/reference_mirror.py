"""A copy in S3 of the scores that a starting model gave, so that no machine pays for them twice.

A file of scores only ever grows, and any start of it is valid. So the longer copy is the better.
"""

import re
from contextlib import suppress
from pathlib import Path

from ..disk.files import write_atomically
from ..network.bucket import Bucket
from ..system.locks import try_file_lock

_SCORES = re.compile(r"[0-9a-f]+\.f32")


class ReferenceMirror:
    def __init__(self, folder: Path, bucket: Bucket) -> None:
        self.folder, self.bucket = folder, bucket
        self._pushed: dict[str, int] = {}

    def pull(self) -> None:
        for name, size in self.bucket.sizes().items():
            if not _SCORES.fullmatch(name):
                continue
            path = self.folder / name
            with try_file_lock(path.with_suffix(".lock")) as free:  # else a run is adding to it
                behind = free and size > self._sizes().get(name, 0)
                if behind and (content := self.bucket.read(name)):
                    write_atomically(path, content)

    def push(self) -> None:
        """Makes no request unless a file has changed."""
        if (sizes := self._sizes()) == self._pushed:
            return
        self.bucket.probe()
        stored = self.bucket.sizes()
        for name, size in sizes.items():
            if size > stored.get(name, 0):
                with suppress(FileNotFoundError):  # the user may delete them at any time
                    self.bucket.write(name, (self.folder / name).read_bytes())
        self._pushed = sizes

    def _sizes(self) -> dict[str, int]:
        return {path.name: path.stat().st_size for path in self.folder.glob("*.f32")}
