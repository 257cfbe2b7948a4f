"""A copy of a run's checkpoints in S3, from which another machine can resume.

A checkpoint's manifest is uploaded last and deleted first, so a folder that has one is whole.
"""

import logging
import re
import shutil
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from ..disk.digests import text_digest
from ..disk.files import flush_to_disk, set_aside, write_atomically
from ..network.bucket import Bucket
from .folder import MANIFEST, Manifest, find_damage, list_checkpoints, step_of

log = logging.getLogger(__name__)

LENGTH = "length.json"
RECORDS = (LENGTH, "rehearsal.json", "history.jsonl")
SET_ASIDE = "set-aside"

_IN_CHECKPOINT = re.compile(r"(step-\d+)/(.+)")


class Mirror:
    """Copies between one run's folder and its place in a bucket. Hold the run's lock."""

    def __init__(self, run_folder: Path, bucket: Bucket) -> None:
        self.folder = run_folder
        self.bucket = bucket
        self._seen: set[str] = set()
        self._behind = False
        self._unfinished_pull = run_folder / ".fetching"

    @property
    def can_resume(self) -> bool:
        """After a failed pull: whether a checkpoint is here, and none is known to be newer."""
        return bool(list_checkpoints(self.folder)) and not self._behind

    def pull(self) -> None:
        """Fetch the mirror's checkpoints if it is ahead of us, and repair the newest and best."""
        self.bucket.probe()
        self.bucket.run_while_up(self._pull)

    def push(self) -> None:
        """Upload what the mirror lacks, newest first, and then drop what was pruned here."""
        self.bucket.probe()
        remote = self._remote_folder()
        local = list_checkpoints(self.folder)
        self._seen |= {folder.name for folder in local}
        self._set_aside_likewise(remote)
        for record in RECORDS:
            if (self.folder / record).exists():
                remote.write(record, (self.folder / record).read_bytes())
        mirrored = [folder for folder in reversed(local) if _send(folder, remote / folder.name)]
        if not mirrored:
            return
        self._set_aside_likewise(remote)  # training has continued meanwhile
        # One that is ahead of us and was never here is the work of a lost machine: it stays.
        pruned_below = 0 if self._unfinished_pull.exists() else step_of(mirrored[0])
        for name, files in _by_checkpoint(remote.names()).items():
            superseded = name in self._seen or _step(name) < pruned_below
            if superseded and self.folder / name not in local:
                _delete(remote / name, files)

    def _pull(self) -> None:
        """First what the run needs to resume, and then the older ones that a rollback may want."""
        remote = self._remote_folder()
        self._set_aside_likewise(remote)
        stored = _by_checkpoint(remote.names())
        whole = (name for name, files in stored.items() if MANIFEST in files)
        newest_first = sorted(whole, key=_step, reverse=True)
        self._behind = bool(newest_first) and not self._has_reached(_step(newest_first[0]))
        for record in RECORDS:
            wanted = self._behind or not (self.folder / record).exists()
            if wanted and (content := remote.read(record)) is not None:
                write_atomically(self.folder / record, content)

        @cache
        def fetched(name: str) -> bool:
            target = self.folder / name
            return _is_good(target) or self._fetch(remote / name, stored[name], target)

        if self._behind:
            write_atomically(self._unfinished_pull, "")
            any(map(fetched, newest_first))
        if (best := self._best()) in newest_first:
            fetched(best)
        self._behind = False
        if self._unfinished_pull.exists():
            for name in newest_first:
                fetched(name)
            self._unfinished_pull.unlink()

    def _set_aside_likewise(self, remote: Bucket) -> None:
        """What the disk has set aside is moved in the bucket too, and so is never deleted there."""
        for aside in self.folder.glob(f"{SET_ASIDE}/step-*/{MANIFEST}"):
            name, manifest = aside.parent.name.partition(".")[0], aside.read_bytes()
            in_use = self.folder / name / MANIFEST
            if in_use.exists() and in_use.read_bytes() == manifest:
                continue
            # The bucket's copy of a damaged one is the good one, and stays in use.
            if (remote / name).read(MANIFEST) == manifest and _is_good(aside.parent):
                files = (remote / name).names()
                target = remote / SET_ASIDE / f"{name}.{text_digest(manifest, 8)}"
                for file in sorted(files, key=lambda file: file == MANIFEST):
                    (remote / name).copy(file, target)
                _delete(remote / name, files)
                log.info("The bucket's %s is set aside as %s.", name, target.url)

    def _remote_folder(self) -> Bucket:
        """The run's prefix in the bucket.

        A run with a budget that starts on a new machine with no `storage` chooses a step count of
        its own. Its checkpoints must not mix with those of the first, nor replace them.
        """
        path = self.folder / LENGTH
        if not path.exists() or self.bucket.read(LENGTH) in (None, path.read_bytes()):
            return self.bucket
        return self.bucket / f"length-{text_digest(path.read_bytes(), 8)}"

    def _has_reached(self, step: int) -> bool:
        newest_first = reversed(list_checkpoints(self.folder))
        return any(step_of(folder) >= step and _is_good(folder) for folder in newest_first)

    def _best(self) -> str:
        """The checkpoint that the run would export."""
        try:
            return f"step-{Manifest.read(list_checkpoints(self.folder)[-1] / MANIFEST).best_step}"
        except (IndexError, OSError, ValueError):
            return ""

    def _fetch(self, remote: Bucket, files: set[str], target: Path) -> bool:
        log.info("Fetching %s.", remote.url)
        temporary = self.folder / ".draft-fetched"
        shutil.rmtree(temporary, ignore_errors=True)
        try:
            for file in files:
                remote.download(file, temporary / file)
                flush_to_disk(temporary / file)
            if damage := find_damage(temporary):
                log.warning("Skipping %s, which is damaged: %s", remote.url, damage)
                remote.delete(MANIFEST)  # so that a good one of this step takes its place
                return False
            if target.exists():
                set_aside(target, self.folder / SET_ASIDE)
            temporary.rename(target)
            return True
        finally:
            shutil.rmtree(temporary, ignore_errors=True)


