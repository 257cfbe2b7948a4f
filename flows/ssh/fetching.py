"""Brings a run's results and checkpoints home. Each gets its name only once it is verified."""

import logging
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePosixPath

from ...tasks.workspace.layout import Layout
from ...tasks.workspace.results.outputs import Outputs
from ...tasks.workspace.results.store import StageResult, Store
from ...tasks.workspace.table import STAGES
from ...training.checkpoints import folder as disk
from ...training.disk.digests import digest_of, file_digest
from ...training.disk.files import flush_to_disk, write_atomically
from ...training.errors import UserError
from ...training.system.locks import file_lock
from ..stages import experiment_lock
from .connection import Connection
from .job_files import JobFiles, run_records
from .protocol import Inventory

log = logging.getLogger(__name__)

_INCOMING = ".incoming-"


class Fetcher:
    """A transfer that was cut resumes at its last byte, on this connection or on a later one."""

    def __init__(self, layout: Layout, fingerprint: str, keep: int) -> None:
        """`keep` is the number of checkpoints to keep at home. With 0, none is fetched."""
        self._layout, self._fingerprint, self._keep = layout, fingerprint, keep
        self._store, self._run_folder = Store(layout), layout.checkpoints / fingerprint
        self._seen: list[object] = []
        self.damaged: list[str] = []
        """What is not at home, since the host's own copy does not match its checksums."""

    def fetch(self, connection: Connection, is_final: bool = False) -> Inventory:
        """Whatever is new. The results come first, as they are what the user waits for."""
        with file_lock(self._layout.lock("fetch"), "Waiting for another fetch of this run."):
            there = connection.inventory(self._fingerprint)
            results = [result for result in there.results if result not in self._seen]
            newest = there.checkpoints[-1] if there.checkpoints and self._keep else None
            has_news = newest is not None and newest not in self._seen
            if results or has_news or is_final:
                self._fetch_records(connection, there)
            for result in results:
                self._fetch_result(connection, result, is_final)
            if has_news:
                self._fetch_checkpoints(connection, there, is_final)
        return there

    def fetch_log(self, connection: Connection) -> None:
        """The host may be gone by the time that its output is wanted."""
        path = JobFiles(self._layout).log
        path.unlink(missing_ok=True)
        connection.download({self._relative(path): path}, "")

    def link_outputs(self, there: Inventory) -> None:
        """Make what has arrived the experiment's outputs, as far as its settings mean it."""
        layout, outputs = self._layout, Outputs(self._layout)
        with experiment_lock(layout):
            layout.attempt.unlink(missing_ok=True)
            for stage in STAGES:
                key = outputs.key(stage)
                if stage == "push" and there.receipt and there.receipt[0] == key:
                    outputs.clear(stage)
                    write_atomically(layout.receipt, there.receipt[1])
                    outputs.save(stage)
                    continue
                is_linked = outputs.manifest(stage) == self._store.find(key)
                if not ((is_linked and outputs.is_intact(stage)) or outputs.restore(stage)):
                    break
            outputs.commit_to_dvc()

    def _fetch_records(self, connection: Connection, there: Inventory) -> None:
        known = {self._relative(p): p for p in run_records(self._layout, self._fingerprint)}
        for place in known.keys() & set(there.records):
            temporary = known[place].with_name(f".{known[place].name}.tmp")
            temporary.unlink(missing_ok=True)
            if connection.download({place: temporary}, ""):
                temporary.replace(known[place])

    def _fetch_result(self, connection: Connection, result: StageResult, is_final: bool) -> None:
        store = self._store
        if not result.key.startswith(f"{self._fingerprint}/"):
            raise UserError(f"{connection.host} lists a result of another run, {result.key}.")
        if store.find(result.key) == result and store.retrieve(result.key):
            self._seen.append(result)
            return
        folder = store.folder(result.key)
        temporary = folder.with_name(f"{_INCOMING}{folder.name}-{digest_of(result.files, 8)}")

        def is_whole(found: Path) -> bool:
            return all(file_digest(found / n, "md5") == md5 for n, md5 in result.files.items())

        label = f"Fetching the outputs of {folder.name.partition('-')[0]}"
        if self._download(
            connection, {folder: (temporary, result.files)}, is_whole, label, is_final
        ):
            store.replace(result, {name: temporary / name for name in result.files})
            shutil.rmtree(temporary, ignore_errors=True)
            self._seen.append(result)

    def _fetch_checkpoints(self, connection: Connection, there: Inventory, is_final: bool) -> None:
        """The newest and the best, which the run needs to end with the same model."""
        newest, run_folder = there.checkpoints[-1], self._run_folder
        wanted = [one for one in there.checkpoints if one.step in (newest.best_step, newest.step)]
        temporaries = {
            disk.checkpoint_path(run_folder, one.step): (
                run_folder / f"{_INCOMING}{one.step}-{one.crc32}",
                [*one.files, disk.MANIFEST],
            )
            for one in wanted
            if one not in self._seen and not self._has(one)
        }
        for stale in set(run_folder.glob(f"{_INCOMING}*")) - {
            one for one, _ in temporaries.values()
        }:
            shutil.rmtree(stale)
        label = f"Fetching the checkpoint of step {newest.step}" * is_final
        if not self._download(
            connection, temporaries, lambda d: not disk.find_damage(d), label, is_final
        ):
            return
        with disk.run_lock(run_folder):
            for folder in disk.list_checkpoints(run_folder):  # the host has rolled back from these
                if folder in temporaries or disk.step_of(folder) > newest.step:
                    disk.put_aside(folder)
            for folder, (temporary, _) in temporaries.items():
                temporary.rename(folder)
            flush_to_disk(run_folder)
            disk.prune(run_folder, self._keep)
        self._seen += wanted

    def _has(self, manifest: disk.Manifest) -> bool:
        folder = disk.checkpoint_path(self._run_folder, manifest.step)
        return not disk.find_damage(folder) and disk.Manifest.of(folder) == manifest

    def _download(
        self,
        connection: Connection,
        temporaries: Mapping[Path, tuple[Path, Iterable[str]]],
        is_whole: Callable[[Path], bool],
        label: str,
        is_final: bool,
    ) -> bool:
        """For each folder of the host, these files into a temporary one. Twice, if need be."""
        files = {
            self._relative(folder / _checked(name)): temporary / name
            for folder, (temporary, names) in temporaries.items()
            for name in names
        }
        for _ in range(2):
            if not connection.download(files, label):
                break
            if not (
                damaged := [
                    temporary for temporary, _ in temporaries.values() if not is_whole(temporary)
                ]
            ):
                for path in files.values():
                    flush_to_disk(path)
                return True
            for temporary in damaged:
                shutil.rmtree(temporary)
        if is_final:  # before that, the host may simply have pruned or replaced it
            self.damaged += map(self._relative, temporaries)
        return False

    def _relative(self, path: Path) -> str:
        return path.relative_to(self._layout.root).as_posix()


def _checked(name: str) -> str:
    """A rented machine does not get to choose where files are written at home."""
    if name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise UserError(f"The host lists {name!r}, which is not a path inside a checkpoint.")
    return name
