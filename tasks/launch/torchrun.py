"""Runs one machine's ranks under torchrun's agent, in this process."""

import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import psutil
from torch.distributed import DistError, TCPStore  # pyright: ignore[reportPrivateImportUsage]
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from ...training.errors import Stopped, TransientError, UserError
from .order import STOPPED, VARIABLE, Ending, Order
from .rank import LAUNCHER_VARIABLE
from .stop_signals import caught_stop_signals

LOOPBACK = "127.0.0.1"
GRACE_SECONDS = 10  # for the other ranks to end by themselves once one has failed

_RANK_COMMAND = ("-P", "-m", "fournee.tasks")


def open_rendezvous(host: str, port: int) -> TCPStore:
    """The store at which the ranks meet, open for as long as it is referred to.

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
    order: Order, path: Path, address: tuple[str, int], node: int, gpus: list[str]
) -> list[int]:
    """Run this machine's ranks to their end, which they report beside the order at `path`.

    A stop signal is passed on to them, so that they save. Returns the signals that came.
    """
    config = LaunchConfig(
        min_nodes=order.nodes,
        max_nodes=order.nodes,
        nproc_per_node=order.processes,
        run_id=order.id,
        rdzv_backend="static",  # keeps rank 0, which logs, on the machine that launched
        rdzv_endpoint=f"{address[0]}:{address[1]}",
        rdzv_configs={"rank": node, "timeout": max(60, round(order.timeout_seconds))},
        max_restarts=0,  # a retry is the flow's
        logs_specs=DefaultLogsSpecs(log_dir=os.devnull),
        signals_to_handle="SIGQUIT",  # at these it ends the ranks at once, with no save
        shutdown_timeout=GRACE_SECONDS,
    )
    # Its account of a failure fills a screen, and ours is one line.
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("torch.distributed.elastic"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
    report = order.endings(path) / f"machine-{node}.json"
    environment = _environment(order, path, address[0], gpus)
    with _exported(environment), caught_stop_signals(lambda: _ask_ranks_to_stop(order)) as signals:
        try:
            elastic_launch(config, sys.executable)(*_RANK_COMMAND, order.stage, order.name)
        except ChildFailedError as error:
            for rank, failure in error.failures.items():
                _report_for(rank, failure, order, order.endings(path), signals)
        except DistError:
            message = f"A machine left the rendezvous at {config.rdzv_endpoint}."
            Ending(kind=TransientError.__name__, message=message, second_hand=True).write(report)
    return signals


def _report_for(
    rank: int, failure: ProcessFailure, order: Order, endings: Path, signals: list[int]
) -> None:
    """Speak for a rank that ended without a word."""
    report = endings / f"rank-{rank}.json"
    if report.exists():
        return
    if failure.exitcode == -signal.SIGUSR2 or (signals and failure.exitcode < 0):
        ending = Ending.of(Stopped(STOPPED))
    elif failure.exitcode == -signal.SIGTERM:  # torchrun's doing, after another's failure
        message = f"Rank {rank} was ended by SIGTERM."
        ending = Ending(kind=TransientError.__name__, message=message, second_hand=True)
    elif failure.exitcode == -signal.SIGKILL and _grace_has_run_out(endings):  # torchrun's too
        limit = f"hardware.timeout_seconds ({order.timeout_seconds:g})"
        message = f"Rank {rank} was silent for {limit}."
        ending = Ending(kind=TransientError.__name__, message=message, second_hand=True)
    elif failure.exitcode < 0:
        ending = Ending.of(TransientError(f"Rank {rank} was killed by {failure.signal_name()}."))
    else:
        ending = Ending.of(TransientError(f"Rank {rank} failed with status {failure.exitcode}."))
    ending.write(report)


def _grace_has_run_out(endings: Path) -> bool:
    ages = (time.time() - report.stat().st_mtime for report in endings.glob("rank-*.json"))
    return max(ages, default=0) >= GRACE_SECONDS


def _ask_ranks_to_stop(order: Order) -> None:
    """From a thread, since the signal may come before the ranks have started."""

    def ask() -> None:
        asked = set()
        deadline = time.monotonic() + GRACE_SECONDS
        while len(asked) < order.processes and time.monotonic() < deadline:
            for child in set(psutil.Process().children()) - asked:
                with suppress(psutil.Error):
                    if child.environ().get("TORCHELASTIC_RUN_ID") == order.id:
                        child.send_signal(signal.SIGUSR2)  # NCCL may take SIGUSR1 for itself
                        asked.add(child)
            time.sleep(0.1)

    threading.Thread(target=ask, daemon=True).start()


def _environment(order: Order, path: Path, host: str, gpus: list[str]) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    defaults = {"OMP_NUM_THREADS": str(max(1, cores // order.processes))}
    if interface := _interface_towards(host):
        # gloo would go by the host's name, which often means loopback.
        defaults["GLOO_SOCKET_IFNAME"] = interface
    chosen = {VARIABLE: str(path), LAUNCHER_VARIABLE: str(os.getpid())}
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


@contextmanager
def _exported(variables: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