def _send(folder: Path, remote: Bucket) -> bool:
    """Upload one checkpoint unless it is there already. Whether the mirror now holds it."""
    with ExitStack() as stack:
        try:
            manifest = (folder / MANIFEST).read_bytes()
            if remote.read(MANIFEST) == manifest:
                return True
            # An open file outlives pruning, so an upload that is slower than training still ends.
            paths = [p for p in folder.rglob("*") if p.is_file() and p != folder / MANIFEST]
            opened = {path: stack.enter_context(path.open("rb")) for path in paths}
            if find_damage(folder) or (folder / MANIFEST).read_bytes() != manifest:
                return False
        except (FileNotFoundError, NotADirectoryError):
            return False
        _delete(remote, remote.names())
        for path, file in opened.items():
            remote.upload(Path(f"/dev/fd/{file.fileno()}"), path.relative_to(folder).as_posix())
    remote.write(MANIFEST, manifest)
    return True


def _delete(remote: Bucket, files: set[str]) -> None:
    for file in sorted(files, key=lambda file: file != MANIFEST):
        remote.delete(file)


def _by_checkpoint(names: set[str]) -> dict[str, set[str]]:
    grouped: dict[str, set[str]] = {}
    for match in filter(None, map(_IN_CHECKPOINT.fullmatch, names)):
        if not {"", ".."} & set(match[2].split("/")):  # a key may hold what no path here should
            grouped.setdefault(match[1], set()).add(match[2])
    return grouped


def _is_good(folder: Path) -> bool:
    return folder.is_dir() and find_damage(folder) is None


def _step(name: str) -> int:
    return step_of(Path(name))
