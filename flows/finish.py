"""The end of a command: its work goes to `storage`, then a notice, then `finish.command`.

A sweep is many runs and one command. So each run only makes itself known, with `register_run`, and
the outermost `finishing` block acts once, on the settings of the last.
"""

import logging
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from platform import node
from typing import TYPE_CHECKING, Protocol

from ..tasks.config.params import Params
from ..tasks.launch.gpu_locks import is_machine_in_use, machine_in_use
from ..tasks.runs.storage import has_trained, is_writable, upload
from ..tasks.stopping import stopping_at_once
from ..tasks.workspace.bookkeeping.attempt import last_attempt
from ..tasks.workspace.bookkeeping.spending import read_spending
from ..tasks.workspace.layout import Layout
from ..training.disk.digests import text_digest
from ..training.disk.stored import StoredRecord
from ..training.display.units import duration, money
from ..training.errors import (
    CapReached,
    FourneeError,
    GateError,
    NotStoredError,
    Paused,
    Stopped,
    UserError,
)
from ..training.network.retries import stage_waits, with_retries
from ..training.settings.experiment import Experiment
from .notices import check_receivers, send_notice

if TYPE_CHECKING:
    from ..tasks.workspace.request import RunRequest

log = logging.getLogger(__name__)

_STILL_ON = "The machine is still on"
_SENT_COMMANDS = ".fournee/sent_commands.json"


class Handover(Protocol):
    """The way of a run's work to another machine than this one, as with `fournee run --on`."""

    command: str
    """What the user types there."""

    def hand_over(self, failure: BaseException | None, is_only_copy: bool) -> bool:
        """Returns whether the work has arrived. For an only copy, it waits for that."""
        ...


@dataclass
class _Command:
    handover: Handover | None = None
    locks: ExitStack = field(default_factory=ExitStack)
    runs: dict[str, "RunRequest"] = field(default_factory=dict)  # by name, the latest last
    is_complete: bool = False  # whether the latest was asked for every stage
    to_store: dict[Layout, str] = field(default_factory=dict)  # each one's `storage`


class _SentCommands(StoredRecord):
    """The digest of each `finish.command` that has gone to a host from this workspace. Such a
    command may power a machine off, and is not meant for this one."""

    machine: str
    root: str
    digests: list[str]

    @classmethod
    def of(cls, root: Path) -> list[str]:
        """A copy of the workspace on a rented machine has another name and another path."""
        with suppress(FileNotFoundError):
            sent = cls.read(root / _SENT_COMMANDS)
            return sent.digests if sent.machine == node() or sent.root == str(root) else []
        return []


def reserve_for_hosts(root: Path, command: str | None) -> None:
    """From now on, `command` does not run in this workspace."""
    if command:
        digests = sorted({*_SentCommands.of(root), text_digest(command)})
        _SentCommands(machine=node(), root=str(root), digests=digests).write(root / _SENT_COMMANDS)


def _command_here(request: "RunRequest") -> str | None:
    command = request.resolution.settings.finish.command
    is_sent = command and text_digest(command) in _SentCommands.of(request.layout.root)
    return None if is_sent else command


_current: ContextVar[_Command] = ContextVar("current")


@contextmanager
def finishing(handover: Handover | None = None) -> Iterator[None]:
    """If `storage` lacks some of the block's work, raise NotStoredError, however it ended."""
    if _current.get(None):
        yield
        return
    current, failure = _Command(handover), None
    token = _current.set(current)
    try:
        yield
    except BaseException as error:
        failure = error
        raise
    finally:
        _current.reset(token)
        with current.locks:
            not_stored = _store(current, failure)
            if current.runs:
                _finish(current, not_stored or failure)
        if not_stored:
            raise not_stored


def register_run(request: "RunRequest", stages: Sequence[str]) -> None:
    """A run that stops short of training, as a plan does, keeps the machine on and tells nobody."""
    if not (current := _current.get(None)):
        return
    settings = request.resolution.settings
    if "train" in stages and not current.handover and _command_here(request):
        _refuse_to_lose_the_model(settings, stages)
    if not current.runs:
        current.locks.enter_context(machine_in_use())
    current.to_store |= _storages(request)
    if "train" in stages:
        if not current.runs:
            check_receivers(settings.finish.notify)
        current.runs.pop(request.layout.name, None)
        current.runs[request.layout.name] = request
        current.is_complete = "push" in stages


def _refuse_to_lose_the_model(settings: Experiment, stages: Sequence[str]) -> None:
    publishes = settings.push.repo and "push" in stages
    if not (_outlives_machine(settings) or publishes):
        other = (
            ", or run every stage so that it is pushed" if settings.push.repo else " or push.repo"
        )
        raise UserError(
            f"finish.command may delete this machine, which would hold the only copy of the model. "
            f"Set storage{other}. If the disk outlives the command, set finish.disk_survives: true."
        )


def _outlives_machine(settings: Experiment) -> bool:
    return bool(settings.storage or settings.finish.disk_survives)


def _storages(request: "RunRequest") -> dict[Layout, str]:
    """Of the experiment and of its ancestors, which it builds first."""
    root, ancestor = request.layout.root, request.resolution.parent
    storages = {request.layout: request.resolution.settings.storage}
    while ancestor:
        params = Params.read(root)
        storages[Layout(root, ancestor)] = params.load(ancestor).storage
        ancestor = params.parent_of(ancestor)
    return {layout: storage for layout, storage in storages.items() if storage}


