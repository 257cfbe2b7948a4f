"""Where each experiment stands. It only reads, so it answers during a run."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

from ..tasks.config.params import Params
from ..tasks.workspace.bookkeeping.attempt import Attempt, is_running, last_attempt
from ..tasks.workspace.identity.resolution import resolve
from ..tasks.workspace.layout import Layout, former_experiments
from ..tasks.workspace.resolved import last_resolved
from ..tasks.workspace.results.outputs import Outputs
from ..tasks.workspace.results.runs import begun_runs
from ..tasks.workspace.table import STAGES
from ..training.disk.stored import Record
from ..training.display.progress import ProgressSnapshot
from ..training.errors import FourneeError, Paused, Stopped
from ..training.system.locks import is_locked

State = Literal[
    "not run",
    "running",
    "paused",
    "stopped",
    "failed",
    "unfinished",
    "up to date",
    "not fetched",
    "unreachable",
]


class Status(Record):
    name: str
    state: State
    stages: dict[str, str]  # done, to do, or the experiment's state at the stage that it is in
    progress: ProgressSnapshot | None = None
    checkpoints: list[str] = []
    cause: str | None = None
    host: str | None = None  # where `fournee run --on` has a job for it
    renamed_from: str | None = None  # the former experiment whose training it will take over


def survey(root: Path, names: list[str]) -> list[Status]:
    params = Params.read(root)
    for name in names:
        params.require(name)
    return [_status(Layout(root, name), params) for name in names or params.names]


def _status(layout: Layout, params: Params) -> Status:
    running = is_running(layout) or is_locked(layout.lock("run"))
    try:
        stale, cause = _stale(layout, params, running), None
    except FourneeError as error:
        stale, cause = list(STAGES), str(error)
    first = min(map(list(STAGES).index, stale), default=len(STAGES))
    stages = {stage: "done" if n < first else "to do" for n, stage in enumerate(STAGES)}
    attempt = last_attempt(layout) if stale else None
    failure = attempt.error() if attempt and not running else None
    state = "running" if running else "failed" if cause else _state(layout, stale, failure)
    if attempt and attempt.stage in stages and (failure or (running and not attempt.ending)):
        stages[attempt.stage] = state
    return Status(
        name=layout.name,
        state=state,
        stages=stages,
        progress=_progress(attempt, running),
        checkpoints=_checkpoints(layout),
        cause=cause or (str(failure) if failure else None),
        renamed_from=_renamed_from(layout, params) if state == "not run" else None,
    )


def _renamed_from(layout: Layout, params: Params) -> str | None:
    """Resolving may ask the Hub and read large files, so the names of the inputs come first."""
    with suppress(FourneeError, ValueError):  # a former experiment's settings may be invalid
        for old in former_experiments(layout, params.names):
            if not (last := last_resolved(old)):
                continue
            before, now = last.experiment, params.load(layout.name)
            is_same_model = now.model.experiment or now.model.name == before.model.name
            if is_same_model and now.data.source == before.data.source:
                run = resolve(layout.root, params, layout.name, []).run
                if any(begun.fingerprint == run.fingerprint for begun in begun_runs(old)):
                    return old.name
    return None


def _stale(layout: Layout, params: Params, running: bool) -> list[str]:
    if not layout.settings.exists():
        params.load(layout.name)  # resolving it would ask the Hub
        return list(STAGES)
    stale = list(STAGES)[len(Outputs(layout).done()) :]
    if running:  # it keeps the settings that it started with
        return stale
    resolution = resolve(layout.root, params, layout.name, [])
    stale += resolution.changed_stages(layout)
    if resolution.has_new_parent_export(layout):
        stale.append("tokenize")
    return stale


def _state(layout: Layout, stale: list[str], failure: FourneeError | None) -> State:
    if isinstance(failure, Paused):
        return "paused"
    if failure:
        return "stopped" if isinstance(failure, Stopped) else "failed"
    if not layout.settings.exists():
        return "not run"
    return "unfinished" if stale else "up to date"


def _progress(attempt: Attempt | None, running: bool) -> ProgressSnapshot | None:
    if not attempt or not attempt.progress or attempt.ending == "finished":
        return None
    is_resumable = running or attempt.ending in ("paused", "capped", "stopped")
    return attempt.progress.model_copy(update={} if is_resumable else {"seconds_left": None})


def _checkpoints(layout: Layout) -> list[str]:
    saved = [path for path in layout.checkpoints.glob("*/step-*") if path.name[5:].isdigit()]
    saved.sort(key=lambda path: (path.parent, int(path.name[5:])))
    return [str(path.relative_to(layout.root)) for path in saved]
