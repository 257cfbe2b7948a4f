"""The store: one folder for each finished result, named by its key.

    .fournee/store/data/STAGE-KEY/                       shared by all experiments
    .fournee/store/runs/NAME/FINGERPRINT/train/
    .fournee/store/runs/NAME/FINGERPRINT/STAGE-KEY/

A folder holds the stage's outputs and result.json, which lists their digests and is written last.
The files are hard links of the outputs and of DVC's cache, so each is on disk once.
"""

import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path, PurePosixPath
from typing import Annotated, Self

from pydantic import AfterValidator, Field

from ....training.disk.cache_file import read_cached, write_cached
from ....training.disk.files import link_or_copy, set_aside
from ....training.disk.stored import StoredRecord
from ....training.system.locks import file_lock
from ..inputs.hashing import Hasher
from ..layout import Layout
from ..resolved import fingerprint
from . import dvc_repo

log = logging.getLogger(__name__)

MANIFEST = "result.json"

Fetch = Callable[[Mapping[Path, str]], bool]
"""Downloads the file with each MD5 to its path. Returns whether it got them all, verified."""


def _relative(name: str) -> str:
    if name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise ValueError("not a path inside a result")
    return name


class StageResult(StoredRecord):
    """What one stage wrote. Its file has a checksum, since it decides which files are damaged."""

    key: Annotated[str, Field(pattern=r"^(([0-9a-f]{12}/)?[\w-]+)?$")]
    """Its folder under data/ or runs/NAME/. Empty for what a failed stage left."""
    files: dict[
        Annotated[str, AfterValidator(_relative)], Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    ]
    """The MD5 of each, by which DVC's cache and the bucket name it too."""

    @classmethod
    def at(cls, path: Path) -> Self | None:
        return read_cached(path, cls)

    def write(self, path: Path) -> None:
        write_cached(path, StageResult, self)

    @property
    def weights(self) -> dict[str, str]:
        return {name: md5 for name, md5 in self.files.items() if name.endswith(".safetensors")}


def train_key(fingerprint: str) -> str:
    return f"{fingerprint}/train"


class Store:
    """As one experiment sees it: the shared data, and its own runs."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._cache = dvc_repo.cache_folder(layout.root)
        self._hasher = Hasher(layout.state / "verified.json", "md5")

    def digests(self, files: Mapping[str, Path]) -> dict[str, str]:
        """The MD5 of those that exist, by the same names."""
        found = self._hasher.digests(filter(Path.is_file, files.values()))
        return {name: found[path] for name, path in files.items() if path in found}

    def folder(self, key: str) -> Path:
        return (self._layout.runs if "/" in key else self._layout.shared_data) / key

    def files(self, result: StageResult) -> dict[str, Path]:
        return {name: self.folder(result.key) / name for name in result.files}

    def find(self, key: str) -> StageResult | None:
        """The result with this key, though its files may be damaged or elsewhere."""
        return StageResult.at(self.folder(key) / MANIFEST)

    def results(self) -> Iterator[StageResult]:
        yield from results_in(self._layout.shared_data.glob(f"*/{MANIFEST}"))
        yield from results_in(self._layout.runs.glob(f"*/*/{MANIFEST}"))

    def add(self, result: StageResult, sources: Mapping[str, Path] | None = None) -> None:
        """Store a result and link its files from `sources`, unless its key has another one."""
        with self._locked(result.key):
            if (stored := self.find(result.key)) not in (None, result):
                return
            if sources:
                missing = self._missing(result)
                for name in missing.keys() & sources.keys():
                    link(sources[name], missing[name])
            if not stored:
                result.write(self.folder(result.key) / MANIFEST)

    def replace(self, result: StageResult, sources: Mapping[str, Path]) -> None:
        """`add`, in place of any other result with its key. Other weights are set aside."""
        folder = self.folder(result.key)
        with self._locked(result.key):
            if (stored := self.find(result.key)) and stored != result:
                has_weights = any((folder / name).exists() for name in stored.weights)
                if has_weights and stored.weights != result.weights:
                    moved = set_aside(folder, self._layout.aside).relative_to(self._layout.root)
                    log.info("The run's earlier model is now in %s.", moved)
                else:
                    shutil.rmtree(folder)
        self.add(result, sources)

    def retrieve(self, key: str, fetch: Fetch | None = None) -> StageResult | None:
        """The result, verified. A lost or damaged file comes from DVC's cache, or by `fetch`."""
        if not (result := self.find(key)):
            return None
        with self._locked(key):
            missing = self._missing(result)
            cached = {n: self._cache / dvc_repo.object_path(result.files[n]) for n in missing}
            for name, md5 in self.digests(cached).items():
                if md5 == result.files[name]:
                    link(cached[name], missing.pop(name))
            wanted = {path: result.files[name] for name, path in missing.items()}
            return result if not wanted or (fetch and fetch(wanted)) else None

    def drop_damaged_from_cache(self, result: StageResult) -> bool:
        """DVC trusts its cache, and would swap a good output for a damaged file of its name."""
        names = (*result.files.values(), *dvc_repo.listings(result.files))
        cached = {name: self._cache / dvc_repo.object_path(name) for name in names}
        found = self.digests(cached)
        damaged = [cached[name] for name in found if found[name] != name.removesuffix(".dir")]
        for path in damaged:
            with suppress(FileNotFoundError, PermissionError):  # another run may do the same
                os.utime(path)  # so that DVC sees its other links as changed
                path.unlink()
        return bool(damaged)

    def _missing(self, result: StageResult) -> dict[str, Path]:
        files = self.files(result)
        found = self.digests(files)
        return {name: path for name, path in files.items() if found.get(name) != result.files[name]}

    def _locked(self, key: str) -> AbstractContextManager[object]:
        path = self.folder(f"{key}.lock")
        return file_lock(path, "Waiting for another run that is storing the same files.")


def has_trained_model(layout: Layout) -> bool:
    """Whether the current run has finished training, and the store has its files."""
    store = Store(layout)
    result = store.find(train_key(fingerprint(layout)))
    return bool(result and all(map(Path.exists, store.files(result).values())))


def results_in(manifests: Iterable[Path]) -> Iterator[StageResult]:
    return filter(None, map(StageResult.at, manifests))


def link(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    link_or_copy(source, target)


def files_at(output: Path) -> dict[str, Path]:
    """The files and links of one output, by their names in a result."""
    paths = sorted(output.rglob("*")) if output.is_dir() and not output.is_symlink() else [output]
    present = (path for path in paths if path.is_symlink() or path.is_file())
    return {path.relative_to(output.parent).as_posix(): path for path in present}
