"""What the two ends of a connection exchange: lines of JSON, and the bytes of files."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Annotated, Any, Self

from pydantic import Field
from pydantic_core import to_json

from ...tasks.workspace.results.store import StageResult
from ...training.checkpoints.folder import Manifest
from ...training.disk.stored import Record, StoredRecord
from ...training.display.progress import ProgressSnapshot
from ...training.errors import FourneeError, Stopped, TransientError

READY = b"fournee-ready"
"""The agent's first line. A login script may print others before it."""
EVENT = b"fournee-event "
"""Starts an `Event` on standard error, which ssh carries beside a transfer."""

_BLOCK = 2**20

Fingerprint = Annotated[str, Field(pattern=r"^[0-9a-f]{12}$")]


class ConnectionLost(TransientError):
    """The other end has gone. The job continues."""


class JobRequest(Record):
    """It holds secrets, so it is only ever in memory and in pipes."""

    id: str
    fingerprint: Fingerprint
    identities: dict[str, str]
    """Each stage's digest at home, which the host has to arrive at too."""
    until: str | None
    overrides: list[str]
    variables: dict[str, str]
    selftest: bool
    command: str
    """What the user types to attach, for notices."""


class Exit(Record):
    code: int = 0
    message: str = ""
    is_stop: bool = False

    @classmethod
    def after(cls, failure: BaseException | None) -> Self:
        if failure is None:
            return cls()
        if isinstance(failure, FourneeError):
            is_stop = isinstance(failure, Stopped)
            return cls(code=failure.exit_code, message=str(failure), is_stop=is_stop)
        return cls(code=1, message=f"The run failed with {type(failure).__name__}: {failure}")

    def error(self) -> FourneeError | None:
        """With the exit code that the run would have had at home."""
        if not (self.code or self.is_stop):
            return None
        error = (Stopped if self.is_stop else FourneeError)(self.message)
        error.exit_code = self.code
        return error


class JobRecord(StoredRecord):
    """An experiment's latest job on the host."""

    id: str
    fingerprint: Fingerprint
    pid: int
    exit: Exit | None = None
    """Set once the work is over. The process may then wait, to run `finish.command`."""


class JobState(Record):
    job: JobRecord | None = None
    is_alive: bool = False
    stages: dict[str, str] = {}
    progress: ProgressSnapshot | None = None

    @property
    def is_working(self) -> bool:
        return bool(self.job and self.is_alive and not self.job.exit)


class Inventory(Record):
    """What the host has of one run."""

    results: list[StageResult] = []
    checkpoints: list[Manifest] = []  # the oldest first
    records: list[str] = []
    """The paths of the small files beside those."""
    receipt: tuple[str, str] | None = None
    """The push stage's key, and its push.json."""

    @property
    def newest_step(self) -> int:
        return self.checkpoints[-1].step if self.checkpoints else 0


class Event(Record):
    lines: list[str] = []
    offset: int
    """How much of the job's log has been sent."""
    progress: ProgressSnapshot | None = None


class Channel:
    def __init__(self, source: IO[bytes], sink: IO[bytes]) -> None:
        self._source, self._sink = source, sink

    def send(self, message: object) -> None:
        self.send_bytes(to_json(message) + b"\n")

    def send_bytes(self, content: bytes) -> None:
        with _noticing_loss():
            self._sink.write(content)
            self._sink.flush()

    def receive(self) -> Any:
        return json.loads(self.receive_line())

    def receive_line(self) -> bytes:
        with _noticing_loss():
            line = self._source.readline()
        if not line.endswith(b"\n"):
            raise _lost()
        return line.strip()

    def send_file(self, file: IO[bytes], size: int, advance: Callable[[int], object]) -> None:
        while size:
            if not (block := file.read(min(size, _BLOCK))):
                raise TransientError(f"{file.name} was changed while it was being sent.")
            self.send_bytes(block)
            size -= len(block)
            advance(len(block))

    def receive_file(self, file: IO[bytes], size: int, advance: Callable[[int], object]) -> None:
        while size:
            with _noticing_loss():
                block = self._source.read(min(size, _BLOCK))
            if not block:
                raise _lost()
            file.write(block)
            size -= len(block)
            advance(len(block))


def _lost() -> ConnectionLost:
    return ConnectionLost("The connection was lost.")


@contextmanager
def _noticing_loss() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _lost() from error
