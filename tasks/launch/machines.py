"""A job on this machine's devices, or on several machines that see the same workspace.

The machine that runs the pipeline publishes an order and opens torchrun's rendezvous. Each of the
others waits for orders, and takes a seat in each: the dry run's, training's and every retry's.
"""

import logging
import shlex
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from torch.distributed import DistError, TCPStore  # pyright: ignore[reportPrivateImportUsage]

from ...training.errors import Stopped, TransientError, UserError
from ..workspace.layout import Layout
from .gpu_locks import claim, gpus_like
from .order import Order, cause_of_end, order_path
from .stop_signals import caught_stop_signals
from .torchrun import LOOPBACK, open_rendezvous, run_ranks

log = logging.getLogger(__name__)

DEFAULT_PORT = 29400
POLL_SECONDS = 0.5


def lead(layout: Layout, order: Order, address: str | None) -> None:
    """Run the order with this machine as the first, and raise what ended its ranks."""
    path = order_path(layout)
    host, port = (LOOPBACK, 0) if order.nodes == 1 else _split(address)
    with gpus_for(order) as gpus:
        store = open_rendezvous(host, port)
        order = order.model_copy(update={"address": (host, store.port)})
        order.write(path)
        if order.nodes > 1:
            _await_machines(store, order)
        signals = run_ranks(order, path, (host, store.port), 0, gpus)
    if error := cause_of_end(order.endings(path), bool(signals)):
        raise error


def join(layout: Layout) -> None:
    """Lend this machine's devices to the experiment until its training is finished."""
    path = order_path(layout)
    served = None
    log.info("Waiting for `fournee run %s` on the first machine.", layout.name)
    while True:
        order = Order.read(path) if path.exists() else None
        if order and order.address and order.nodes > 1 and order.id != served:
            with suppress(_NoSeat), gpus_for(order) as gpus:
                node = _take_seat(order, order.address)
                served = order.id
                log.info("Joined %s as machine %d of %d.", order.stage, node + 1, order.nodes)
                if run_ranks(order, path, order.address, node, gpus):
                    raise Stopped("Stopped by a signal.")
                if error := cause_of_end(order.endings(path)):
                    log.warning("%s Waiting for the next launch.", error)
                elif order.stage == "train":
                    return
        time.sleep(POLL_SECONDS)


@contextmanager
def gpus_for(order: Order) -> Iterator[list[str]]:
    """Hold this machine's GPUs for the order, and yield their UUIDs."""
    if order.device == "cpu":
        yield []
        return
    gpus = list(gpus_like(order.device))
    if len(gpus) < order.processes:
        raise UserError(
            f"The job needs {order.processes} GPUs of one kind on each machine, and this one has "
            f"{len(gpus)}. Lower hardware.devices."
        )
    with claim(gpus, order.processes) as taken:
        yield taken


class _NoSeat(Exception):
    """The launch is over, or has all its machines."""


def _split(address: str | None) -> tuple[str, int]:
    host, _, port = (address or f"{socket.gethostname()}:{DEFAULT_PORT}").rpartition(":")
    if not 0 < int(port) < 65536:
        raise UserError(f"hardware.rendezvous has port {port}. Choose one from 1 to 65535.")
    try:
        socket.gethostbyname(host)
    except (OSError, UnicodeError):
        raise UserError(
            f"{host} is no known host. Set hardware.rendezvous to this machine's HOST:PORT."
        ) from None
    return host, int(port)


def _await_machines(store: TCPStore, order: Order) -> None:
    command = shlex.join(["fournee", "join", order.name])
    log.info("Waiting for %d more machine(s). Run `%s` on each.", order.nodes - 1, command)
    store.set(order.id, "open")
    deadline = time.monotonic() + order.timeout_seconds
    with caught_stop_signals() as signals:
        while (present := 1 + store.add(f"{order.id}/seats", 0)) < order.nodes:
            if signals:
                raise Stopped("Stopped while waiting for the other machines.")
            if time.monotonic() > deadline:
                raise TransientError(
                    f"Only {present} of {order.nodes} machines came within "
                    f"hardware.timeout_seconds ({order.timeout_seconds:g}). Run `{command}` in "
                    "this workspace on each of the others, or lower hardware.nodes."
                )
            time.sleep(POLL_SECONDS)


def _take_seat(order: Order, address: tuple[str, int]) -> int:
    try:
        socket.create_connection(address, timeout=3).close()  # the store would retry, and loudly
        store = TCPStore(*address, timeout=timedelta(seconds=10))
        node = store.add(f"{order.id}/seats", 1) if store.check([order.id]) else order.nodes
    except (OSError, DistError):
        raise _NoSeat from None
    if node >= order.nodes:
        raise _NoSeat
    return node
