"""The files that a job and the agent share on the host, and those that travel with a run."""

import time
from contextlib import suppress
from pathlib import Path

from ...tasks.workspace.layout import Layout
from ...training.checkpoints.mirror import RECORDS
from .protocol import JobRecord

_ATTACHED_SECONDS = 120  # a closed lid leaves the connection open, so only a heartbeat counts


class JobFiles:
    def __init__(self, layout: Layout) -> None:
        self.lock = layout.lock("job")
        self.record = layout.state / "job.json"
        self.log = layout.state / "job.log"
        self.attached = layout.state / "job.attached"
        self.fetched = layout.state / "job.fetched"
        self.incoming = layout.root / ".fournee" / "incoming" / layout.name

    def read(self) -> JobRecord | None:
        with suppress(FileNotFoundError):
            return JobRecord.read(self.record)
        return None

    def is_attached(self) -> bool:
        with suppress(FileNotFoundError):
            return time.time() - self.attached.stat().st_mtime < _ATTACHED_SECONDS
        return False

    def clear(self) -> None:
        for path in (self.record, self.log, self.attached, self.fetched):
            path.unlink(missing_ok=True)
        self.log.parent.mkdir(parents=True, exist_ok=True)


def run_records(layout: Layout, fingerprint: str) -> list[Path]:
    """What a run needs beside its checkpoints: its length, dry run, history and cost."""
    stored = (layout.runs / fingerprint / name for name in (layout.length.name, "spent.json"))
    return [*stored, *(layout.checkpoints / fingerprint / name for name in RECORDS)]
