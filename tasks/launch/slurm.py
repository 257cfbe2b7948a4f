"""Runs a stage as a Slurm job, through submitit, and follows it until it leaves the queue."""

import logging
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from math import ceil
from pathlib import Path
from typing import Any

import submitit

from ...training.disk.stored import StoredRecord
from ...training.errors import Paused, Stopped, TransientError, UserError
from ...training.settings.slurm import SlurmSettings
from ..stopping import StopRequest, deferring_stop
from ..workspace.job import Job
from ..workspace.layout import Layout
from .exit_reports import ExitReport, root_cause
from .machines import gpus_for
from .spec import LaunchSpec
from .torchrun import LOOPBACK, open_rendezvous, run_ranks

log = logging.getLogger(__name__)

POLL_SECONDS = 5.0  # a busy controller should not be asked more often


class SlurmJob(StoredRecord):
    """A submitted job. An experiment's last one is kept on disk, as it outlives a killed stage."""

    job: str
    name: str

    def log(self, layout: Layout) -> Path:
        """The log of its first node."""
        return layout.state / "slurm" / f"{self.job}_0_log.err"

    def state(self) -> str | None:
        """PENDING, RUNNING and so on; None once it has left the queue."""
        # submitit asks sacct, which needs an accounting database that not every cluster has.
        result = _slurm(
            "squeue", "--noheader", "--format=%T", "--name", self.name, "--job", self.job
        )
        if result.returncode and "Invalid job id" not in result.stderr:
            return "UNKNOWN"  # the controller is busy or restarting
        return result.stdout.strip() or None

    def stop(self, state: str) -> None:
        """Cancel the job. A running one saves a checkpoint first."""
        _slurm("scancel", *(["--signal=USR1"] if state == "RUNNING" else []), self.job)


def run_on_slurm(job: Job, stage: str, slurm: SlurmSettings, each_poll: Callable[[], None]) -> None:
    """Submit the stage, show its log, pass a stop on to it, and raise its error, if any."""
    if shutil.which("sbatch") is None or shutil.which("srun") is None:
        raise UserError(
            "hardware.slurm is set, but this machine has no sbatch. Run this on the cluster's "
            "login node, or remove hardware.slurm."
        )
    if (submission := job.layout.state / "slurm" / "submission.json").exists():
        _stop_leftover(SlurmJob.read(submission))
    processes = slurm.gpus_per_node or job.settings.hardware.devices or 1
    device = "cuda" if slurm.gpus_per_node else "cpu"
    spec = LaunchSpec.new(job, stage, slurm.nodes, processes, device)
    spec.write(spec.path)
    with deferring_stop() as stop:
        queued = submit(job.layout, stage, slurm, processes, _run_node, spec, slurm.requeues)
        queued.write(submission)
        _follow(queued, output := queued.log(job.layout), stop, each_poll)
    error = root_cause(spec.exit_reports, stop.requested)
    if isinstance(error, TransientError):
        raise TransientError(f"Slurm job {queued.job} failed. {error} Its log is {output}.")
    if error:
        raise error


def submit(
    layout: Layout,
    purpose: str,
    slurm: SlurmSettings,
    processes: int,
    function: Callable[..., None],
    *arguments: Any,
) -> SlurmJob:
    """Queue a job that calls `function` once on each of its nodes, in the workspace."""
    name = f"fournee-{layout.name}-{purpose}"
    executor = submitit.SlurmExecutor(layout.state / "slurm")
    executor.update_parameters(**sbatch_parameters(slurm, name, processes))
    try:
        submitted = executor.submit(function, *arguments)
    except submitit.core.utils.FailedJobError as error:  # pyright: ignore[reportAttributeAccessIssue]
        reason = " ".join(str(error).split())
        if "Unable to contact" in reason or "timed out" in reason:
            raise TransientError(f"Slurm did not take the job: {reason}") from None
        raise UserError(f"Slurm refused the job: {reason}. Correct hardware.slurm.") from None
    log.info("Submitted %s as Slurm job %s.", purpose, submitted.job_id)
    return SlurmJob(job=submitted.job_id, name=name)


