"""The host's end of a connection. It answers calls until its input ends, and holds no state that
the next connection would need."""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import yaml

from ...tasks.config.launched import editing_launched
from ...tasks.config.params import check_name
from ...tasks.workspace.bookkeeping.attempt import is_running, last_attempt
from ...tasks.workspace.inputs.contents import Contents
from ...tasks.workspace.inputs.hashing import Hasher
from ...tasks.workspace.inputs.watching import files_read
from ...tasks.workspace.layout import Layout
from ...tasks.workspace.resolved import last_resolved
from ...tasks.workspace.results.outputs import Outputs
from ...tasks.workspace.results.store import MANIFEST as RESULT_MANIFEST
from ...tasks.workspace.results.store import results_in
from ...tasks.workspace.root import create_workspace
from ...tasks.workspace.table import STAGES
from ...training.checkpoints.folder import Manifest, list_checkpoints
from ...training.disk.cache_file import read_cached, write_cached
from ...training.disk.digests import file_digest
from ...training.disk.files import expand_home, write_atomically
from ...training.display.progress import ProgressSnapshot
from ...training.errors import FourneeError, UserError
from ...training.system.locks import file_lock, is_locked
from .job_files import JobFiles, run_records
from .protocol import (
    EVENT,
    READY,
    Channel,
    ConnectionLost,
    Event,
    Inventory,
    JobRecord,
    JobRequest,
    JobState,
)

_MARKER = ".fournee/received.json"  # lists the files that were sent, and marks the folder as ours
_EVENT_SECONDS = 0.5
_LAST_LINES = 20


