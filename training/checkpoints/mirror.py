"""A copy of a run's checkpoints in S3, from which another machine can go on.

A checkpoint's manifest is uploaded last and deleted first, so a folder that has one is whole.
"""

import logging
import re
import shutil
import threading
from contextlib import ExitStack
from pathlib import Path

from ..bucket import STORAGE_ERRORS, Bucket
from ..callbacks import Callback
from ..digests import text_digest
from ..files import flush_to_disk, write_atomically
from .folder import MANIFEST, Manifest, discard, find_damage, list_checkpoints, step_of

log = logging.getLogger(__name__)

LENGTH = "length.json"
RECORDS = (LENGTH, "rehearsal.json", "history.jsonl")
RETRY_SECONDS = 5.0

_IN_CHECKPOINT = re.compile(r"(step-\d+)/(.+)")


class Mirror:
    """Copies between one run's folder and its place in a bucket. Hold the run's lock."""

    def __init__(self, run_folder: Path, bucket: Bucket) -> None:
        self.folder = run_folder
        self.bucket = bucket
        self._seen: set[str] = set()

    def pull(self) -> None:
        """Fetch the mirror's checkpoints if it is ahead of us, and mend the newest and best."""
        self.bucket.probe()
        remote = self._place()
        stored = _by_checkpoint(remote.names())
        whole = sorted((name for name, files in stored.items() if MANIFEST in files), key=_step)
        ahead = bool(whole) and not self._has_reached(_step(whole[-1]))
        for record in RECORDS:
            wanted = ahead or not (self.folder / record).exists()
            if wanted and (content := remote.read(record)) is not None:
                write_atomically(self.folder / record, content)
        for name in whole:  # oldest first, so that a pull that is cut short is taken up again
            if (ahead or name == self._best()) and not _is_good(self.folder / name):
                self._fetch(remote / name, stored[name], self.folder / name)

    def push(self) -> None:
        """Upload what the mirror lacks, newest first, and then drop what was pruned here."""
        self.bucket.probe()
        remote = self._place()
        local = list_checkpoints(self.folder)
        self._seen |= {folder.name for folder in local}
        for record in RECORDS:
            if (self.folder / record).exists():
                remote.write(record, (self.folder / record).read_bytes())
        mirrored = [folder for folder in reversed(local) if _send(folder, remote / folder.name)]
        if not mirrored:
            return
        for name, files in _by_checkpoint(remote.names()).items():
            # One that is ahead of us and was never here is the work of a lost machine: it stays.
            superseded = name in self._seen or _step(name) < step_of(mirrored[0])
            if superseded and self.folder / name not in local:
                _delete(remote / name, files)

    def _place(self) -> Bucket:
        """Where this run belongs in the bucket.

        A run with a budget that starts on a new machine during an outage chooses a step count of
        its own. Its checkpoints must not mix with those of the first, nor replace them.
        """
        path = self.folder / LENGTH
        if not path.exists() or self.bucket.read(LENGTH) in (None, path.read_bytes()):
            return self.bucket
        return self.bucket / f"length-{text_digest(path.read_bytes(), 8)}"

    def _has_reached(self, step: int) -> bool:
        newest_first = reversed(list_checkpoints(self.folder))
        return any(step_of(folder) >= step and _is_good(folder) for folder in newest_first)

    def _best(self) -> str | None:
        """The checkpoint that the run would export."""
        try:
            return f"step-{Manifest.read(list_checkpoints(self.folder)[-1] / MANIFEST).best_step}"
        except (IndexError, OSError, ValueError):
            return None

    def _fetch(self, remote: Bucket, files: set[str], target: Path) -> None:
        log.info("Fetching %s.", remote.url)
        draft = self.folder / ".draft-fetched"
        shutil.rmtree(draft, ignore_errors=True)
        try:
            for file in files:
                remote.download(file, draft / file)
                flush_to_disk(draft / file)
            if damage := find_damage(draft):
                log.warning("Passing over %s, which is damaged: %s", remote.url, damage)
                remote.delete(MANIFEST)  # so that a good one of this step takes its place
                return
            if target.exists():
                discard(target)
            draft.rename(target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


class Uploader(Callback):
    """Keeps a mirror current from a thread. A failure is logged once and tried again."""

    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._wake = threading.Event()
        self._wake.set()
        self._closing = False
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="mirror", daemon=True)
        self._thread.start()

    def on_checkpoint(self, step: int, folder: Path) -> None:
        self._wake.set()

    def close(self) -> None:
        """Finish uploading, for as long as the server answers."""
        self._closing = True
        self._wake.set()
        try:
            self._mirror.bucket.run_while_up(self._thread.join)
        except STORAGE_ERRORS as error:
            self._failure = error
        if self._failure:
            log.warning("The mirror is behind; the next `fournee run` brings it up to date.")

    def _run(self) -> None:
        while True:
            self._wake.wait(RETRY_SECONDS if self._failure else None)
            self._wake.clear()
            last = self._closing
            self._push()
            if last:
                return

    def _push(self) -> None:
        try:
            self._mirror.push()
        except (*STORAGE_ERRORS, OSError) as error:
            if not self._failure:
                log.warning("%s Training goes on, and the mirror will catch up.", error)
            self._failure = error
        else:
            if self._failure:
                log.info("The mirror at %s has caught up.", self._mirror.bucket.url)
            self._failure = None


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
