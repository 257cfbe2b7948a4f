"""An experiment's outputs, checked by their content.

DVC goes by sizes and times, trusts any cached file that is read-only, and deletes all that it
finds in a stage's outputs. An output is a hard link into the cache, so an edit changes both.
"""

import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fournee.training.disk.files import set_aside, write_atomically
from fournee.training.disk.stored import StoredRecord

from .cache import Cache, digest_of_folder
from .hashing import Hasher
from .layout import Layout
from .lockfile import locked_stages
from .table import STAGES

log = logging.getLogger(__name__)

_IGNORE_NOTHING = """\
# Written by Fournée. DVC must cache every file of a result, whatever another .dvcignore says.
!*
"""


class _Left(StoredRecord):
    """What each stage left when it ended. DVC records nothing of one that fails."""

    stages: dict[str, list[str]] = {}


class Outputs:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._cache = layout, Cache(layout.root)
        self._locked = locked_stages(layout)
        self._digests = Hasher(layout.state / "verified.json", "md5").digests

    def is_intact(self, stage: str) -> bool:
        """Whether its files hold what it wrote."""
        recorded, entry = self.recorded(stage), self._locked.get(stage)
        folders = entry.outs.values() if entry else ()
        if self._lacks_weights(recorded) or any(map(self._cache.has_damaged_listing, folders)):
            return False
        return self._digests(filter(Path.is_file, recorded)) == recorded

    def holds_as_written(self, stage: str, file: Path) -> bool:
        return file.is_file() and self._digests([file])[file] == self._digest_in_lock(stage, file)

    def is_current(self, stage: str) -> bool:
        """Whether its last result was made from the identities as they are written now."""
        if stage not in self._locked:
            return False
        state = f"{self._layout.state.relative_to(self._layout.root)}/"
        made = {path: md5 for entry in self._locked.values() for path, md5 in entry.outs.items()}
        for name, digest in self._locked[stage].deps.items():
            path = self._layout.root / name
            if name.startswith(state):
                is_same = path.is_file() and self._digests([path])[path] == digest
            else:
                is_same = made.get(name, digest) == digest
            if not is_same:
                return False
        return all(map(self.is_current, STAGES[stage].after))

    def make_safe_for_dvc(self) -> None:
        """Set aside what DVC would delete for good, and drop what it would wrongly restore."""
        self._overrule_dvcignore()
        foreign = {
            output: self._foreign_files(stage, output)
            for stage in STAGES
            for output in STAGES[stage].cached_outputs(self._layout)
        }
        results = [*self._locked.values(), *self._cache.results_of(self._layout.name)]
        outputs = {digest for result in results for digest in result.outs.values()}
        listed = (self._cache.contents(Path(), output) or {} for output in outputs)
        self._drop_damaged_files(digest for files in listed for digest in files.values())
        self.forget_models_without_weights()
        for paths in filter(None, foreign.values()):
            first, *others = [self._set_aside(path) for path in paths]
            log.warning(
                "%s is not as a stage made it, so it is now %s%s.",
                *(paths[0].relative_to(self._layout.root), first.relative_to(self._layout.root)),
                f", with {len(others)} more beside it" if others else "",
            )
        self._drop_damaged_listings(outputs)  # last: they show that the files above need a look

    def make_safe_to_commit(self, stage: str) -> None:
        """DVC swaps a new output for the cached file of the same name, even if that is damaged."""
        for output in STAGES[stage].cached_outputs(self._layout):
            files = self._digests(filter(Path.is_file, _files_at(output)))
            self._drop_damaged_files(files.values())
            if output.is_dir():
                self._drop_damaged_listings([digest_of_folder(output, files)])

    def forget_models_without_weights(self) -> None:
        """Releases up to 0.2 let .dvcignore keep the weights out of a cached model."""
        model = str(self._layout.model.relative_to(self._layout.root))
        for result in (*self._locked.values(), *self._cache.results_of(self._layout.name)):
            digest = result.outs.get(model)
            if digest and self._lacks_weights(
                self._cache.contents(self._layout.model, digest) or {}
            ):
                self._cache.file(digest).unlink(missing_ok=True)  # its listing
                log.warning("A .dvcignore kept the weights out of the cached %s.", model)

    def recorded(self, stage: str) -> dict[Path, str]:
        """The digest of each file that it wrote when it last finished."""
        files: dict[Path, str] = {}
        for output in STAGES[stage].cached_outputs(self._layout):
            if digest := self._digest_in_lock(stage, output):
                files |= self._cache.contents(output, digest) or {}
        return files

    def intact_in_cache(self, digests: dict[str, str]) -> dict[str, Path] | None:
        """The cached file for each of these names, if all of them are there and undamaged."""
        if self._lacks_weights(self._layout.outputs / name for name in digests):
            return None
        files = {name: self._cache.file(digest) for name, digest in digests.items()}
        found = self._digests(filter(Path.exists, files.values()))
        return files if all(found.get(files[name]) == digests[name] for name in files) else None

    def _overrule_dvcignore(self) -> None:
        """The rules nearest to a file win."""
        for folder in (self._layout.outputs, self._layout.prepared, self._layout.state):
            if not (path := folder.parent / ".dvcignore").exists():
                write_atomically(path, _IGNORE_NOTHING)

    def _lacks_weights(self, files: Iterable[Path]) -> bool:
        endings = {file.suffix for file in files if file.is_relative_to(self._layout.model)}
        return bool(endings) and ".safetensors" not in endings

    def _digest_in_lock(self, stage: str, output: Path) -> str | None:
        entry = self._locked.get(stage)
        return entry.outs.get(str(output.relative_to(self._layout.root))) if entry else None

    def _foreign_files(self, stage: str, output: Path) -> list[Path]:
        in_lock = self._digest_in_lock(stage, output)
        recorded = self._cache.contents(output, in_lock) if in_lock else {}
        if in_lock and self._cache.has_damaged_listing(in_lock):
            recorded = {}
        if recorded is None:
            return []  # without its listing, no file can be told from another
        left = set(_read_left(self._layout).stages.get(stage, []))
        if self._lacks_weights(recorded):  # then those among its files are the only ones
            left = set()
        paths = [path for path in _files_at(output) if _stamp(path) not in left]
        digests = self._digests(filter(Path.is_file, paths))

        def is_own(path: Path) -> bool:
            if path not in digests or digests[path] == recorded.get(path):
                return path in recorded
            cached = self._cache.file(digests[path])
            return cached.exists() and (not in_lock or cached.samefile(path))

        return [path for path in paths if not is_own(path)]

    def _drop_damaged_files(self, digests: Iterable[str]) -> None:
        named = {path: md5 for md5 in digests if (path := self._cache.file(md5)).exists()}
        for path, digest in self._digests(named).items():
            if digest != named[path]:
                with suppress(FileNotFoundError, PermissionError):  # another run may do the same
                    os.utime(path)  # its other links then look changed too
                path.unlink(missing_ok=True)

    def _drop_damaged_listings(self, digests: Iterable[str]) -> None:
        for digest in filter(self._cache.has_damaged_listing, digests):
            self._cache.file(digest).unlink(missing_ok=True)

    def _set_aside(self, path: Path) -> Path:
        inside = path.parent.relative_to(self._layout.root).parts[2:]  # below outputs/NAME
        return set_aside(path, self._layout.aside.joinpath(*inside))


