"""One stage in a process of its own: its lock, its log, its signals and the record of its exit."""

import errno
import gc
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType

from ..training.display import progress
from ..training.errors import FourneeError, Stopped, UserError
from ..training.network.telemetry import turn_telemetry_off
from ..training.system.locks import file_lock
from .config.params import check_name
from .logs import log_to_console, log_to_file
from .runs.reuse import TRAINING_STAGES, begin_run, reuse_result, settle_run
from .stopping import deferring_stop, stopping_at_once
from .workspace.bookkeeping.attempt import Attempt
from .workspace.bookkeeping.spending import billing
from .workspace.inputs.code import running_snapshot
from .workspace.inputs.watching import unchanged_inputs
from .workspace.layout import Layout
from .workspace.resolved import load_job
from .workspace.results.outputs import Outputs
from .workspace.results.store import has_trained_model
from .workspace.table import FLOW_VARIABLE, PREPARATIONS, STAGES

log = logging.getLogger(__name__)

_WITHOUT_TORCH = ("download", "tokenizer", "tokenize")  # transformers would import it for them


def main(arguments: list[str]) -> int:
    turn_telemetry_off()
    rank = os.environ.get("RANK")
    log_to_console(logging.INFO if rank in (None, "0") else logging.WARNING)
    try:
        if len(arguments) != 2 or arguments[0] not in (*PREPARATIONS, *STAGES):
            raise UserError(f"Give a stage ({', '.join(STAGES)}) and an experiment's name.")
        stage, name = arguments
        check_name(name)
        layout = Layout(Path.cwd(), name)
        if rank in (None, "0"):
            log_to_file(layout.log)
        if rank is not None:
            _run_as_rank(stage, layout)
            return 0
        if stage == "origin":  # it can run inside the settings stage, which holds the lock
            run_stage(stage, layout)
            return 0
        waiting = f"Waiting for an earlier stage of {name} to end."
        with file_lock(layout.lock("stage"), waiting), deferring_stop():
            return _run_and_record(stage, layout)
    except FourneeError as error:
        log.error("%s", error)
        return 1
    except OSError as error:  # from its own lock, log or record
        log.error("%s", _full_disk(error, arguments[0]))
        return 1


def _load(stage: str) -> ModuleType:
    """Imports make no garbage, yet the collector's search for it costs 3 of torch's 8 seconds."""
    gc.disable()
    try:
        if stage in _WITHOUT_TORCH:
            from ..training.data.tokens.tokenizer import leave_torch_unloaded

            leave_torch_unloaded()
        return import_module(f".stages.{stage}", __package__)
    finally:
        gc.freeze()
        gc.enable()


def run_stage(stage: str, layout: Layout, load: Callable[[str], ModuleType] = _load) -> None:
    """Run the stage in this process, and store its result."""
    try:
        if stage in PREPARATIONS:
            load(stage).run(layout)
        else:
            job = load_job(layout.root, layout.name)
            with billing(job, stage), _storing(stage, layout), running_snapshot(layout):
                load(stage).run(job)
    except OSError as error:
        raise _full_disk(error, stage) from error


@contextmanager
def _storing(stage: str, layout: Layout) -> Iterator[None]:
    """Of several ranks, the first stores what training wrote, and their launcher all else."""
    rank, outputs = os.environ.get("RANK"), Outputs(layout)
    if rank is not None and (rank != "0" or stage not in TRAINING_STAGES):
        yield
        return
    try:
        with unchanged_inputs(layout, stage):
            yield
    except BaseException:
        outputs.note_failure(stage)
        raise
    outputs.save(stage)
    if stage == "tokenize":
        settle_run(layout)


def _full_disk(error: OSError, stage: str) -> UserError:
    """Raises `error` itself if it has another cause."""
    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
        raise error
    return UserError(
        f"The disk filled up in the {stage} stage. Free some space (`fournee remove` does), "
        "and run the same command again."
    )


def _run_as_rank(stage: str, layout: Layout) -> None:
    """One of the processes that a stage, or the user's own torchrun, has started."""
    _show_progress(Attempt(stage=stage), layout)
    if FLOW_VARIABLE not in os.environ and stage in TRAINING_STAGES:
        if stage == "train" and has_trained_model(layout):
            log.info("%s has finished training. `fournee run` does the rest.", layout.name)
            return
        if os.environ["RANK"] == "0":
            begin_run(layout)
    run_stage(stage, layout)


def _run_and_record(stage: str, layout: Layout) -> int:
    attempt = Attempt(stage=stage)
    attempt.write(layout.attempt)
    _show_progress(attempt, layout)
    try:
        with stopping_at_once():  # training puts a handler of its own on top, which saves first
            if stage in PREPARATIONS:
                run_stage(stage, layout)
            elif FLOW_VARIABLE not in os.environ and reuse_result(layout, stage):
                log.info("%s: cached", stage)  # a flow has looked before it started us
            else:
                log.info("%s: running", stage)
                run_stage(stage, layout)
    except FourneeError as error:
        failure = error
    except Exception as error:
        log.exception("The %s stage failed in a way that Fournée did not expect.", stage)
        failure = FourneeError(
            f"The {stage} stage failed with {type(error).__name__}: {error}. "
            f"The traceback is in {layout.log.relative_to(layout.root)}."
        )
    else:
        Attempt(stage=stage, ending="finished").write(layout.attempt)
        return 0
    try:
        Attempt.read(layout.attempt).ended_by(failure).write(layout.attempt)
    except OSError:
        layout.attempt.unlink(missing_ok=True)  # or the flow would take it for a kill, and retry
        raise failure from None
    # The flow reads the record, and has the last word: the user should hear it once.
    level = logging.INFO if isinstance(failure, Stopped) else logging.ERROR
    log.log(level, "%s", failure, extra={"drawn": FLOW_VARIABLE in os.environ})
    return 1


def _show_progress(attempt: Attempt, layout: Layout) -> None:
    def write(snapshot: progress.ProgressSnapshot | None) -> None:
        with suppress(OSError):  # a full disk is for the stage itself to report
            attempt.model_copy(update={"progress": snapshot}).write(layout.attempt)

    if os.environ.get("RANK", "0") == "0":
        progress.listeners.append(write)
