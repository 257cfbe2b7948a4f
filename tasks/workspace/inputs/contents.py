"""The local files that settings name, by their content."""

import glob
import os
from collections.abc import Callable
from pathlib import Path

from ....training.disk.digests import digest_of
from ....training.disk.files import expand_home
from ....training.errors import UserError, did_you_mean
from .hashing import Hasher

Counts = Callable[[str], bool]
"""Chooses among the files of a folder, by their names in it."""


def every_file(name: str) -> bool:
    return True


class Contents:
    """Digests of the files, folders and globs that settings name, relative to a workspace."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._hasher = Hasher(root / ".fournee" / "digests.json", "sha256")

    def digest(self, named: str, counts: Counts = every_file) -> str:
        """Moving the files to another folder keeps the digest; renaming one does not."""
        files = self.files(named, counts)
        try:
            digests = self._hasher.digests(files.values())
        except OSError as error:
            raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from None
        return digest_of({label: digests[path] for label, path in files.items()})

    def digests(self, paths: list[Path]) -> list[str | None]:
        """Of single files, and None for each that cannot be read."""
        readable = (path for path in paths if path.is_file() and os.access(path, os.R_OK))
        return list(map(self._hasher.digests(readable).get, paths))

    def files(self, named: str, counts: Counts) -> dict[str, Path]:
        return {label: path for label, path in self._find(named).items() if counts(label)}

    def _find(self, named: str) -> dict[str, Path]:
        path = self._root / expand_home(named)
        if path.is_dir() and self._root.resolve().is_relative_to(path.resolve()):
            raise UserError(
                f"{named} holds the workspace, whose files change with every run. Name the files "
                "with a glob, such as *.jsonl, or give them a folder of their own."
            )
        if path.is_file():
            return {path.name: path}
        pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else expand_home(named)
        matches = glob.glob(pattern, root_dir=self._root, recursive=True)  # noqa: PTH207
        if not matches:
            raise UserError(_missing(named, path))
        files = sorted(self._root / match for match in matches if (self._root / match).is_file())
        if not files:
            raise UserError(f"{named} holds no files.")
        if path.is_dir():
            return {str(file.relative_to(path)): file for file in files}
        return {f"{number} {file.name}": file for number, file in enumerate(files)}


def _missing(named: str, path: Path) -> str:
    if "://" in named:
        return f"{named} is a URL. Download the file and name it, or give a Hub id as owner/name."
    if glob.has_magic(named):
        return f"No file matches {named}. Paths start at the folder of params.yaml."
    neighbours = path.parent.iterdir() if path.parent.is_dir() else []
    close = did_you_mean(named, [str(Path(named).parent / other.name) for other in neighbours])
    return f"{named} does not exist.{close or ' Paths start at the folder of params.yaml.'}"
