"""The end of a command that trains: a notice, and then the user's `finish.command`.

A sweep is many runs and one command. So each run only makes itself known, with `take_part`, and
the outermost `finishing` block acts once, on the settings of the last.
"""

import logging
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..tasks.launch.gpu_locks import is_machine_in_use, machine_in_use
from ..tasks.workspace.spending import read_spending
from ..training.errors import CapReached, FourneeError, Paused, Stopped
from ..training.units import duration, money
from .notices import check_receivers, send_notice

if TYPE_CHECKING:
    from ..tasks.workspace.request import Request

log = logging.getLogger(__name__)


@dataclass
class _Command:
    locks: ExitStack = field(default_factory=ExitStack)
    runs: dict[str, "Request"] = field(default_factory=dict)  # by name, the latest last
    whole: bool = False  # whether the latest was asked for every stage


_current: ContextVar[_Command] = ContextVar("current")


@contextmanager
def finishing() -> Iterator[None]:
    if _current.get(None):
        yield
        return
    current, ending = _Command(), None
    token = _current.set(current)
    try:
        yield
    except BaseException as error:
        ending = error
        raise
    finally:
        _current.reset(token)
        with current.locks:
            if current.runs:
                _finish(current, ending)


def take_part(request: "Request", stages: Sequence[str]) -> None:
    """A run that stops short of training, as a plan does, keeps the machine on and tells nobody."""
    if not (current := _current.get(None)):
        return
    if not current.runs:
        current.locks.enter_context(machine_in_use())
    if "train" in stages:
        if not current.runs:
            check_receivers(request.resolution.settings.finish.notify)
        current.runs.pop(request.layout.name, None)
        current.runs[request.layout.name] = request
        current.whole = "push" in stages


def _finish(current: _Command, ending: BaseException | None) -> None:
    name, request = next(reversed(current.runs.items()))
    settings = request.resolution.settings
    command = settings.finish.command
    if not (command or settings.finish.notify):
        return
    event, way_on = _event(ending, name)
    lines = [_findings(request, current.whole) if ending is None else str(ending) or repr(ending)]
    seconds = sum(read_spending(run.layout).total for run in current.runs.values())
    cost = f", and cost {money(settings.cost.dollars(seconds))}" if settings.cost.per_hour else ""
    lines += [f"Over all attempts it took {duration(seconds)}{cost}.", way_on]
    obstacle = _obstacle(current, ending) if command else None
    if obstacle:
        lines.append(f"finish.command is not run, because {obstacle}.")
        log.warning("%s", lines[-1])
    send_notice(settings.finish.notify, f"{name} has {event}", "\n".join(lines))
    if command and not obstacle:
        log.info("Running finish.command.")
        ran = subprocess.run(command, shell=True, cwd=request.layout.root, check=False)
        if ran.returncode:
            log.warning("finish.command failed with status %d.", ran.returncode)


def _event(ending: BaseException | None, name: str) -> tuple[str, str]:
    """What became of the run, and the way on."""
    if ending is None:
        return "finished", f"Its files are in outputs/{name}/."
    if isinstance(ending, Stopped | KeyboardInterrupt):
        event = "paused" if isinstance(ending, Paused) else "stopped"
        return event, f"`fournee run {name}` goes on."
    return "failed", f"`fournee status {name}` says more, and `fournee run {name}` tries again."


def _findings(request: "Request", whole: bool) -> str:
    from ..tasks.runs.results import read_results
    from ..tasks.workspace.job import Job

    with suppress(OSError, ValueError, FourneeError):
        if whole:
            run = read_results(Job(request.layout, request.resolution.settings))
            gates = run.verdict
            failed = "".join(f"\n{gate.name}: {gate.finding}" for gate in gates.failed)
            passed = sum(gate.passed for gate in gates.gates)
            return f"{run.in_words} It passed {passed} of {len(gates.gates)} gates.{failed}"
    return "The stages that were asked for are done."


def _obstacle(current: _Command, ending: BaseException | None) -> str | None:
    """Why the machine must stay as it is."""
    from .dvc import remote

    if isinstance(ending, Stopped | KeyboardInterrupt) and not isinstance(ending, CapReached):
        return "the run is meant to go on"
    for name, request in current.runs.items():
        storage = request.resolution.settings.storage
        if not remote.push(request.layout.root, name, storage, patiently=True):
            return f"the work of {name} is not all in {storage}"
    current.locks.close()  # only now, or a run that ends beside this one could cut its upload short
    return "another run is at work on this machine" if is_machine_in_use() else None