class Agent:
    """The methods before `serve` are the calls. Paths are relative to the workspace."""

    layout: Layout
    files: JobFiles

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._expected: dict[str, str] = {}
        self._closing, self._relay = threading.Event(), None

    def open(self, folder: str, name: str) -> None:
        check_name(name)
        root = Path.home() / expand_home(folder)
        if root.exists() and not (root / _MARKER).exists() and any(root.iterdir()):
            raise UserError(
                f"{root} holds other files, which a run could overwrite. Name a new folder, such "
                f"as {root / 'fournee'}."
            )
        self.layout = Layout(root.resolve(), name)
        self.files = JobFiles(self.layout)

    def state(self) -> JobState:
        is_alive = is_locked(self.files.lock)  # first: a job records its exit before it ends
        layout, stages = self.layout, {}
        if last_resolved(layout):
            done, attempt = Outputs(layout).done(), last_attempt(layout)
            stages = {stage: "done" if stage in done else "to do" for stage in STAGES}
            if attempt and attempt.stage in stages and is_running(layout):
                stages[attempt.stage] = "running"
        return JobState(
            job=self.files.read(), is_alive=is_alive, stages=stages, progress=self._progress()
        )

    def inventory(self, fingerprint: str) -> Inventory:
        layout, checkpoints, receipt = self.layout, [], None
        for folder in list_checkpoints(layout.checkpoints / fingerprint):
            with suppress(OSError, ValueError):  # it was pruned meanwhile
                checkpoints.append(Manifest.of(folder))
        with suppress(FileNotFoundError):
            if pushed := Outputs(layout).manifest("push"):
                receipt = pushed.key, layout.receipt.read_text("utf-8")
        records = filter(Path.exists, run_records(layout, fingerprint))
        return Inventory(
            results=list(results_in((layout.runs / fingerprint).glob(f"*/{RESULT_MANIFEST}"))),
            checkpoints=checkpoints,
            records=[path.relative_to(layout.root).as_posix() for path in records],
            receipt=receipt,
        )

    def expect(self, digests: dict[str, str]) -> dict[str, int]:
        """Of these files' contents, those that are lacking, with the bytes received so far."""
        root = self.layout.root
        if not (root / _MARKER).exists():
            write_cached(root / _MARKER, list[str], [])
        create_workspace(root)
        present = filter(Path.is_file, (root / place for place in digests))
        found = Hasher(root / ".fournee" / "md5.json", "md5").digests(present)
        self._expected = {p: md5 for p, md5 in digests.items() if found.get(root / p) != md5}
        self.files.incoming.mkdir(parents=True, exist_ok=True)
        received = {path.name: path.stat().st_size for path in self.files.incoming.iterdir()}
        return {md5: received.get(md5, 0) for md5 in self._expected.values()}

    def receive(self, sizes: dict[str, int]) -> None:
        """Nothing is put in place until all has arrived and is verified."""
        incoming = self.files.incoming
        for md5, size in sizes.items():
            with (incoming / md5).open("ab") as file:
                self._channel.receive_file(file, size, lambda count: None)
        last_places = {md5: place for place, md5 in self._expected.items()}
        for md5, place in last_places.items():
            if file_digest(incoming / md5, "md5") != md5:
                (incoming / md5).unlink()
                raise UserError(f"{place} arrived damaged. Run the same command again.")
        for place, md5 in self._expected.items():
            target = self.layout.root / place
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)  # it may be a hard link
            put = shutil.move if last_places[md5] == place else shutil.copyfile
            put(incoming / md5, target)
        shutil.rmtree(incoming)

    def configure(
        self,
        experiments: dict[str, Any],
        pins: dict[str, str],
        inputs: list[tuple[str, str]],
        sent: list[str],
    ) -> None:
        """Record the settings, and delete what was once sent for `inputs` and is gone at home."""
        root = self.layout.root
        with editing_launched(root) as launched:  # its lock covers the other two files
            launched.pins |= pins
            params = yaml.safe_load((root / "params.yaml").read_bytes())
            params["experiments"] |= experiments
            write_atomically(root / "params.yaml", yaml.dump(params, Dumper=_QuotingDumper))
            earlier = set(read_cached(root / _MARKER, list[str]) or ())
            gone = {root / place for place in earlier.difference(sent)}
            for stage, named in inputs:
                found = Contents(root).files(named, files_read(root, stage, named))
                for path in gone.intersection(found.values()):
                    path.unlink()
            write_cached(root / _MARKER, list[str], sorted(earlier.union(sent)))

    def unset(self, names: list[str]) -> list[str]:
        """Those of these variables that a job would not inherit."""
        return [name for name in names if name not in os.environ]

    def start(self, request: dict[str, Any]) -> None:
        """The job gets a session of its own, and the lock that shows it to be alive."""
        job, files, state = JobRequest.model_validate(request), self.files, self.state()
        if state.is_working:
            raise UserError(f"{self.layout.name} is running already.")
        if state.job and state.is_alive:  # it waits to shut the machine down
            os.kill(state.job.pid, signal.SIGTERM)
        with file_lock(files.lock) as lock:
            files.clear()
            with files.log.open("ab") as log:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", f"{__package__}.job", self.layout.name],
                    cwd=self.layout.root,
                    env=os.environ | job.variables,
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    pass_fds=[lock.fileno()],
                    start_new_session=True,
                )
            assert process.stdin
            JobRecord(id=job.id, fingerprint=job.fingerprint, pid=process.pid).write(files.record)
            with process.stdin:
                process.stdin.write(job.model_dump_json().encode())

    def stop(self) -> None:
        if (state := self.state()).job and state.is_working:
            os.kill(state.job.pid, signal.SIGTERM)

    def follow(self, offset: int | None) -> None:
        """Relay the job's log from `offset`, and its progress."""
        self._relay = threading.Thread(target=self._relay_log, args=[offset], daemon=True)
        self._relay.start()

    def send(self, offsets: dict[str, int]) -> None:
        """The sizes come first, and then the bytes. An open file outlives its folder's pruning."""
        with ExitStack() as stack:
            try:
                files = [stack.enter_context((self.layout.root / p).open("rb")) for p in offsets]
            except FileNotFoundError:
                self._channel.send({"value": None})
                return
            sizes = [
                max(0, os.fstat(file.fileno()).st_size - file.seek(offset))
                for file, offset in zip(files, offsets.values(), strict=True)
            ]
            self._channel.send({"value": sizes})
            for file, size in zip(files, sizes, strict=True):
                self._channel.send_file(file, size, lambda count: self._heartbeat())

    def acknowledge(self) -> None:
        """All of the job's work is at home, verified."""
        self.files.fetched.touch()

    def serve(self) -> None:
        self._channel.send_bytes(READY + b"\n")
        with suppress(ConnectionLost):
            while self._answer(*self._channel.receive()):
                self._heartbeat()
        self._closing.set()
        if self._relay:
            self._relay.join()

    def _answer(self, method: str, arguments: dict[str, Any]) -> bool:
        try:
            value = getattr(self, method)(**arguments)
        except ConnectionLost:
            raise
        except (FourneeError, OSError) as error:
            self._channel.send({"error": str(error)})
            return False
        self._channel.send({"value": value})
        return True

    def _heartbeat(self) -> None:
        if self._relay:
            with suppress(OSError):
                self.files.attached.touch()

    def _progress(self) -> ProgressSnapshot | None:
        attempt = last_attempt(self.layout)
        return attempt.progress if attempt and not attempt.ending else None

    def _relay_log(self, offset: int | None) -> None:
        with suppress(OSError), self.files.log.open("rb") as log:
            limit, offset, is_last = _LAST_LINES if offset is None else 0, offset or 0, False
            while not is_last:
                is_last = self._closing.wait(_EVENT_SECONDS)
                log.seek(offset)
                whole = b"".join(log.read().rpartition(b"\n")[:2])
                offset += len(whole)
                # Of a progress bar that some library redraws, only its last state.
                text = re.sub(r"[^\n]*\r(?!\n)", "", whole.decode(errors="replace"))
                progress = None if is_last else self._progress()
                event = Event(lines=text.splitlines()[-limit:], offset=offset, progress=progress)
                sys.stderr.buffer.write(EVENT + event.model_dump_json().encode() + b"\n")
                sys.stderr.buffer.flush()
                limit = 0


class _QuotingDumper(yaml.SafeDumper):
    """No YAML version then reads a text as a number or a date."""

    def represent_text(self, text: str) -> yaml.Node:
        return self.represent_scalar("tag:yaml.org,2002:str", text, '"')


_QuotingDumper.add_representer(str, _QuotingDumper.represent_text)

if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not enter the protocol
    Agent(Channel(sys.stdin.buffer, replies)).serve()
