"""A job on this machine's devices, or on several machines that see the same workspace.

The machine that runs the pipeline publishes a spec and opens torchrun's rendezvous. Each of the
others registers for every launch: the dry run's, training's and each retry's.
"""

import logging
import math
import shlex
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from torch.distributed import DistError, TCPStore  # pyright: ignore[reportPrivateImportUsage]

from ...training.display.progress import waiting_status
from ...training.errors import Stopped, TransientError, UserError
from ..stopping import deferring_stop
from ..workspace.layout import Layout
from .exit_reports import root_cause
from .gpu_locks import claim, matching_gpus
from .spec import LaunchSpec, spec_path
from .torchrun import LOOPBACK, open_rendezvous, run_ranks

log = logging.getLogger(__name__)

DEFAULT_PORT = 29400
POLL_SECONDS = 0.5
_STATUS_CHECK_SECONDS = 30  # between checks of whether training has already finished


def lead(spec: LaunchSpec, address: str | None) -> None:
    """Run the launch with this machine as node 0, and raise its ranks' root cause of failure."""
    host, port = (LOOPBACK, 0) if spec.nodes == 1 else _parse_address(address)
    with gpus_for(spec) as gpus:
        store = open_rendezvous(host, port)
        spec = spec.model_copy(update={"address": (host, store.port)})
        spec.write(spec.path)
        if spec.nodes > 1:
            _await_machines(store, spec)
        signalled = run_ranks(spec, (host, store.port), 0, gpus)
    if error := root_cause(spec.exit_reports, bool(signalled)):
        raise error


def join(layout: Layout, is_trained: Callable[[], bool]) -> None:
    """Join each launch of the experiment as a worker node, until its training is finished."""
    path = spec_path(layout)
    served, asked_at = None, -math.inf
    log.info("Waiting for `fournee run %s` on the first machine.", layout.name)
    while True:
        time.sleep(POLL_SECONDS)
        if time.monotonic() - asked_at > _STATUS_CHECK_SECONDS:
            if is_trained():
                log.info("The training of %s is finished: nothing to join.", layout.name)
                return
            asked_at = time.monotonic()
        spec = LaunchSpec.read(path) if path.exists() else None
        if spec and spec.address and spec.nodes > 1 and spec.id != served:
            with gpus_for(spec) as gpus:
                if (node := _register_node(spec, spec.address)) is None:
                    continue
                served = spec.id
                log.info("Joined %s as machine %d of %d.", spec.stage, node + 1, spec.nodes)
                if run_ranks(spec, spec.address, node, gpus):
                    raise Stopped("Stopped by a signal.")
                if error := root_cause(spec.exit_reports):
                    log.warning("%s Waiting for the next launch.", error)
                elif spec.stage == "train":
                    return


@contextmanager
def gpus_for(spec: LaunchSpec) -> Iterator[list[str]]:
    """Hold this machine's GPUs for the launch, and yield their UUIDs."""
    if spec.device == "cpu":
        yield []
        return
    gpus = list(matching_gpus(spec.device))
    if len(gpus) < spec.processes:
        raise UserError(
            f"The job needs {spec.processes} GPUs of one kind on each machine, and this one has "
            f"{len(gpus)}. Lower hardware.devices."
        )
    with claim(gpus, spec.processes) as taken:
        yield taken


def _parse_address(address: str | None) -> tuple[str, int]:
    host, _, port = (address or f"{socket.gethostname()}:{DEFAULT_PORT}").rpartition(":")
    if not 0 < int(port) < 65536:
        raise UserError(f"hardware.rendezvous has port {port}. Choose one from 1 to 65535.")
    try:
        socket.gethostbyname(host)
    except (OSError, UnicodeError):
        raise UserError(
            f"{host} is not a known host. Set hardware.rendezvous to this machine's HOST:PORT."
        ) from None
    return host, int(port)


def _await_machines(store: TCPStore, spec: LaunchSpec) -> None:
    command = shlex.join(["fournee", "join", spec.name])
    log.info("Waiting for %d more machine(s). Run `%s` on each.", spec.nodes - 1, command)
    store.set(spec.id, "open")
    deadline = time.monotonic() + spec.timeout_seconds
    with deferring_stop() as stop, waiting_status("Waiting for the other machines."):
        while (present := 1 + store.add(f"{spec.id}/nodes", 0)) < spec.nodes:
            if stop.requested:
                raise Stopped("Stopped while waiting for the other machines.")
            if time.monotonic() > deadline:
                raise TransientError(
                    f"Only {present} of {spec.nodes} machines came within {spec.timeout}. Run "
                    f"`{command}` in this workspace on each of the others, or lower hardware.nodes."
                )
            time.sleep(POLL_SECONDS)


def _register_node(spec: LaunchSpec, address: tuple[str, int]) -> int | None:
    """This machine's node rank. None if the launch is over, or already has all its nodes."""
    with suppress(OSError, DistError):
        socket.create_connection(address, timeout=3).close()  # the store would retry, and loudly
        store = TCPStore(*address, timeout=timedelta(seconds=10))
        if store.check([spec.id]) and (node := store.add(f"{spec.id}/nodes", 1)) < spec.nodes:
            return node
    return None
