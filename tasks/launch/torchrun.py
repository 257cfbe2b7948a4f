"""Runs one machine's ranks under torchrun's agent, in this process."""

import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import psutil
from torch.distributed import DistError, TCPStore  # pyright: ignore[reportPrivateImportUsage]
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from ...training.errors import FourneeError, KilledError, Stopped, UserError
from ..stopping import StopRequest, deferring_stop
from .exit_reports import STOPPED, ExitReport
from .rank import LAUNCHER_VARIABLE
from .spec import SPEC_VARIABLE, LaunchSpec

LOOPBACK = "127.0.0.1"
GRACE_SECONDS = 10  # for the other ranks to end by themselves once one has failed

_RANK_COMMAND = ("-P", "-m", "fournee.tasks")


def open_rendezvous(host: str, port: int) -> TCPStore:
    """Open the rendezvous store, which stays open for as long as it is referenced.

    torchrun shares it. Its own would listen on every interface, even for a job on one machine.
    """
    try:
        listener = socket.create_server((host if host == LOOPBACK else "", port))
    except OSError as error:
        raise UserError(
            f"Port {port} cannot be opened: {os.strerror(error.errno or 0)}. "
            "Name another in hardware.rendezvous."
        ) from None
    port = listener.getsockname()[1]
    return TCPStore(
        LOOPBACK,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
        timeout=timedelta(seconds=30),
    )


def run_ranks(
    spec: LaunchSpec, address: tuple[str, int], node: int, gpus: list[str]
) -> signal.Signals | None:
    """Run this machine's ranks to their end, which they report in `spec.exit_reports`.

    A stop signal is passed on to them, so that they save, and is returned.
    """
    config = LaunchConfig(
        min_nodes=spec.nodes,
        max_nodes=spec.nodes,
        nproc_per_node=spec.processes,
        run_id=spec.id,
        rdzv_backend="static",  # keeps rank 0, which logs, on the machine that launched
        rdzv_endpoint=f"{address[0]}:{address[1]}",
        rdzv_configs={"rank": node, "timeout": max(60, round(spec.timeout_seconds))},
        max_restarts=0,  # a retry is the flow's
        logs_specs=DefaultLogsSpecs(log_dir=os.devnull),
        signals_to_handle="SIGQUIT",  # at these it ends the ranks at once, with no save
    )
    config.shutdown_timeout = GRACE_SECONDS  # no argument in torch 2.11, which waits 30 s
    # Its report of a failure fills a screen, and ours is one line.
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("torch.distributed.elastic"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
    with (
        _exporting(_environment(spec, address[0], gpus)),
        deferring_stop() as stop,
        _forwarding_stop(stop, spec),
    ):
        try:
            elastic_launch(config, sys.executable)(*_RANK_COMMAND, spec.stage, spec.name)
        except ChildFailedError as error:
            for rank, failure in error.failures.items():
                if not (report := spec.exit_reports / f"rank-{rank}.json").exists():
                    _infer_report(rank, failure, spec, stop.requested).write(report)
        except DistError:
            message = f"A machine left the rendezvous at {config.rdzv_endpoint}."
            ExitReport.secondary(message).write(spec.exit_reports / f"machine-{node}.json")
    return stop.by


def _infer_report(
    rank: int, failure: ProcessFailure, spec: LaunchSpec, stopped: bool
) -> ExitReport:
    """The exit report of a rank that died without writing one."""
    if failure.exitcode == -signal.SIGUSR2 or (stopped and failure.exitcode < 0):
        return ExitReport.of(Stopped(STOPPED))
    if failure.exitcode == -signal.SIGTERM:  # torchrun's doing, after another's failure
        return ExitReport.secondary(f"Rank {rank} was ended by SIGTERM.")
    if failure.exitcode == -signal.SIGKILL and _grace_expired(spec.exit_reports):  # torchrun's too
        return ExitReport.secondary(f"Rank {rank} was silent for {spec.timeout}.")
    if failure.exitcode < 0:
        return ExitReport.of(KilledError(f"Rank {rank} was killed by {failure.signal_name()}."))
    status = f"Rank {rank} failed with status {failure.exitcode}: see its message above."
    return ExitReport.of(FourneeError(status))


def _grace_expired(exit_reports: Path) -> bool:
    ages = (time.time() - report.stat().st_mtime for report in exit_reports.glob("rank-*.json"))
    return max(ages, default=0) >= GRACE_SECONDS


@contextmanager
def _forwarding_stop(stop: StopRequest, spec: LaunchSpec) -> Iterator[None]:
    """Forward a stop to each rank once, even to one that starts after the signal came."""
    ended, signalled = threading.Event(), set()

    def forward() -> None:
        while not ended.wait(0.1):
            for child in set(psutil.Process().children()) - signalled if stop.requested else ():
                with suppress(psutil.Error):
                    if child.environ().get("TORCHELASTIC_RUN_ID") == spec.id:
                        child.send_signal(signal.SIGUSR2)  # NCCL may take SIGUSR1 for itself
                        signalled.add(child)

    threading.Thread(target=forward, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


@contextmanager
def _exporting(variables: dict[str, str]) -> Iterator[None]:
    """torchrun's workers inherit this process's environment."""
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous)


def _environment(spec: LaunchSpec, host: str, gpus: list[str]) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    defaults = {"OMP_NUM_THREADS": str(max(1, cores // spec.processes))}
    if interface := _interface_towards(host):
        # gloo would go by the host's name, which often means loopback.
        defaults["GLOO_SOCKET_IFNAME"] = interface
    chosen = {SPEC_VARIABLE: str(spec.path.absolute()), LAUNCHER_VARIABLE: str(os.getpid())}
    if gpus:
        chosen["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    return {key: value for key, value in defaults.items() if key not in os.environ} | chosen


def _interface_towards(host: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, 9))  # chooses a route and sends nothing
        except OSError:
            return None
        ours = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, found in interfaces if any(a.address == ours for a in found)), None)