def sbatch_parameters(slurm: SlurmSettings, name: str, processes: int) -> dict[str, Any]:
    """One task a node, which starts that node's ranks."""
    cores = slurm.cpus_per_node or 8 * slurm.gpus_per_node or processes
    options = {key: value for key, value in slurm.options.items() if value is not False}
    return {
        "job_name": name,
        "partition": slurm.partition,
        "account": slurm.account,
        "constraint": slurm.constraint,
        "nodes": slurm.nodes,
        "ntasks_per_node": 1,
        "gpus_per_node": slurm.gpus_per_node or None,
        "cpus_per_task": cores,
        "srun_args": [f"--cpus-per-task={cores}"],  # some releases do not pass sbatch's on
        "mem": f"{ceil(slurm.memory_gb * 1024)}M" if slurm.memory_gb else None,
        "time": ceil(slurm.hours * 60),
        "signal_delay_s": slurm.warning_seconds,
        "wckey": None,
        "setup": slurm.setup,
        "additional_parameters": {"requeue": True} | options,
    }


def _run_node(spec: LaunchSpec, requeues: int) -> None:
    """The job's work on one node. Slurm warns of a pre-emption or the time limit with SIGUSR2."""
    environment = submitit.JobEnvironment()
    first = environment.node == 0
    host, port = environment.hostnames[0], 20_000 + int(environment.raw_job_id) % 10_000
    if spec.nodes == 1:
        host, port = LOOPBACK, 0
    if first:
        shutil.rmtree(spec.exit_reports, ignore_errors=True)  # those from before a requeue
    store = open_rendezvous(host, port) if first else None
    with gpus_for(spec) as gpus:
        signalled = run_ranks(spec, (host, store.port if store else port), environment.node, gpus)
    error = root_cause(spec.exit_reports, bool(signalled))
    interrupted = isinstance(error, Stopped) and not isinstance(error, Paused)
    warned = signalled == signal.SIGUSR2
    if (
        first
        and interrupted
        and warned
        and int(os.environ.get("SLURM_RESTART_COUNT", 0)) < requeues
    ):
        print(f"Saved. Requeueing Slurm job {environment.job_id}.", file=sys.stderr, flush=True)
        if (result := _slurm("scontrol", "requeue", environment.job_id)).returncode:
            refusal = f"Slurm did not requeue it: {result.stderr.strip()}."
            ExitReport.of(TransientError(refusal)).write(spec.exit_reports / "requeue.json")


def _follow(
    queued: SlurmJob, output: Path, stop: StopRequest, each_poll: Callable[[], None]
) -> None:
    shown, before = 0, None
    while True:
        state = queued.state()
        shown += _tail(output, shown)
        each_poll()
        if state is None:
            return
        if state == "PENDING" and before != state:
            log.info("Slurm job %s is waiting in the queue.", queued.job)
        if stop.requested and state in ("PENDING", "RUNNING"):
            queued.stop(state)
        before = state
        time.sleep(POLL_SECONDS)


def _tail(path: Path, offset: int) -> int:
    """Copy the new lines of a job's log to ours. Returns how many bytes they were."""
    if not path.exists():
        return 0
    with path.open("rb") as file:
        file.seek(offset)
        lines, newline, _unfinished = file.read().rpartition(b"\n")
    sys.stderr.write((lines + newline).decode(errors="replace"))
    return len(lines + newline)


def _stop_leftover(earlier: SlurmJob) -> None:
    """A job outlives a killed stage that submitted it, and may have outdated settings."""
    if earlier.state():
        log.warning("Slurm job %s is left from an earlier run. It will save and stop.", earlier.job)
        _follow(earlier, Path(os.devnull), StopRequest(signal.SIGTERM), lambda: None)


def _slurm(*command: str) -> subprocess.CompletedProcess[str]:
    # A session of its own, so that a Ctrl-C is not mistaken for the controller's answer.
    return subprocess.run(
        command, capture_output=True, text=True, check=False, start_new_session=True
    )