def note_what_is_left(layout: Layout, stage: str) -> None:
    """These files are the stage's own, so they need not be set aside before it runs again.

    Call it when the stage ends, before DVC takes them.
    """
    outputs = STAGES[stage].cached_outputs(layout)
    with suppress(OSError):  # a full disk is for the stage itself to report
        left = [_stamp(path) for output in outputs for path in _files_at(output)]
        _Left(stages=_read_left(layout).stages | {stage: left}).write(layout.state / "left.json")
        Outputs(layout).make_safe_to_commit(stage)


def link_adapter(layout: Layout) -> None:
    """A LoRA run's adapter is cached as a part of its model, and shown beside it."""
    places = (layout.model / "adapter", layout.model)
    found = next((place for place in places if (place / "adapter_config.json").is_file()), None)
    link, target = layout.adapter, found and found.relative_to(layout.outputs)
    with suppress(OSError):  # a disk without links, or a file of the user's in its place
        if link.is_symlink() and link.readlink() != target and link.readlink().parts[0] == "model":
            link.unlink()
        if target:
            link.symlink_to(target, target_is_directory=True)


def _read_left(layout: Layout) -> _Left:
    try:
        return _Left.read(layout.state / "left.json")
    except (FileNotFoundError, ValueError):
        return _Left()


def _files_at(output: Path) -> list[Path]:
    paths = sorted(output.rglob("*")) if output.is_dir() else [output]
    return [path for path in paths if path.is_symlink() or path.is_file()]


def _stamp(path: Path) -> str:
    """Once DVC has linked a file into its cache, this differs, and the content decides."""
    status = path.lstat()
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