def _store(current: _Command, failure: BaseException | None) -> NotStoredError | None:
    """Upload what is left. A run that failed with nothing trained keeps its own error."""
    for layout, storage in current.to_store.items():
        if failure is not None and not has_trained(layout):
            continue
        try:
            with stopping_at_once():
                waits = [] if is_interruption(failure) else stage_waits()
                with_retries(partial(upload, layout, storage), waits)
        except FourneeError as error:
            causes = dict.fromkeys(str(cause) for cause in (failure, error) if cause)
            warning = (
                f"The work of {layout.name} is not all in {storage}, so keep this machine. The "
                "same command uploads the rest, and trains nothing twice."
            )
            return NotStoredError("\n".join([*causes, warning]))
    return None


def is_interruption(failure: BaseException | None) -> bool:
    """A signal, as opposed to the end of a window or of the money."""
    is_planned = isinstance(failure, Paused | CapReached)
    return isinstance(failure, Stopped | KeyboardInterrupt) and not is_planned


def _finish(current: _Command, failure: BaseException | None) -> None:
    name, request = next(reversed(current.runs.items()))
    settings = request.resolution.settings
    command, receivers = _command_here(request), settings.finish.notify
    if settings.finish.command and not command:
        log.info("finish.command was sent to a host with --on, so it is not run on this machine.")
    if not (command or receivers):
        return
    event, advice = _event(failure, name)
    if current.handover:
        advice = f"`{current.handover.command}` fetches its work, and resumes it if need be."
    lines = [
        _verdict_line(request, current.is_complete)
        if failure is None
        else str(failure) or repr(failure)
    ]
    seconds = sum(read_spending(run.layout).total for run in current.runs.values())
    cost = f", and cost {money(settings.cost.dollars(seconds))}" if settings.cost.per_hour else ""
    lines += [f"Over all attempts it took {duration(seconds)}{cost}.", advice]
    reason = _reason_to_stay_on(current, request, failure, lines) if command else None
    if reason:
        lines.append(f"{_STILL_ON}. finish.command is not run, because {reason}.")
        log.warning("%s", lines[-1])
    send_notice(receivers, f"{name} has {event}", "\n".join(lines))
    if command and not reason:
        log.info("Running finish.command.")
        ran = subprocess.run(command, shell=True, cwd=request.layout.root, check=False)
        if ran.returncode > 0:  # a shutdown may end it with a signal
            message = f"finish.command failed with status {ran.returncode}."
            log.warning("%s %s.", message, _STILL_ON)
            send_notice(receivers, f"{name}: {_STILL_ON.lower()}", message)


def _event(failure: BaseException | None, name: str) -> tuple[str, str]:
    """What became of the run, and what to do next."""
    if failure is None:
        return "finished", f"Its files are in outputs/{name}/."
    if isinstance(failure, Stopped | KeyboardInterrupt):
        event = "paused" if isinstance(failure, Paused) else "stopped"
        return event, f"`fournee run {name}` resumes it."
    return "failed", f"`fournee status {name}` says more, and `fournee run {name}` tries again."


def _verdict_line(request: "RunRequest", is_complete: bool) -> str:
    from ..tasks.evaluation.results import read_verdict
    from ..tasks.workspace.resolved import load_job

    with suppress(OSError, ValueError, FourneeError):
        if is_complete and (
            verdict := read_verdict(load_job(request.layout.root, request.layout.name))
        ):
            return str(verdict)
    return "The stages that were asked for are done."


def _reason_to_stay_on(
    current: _Command, request: "RunRequest", failure: BaseException | None, news: list[str]
) -> str | None:
    """Why the machine must stay as it is. `news` goes out ahead of a wait for the handover."""
    layout, settings = request.layout, request.resolution.settings
    if isinstance(failure, NotStoredError):
        return "`storage` lacks some of the work"
    if isinstance(failure, Paused) or is_interruption(failure):
        return "the run is meant to be resumed"
    if settings.push.repo and _push_has_failed(layout, failure):
        return f"the model is not yet in {settings.push.repo}"
    holds_training = any(has_trained(run.layout) for run in current.runs.values())
    if failure and settings.storage and not holds_training and not is_writable(settings.storage):
        return "`storage` cannot be written to"
    is_copied = _outlives_machine(settings) or (failure is None and _is_published(layout))
    if current.handover:
        if is_only_copy := holds_training and not is_copied:
            wait = "finish.command waits until the work has been fetched."
            log.info("%s", wait)
            title = f"{layout.name} is waiting to be fetched"
            send_notice(settings.finish.notify, title, "\n".join([*news, f"{_STILL_ON}. {wait}"]))
        is_copied |= current.handover.hand_over(failure, is_only_copy)
    if holds_training and not is_copied:
        return f"{layout.name} is not published, and this machine has the only copy of it"
    current.locks.close()  # only now, or a run that ends beside this one could cut its upload short
    return "another run is at work on this machine" if is_machine_in_use() else None


def _push_has_failed(layout: Layout, failure: BaseException | None) -> bool:
    """A model that is held back, by a gate or by the cap, is not owed to the Hub."""
    if failure is None or isinstance(failure, GateError | CapReached):
        return False
    attempt = last_attempt(layout)
    return bool(attempt and attempt.stage == "push")


def _is_published(layout: Layout) -> bool:
    from ..training.publishing.upload import Receipt

    return layout.receipt.exists() and Receipt.read(layout.receipt).pushed
