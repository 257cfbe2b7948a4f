"""The record at home of a job on a host, from its start until its work has been fetched."""

import logging
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Self

from ...tasks.workspace.layout import Layout
from ...tasks.workspace.resolved import Resolved
from ...training.disk.stored import StoredRecord
from ...training.errors import FourneeError, UserError
from ..status import Status
from .connection import Connection, NotInstalled
from .host import Host
from .installation import Installation
from .protocol import JobState

log = logging.getLogger(__name__)


class RemoteJob(StoredRecord):
    id: str
    host: Host
    installation: Installation

    @classmethod
    def of(cls, layout: Layout) -> Self | None:
        with suppress(FileNotFoundError):
            return cls.read(_path(layout))
        return None

    def record(self, layout: Layout) -> None:
        self.write(_path(layout))

    def forget(self, layout: Layout) -> None:
        if (recorded := self.of(layout)) and recorded.id == self.id:
            _path(layout).unlink(missing_ok=True)

    def is_in(self, state: JobState) -> bool:
        """Whether the host still has this job, at work or ended in order."""
        return bool(state.job and state.job.id == self.id and (state.is_alive or state.job.exit))

    def ask(self, layout: Layout) -> JobState | None:
        """None if the host does not answer, or wants a password."""
        try:
            with Connection.open(self.host, self.installation, layout.name, None) as connection:
                return connection.state()
        except NotInstalled:
            return JobState()
        except FourneeError:
            return None

    def command(self, layout: Layout) -> str:
        return shlex.join(["fournee", "run", layout.name, "--on", str(self.host)])


def refuse_second_job(layout: Layout) -> None:
    """Before the experiment runs anywhere else. A host that does not answer may be gone."""
    if not (earlier := RemoteJob.of(layout)):
        return
    state, command = earlier.ask(layout), earlier.command(layout)
    if state is None:
        log.warning(
            "%s was last started on %s, which does not answer. If that machine still exists, it "
            "may be training and billing: press Ctrl-C, and `%s` attaches to it.",
            *(layout.name, earlier.host, command),
        )
    elif earlier.is_in(state):
        raise UserError(
            f"{earlier.host} has a run of {layout.name} that has not been fetched. `{command}` "
            "attaches to it and fetches its work, and with --stop it stops it first."
        )


def with_remote_job(root: Path, status: Status) -> Status:
    """Asks the host, if the experiment has a job there."""
    layout = Layout(root, status.name)
    if status.state == "up to date" or not (remote := RemoteJob.of(layout)):
        return status
    host, command = remote.host, remote.command(layout)
    status = status.model_copy(update={"host": str(host)})
    if (state := remote.ask(layout)) is None:
        cause = f"{host} does not answer, or asks for a password. `{command}` attaches."
        if Resolved.read(layout.settings).experiment.storage:
            cause += f" If it shut down at the end, `fournee run {layout.name}` fetches its work."
        return status.model_copy(update={"state": "unreachable", "cause": cause})
    if not (state.job and remote.is_in(state)):
        cause = f"{host} no longer runs it. `{command}` resumes it."
        return status.model_copy(update={"state": "failed", "cause": cause})
    update = {"state": "running", "stages": state.stages or status.stages, "cause": None}
    if exit := state.job.exit:
        cause = f"{exit.message or 'It has finished.'} `{command}` fetches its work."
        return status.model_copy(update=update | {"state": "not fetched", "cause": cause})
    return status.model_copy(update=update | {"progress": state.progress})


def _path(layout: Layout) -> Path:
    return layout.state / "remote.json"
