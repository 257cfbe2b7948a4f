"""Stages fork from one process that has torch imported, which saves each of them seconds.

The flow still starts `python -m fournee.tasks STAGE NAME`. That process hands its streams and its
environment to a fork, and then acts as its proxy: it forwards signals, and ends as the fork does.
If either is killed, so is the other. Without a warm process, a stage simply runs by itself.
"""

import atexit
import gc
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory

from ..training.network.telemetry import turn_telemetry_off
from ..training.system.allocator import restart_without_thread_cache
from .stopping import STOP_SIGNALS, leave_workers_group
from .workspace.table import STAGES

WITHOUT_TORCH = ("settings", "origin", "download", "tokenizer", "tokenize")
"""These run by themselves, while the warm process is busy with its imports."""
_VARIABLE = "FOURNEE_WARM_SOCKET"
_LOADED_LATE = ("transformers.modeling_layers", "transformers.models.auto.tokenization_auto")


@contextmanager
def warm_process() -> Iterator[None]:
    """Serve the stages that start inside this block. It can be nested."""
    with ExitStack() as stack:
        if _VARIABLE not in os.environ and sys.platform == "linux":  # elsewhere a fork is unsafe
            with suppress(OSError), socket.socket(socket.AF_UNIX) as listener:
                address = f"{stack.enter_context(TemporaryDirectory(prefix='fournee-'))}/socket"
                listener.bind(address)
                listener.listen()
                command = [sys.executable, "-P", "-m", __name__, str(listener.fileno())]
                process = subprocess.Popen(
                    command, pass_fds=[listener.fileno()], stdin=subprocess.PIPE
                )
                stack.enter_context(process)
                stack.callback(process.kill)
                os.environ[_VARIABLE] = address
                stack.callback(os.environ.pop, _VARIABLE)
        yield


def run_in_fork(arguments: list[str]) -> int | None:
    """The stage's exit status, or None if no warm process took it."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(os.environ.pop(_VARIABLE))
            socket.send_fds(connection, [b"."], [0, 1, 2])
            fork = Connection(connection.detach())
        fork.send((arguments, Path.cwd(), dict(os.environ)))
        pid = fork.recv()
    except (KeyError, OSError, EOFError):
        return None

    def forward(number: int, _frame: object) -> None:
        with suppress(ProcessLookupError):
            os.kill(pid, number)

    for number in STOP_SIGNALS:
        signal.signal(number, forward)
    status = None
    with suppress(EOFError, OSError):
        status = fork.recv()
        fork.recv()  # its end closes when it has exited, and so given its GPU back
    if status is None:
        signal.raise_signal(signal.SIGKILL)
    return status


def _serve(listener: socket.socket) -> socket.socket:
    """Fork for each stage that calls. Returns only in a fork, with the connection to its proxy."""
    for number in STOP_SIGNALS:  # a stop is for the stages, which have to save
        signal.signal(number, signal.SIG_IGN)
    _die_with(os.dup(0))
    _import_stages()
    if any("/dev/nvidia" in str(file.resolve()) for file in Path("/proc/self/fd").iterdir()):
        sys.exit()  # some import has started CUDA, which a fork could not use
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for a fork
    while True:
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            for number in (*STOP_SIGNALS, signal.SIGCHLD):
                signal.signal(number, signal.SIG_DFL)
            return connection
        connection.close()


def _import_stages() -> None:
    turn_telemetry_off()
    atexit.register(_exit_at_once)  # the first to be registered is the last to run
    gc.disable()
    for module in (".runner", *(f".stages.{stage}" for stage in STAGES), *_LOADED_LATE):
        import_module(module, __package__)
    gc.freeze()
    gc.enable()


def _exit_at_once() -> None:
    """Taking torch's modules apart would cost half a second. The proxy has the exit status."""
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(0)


def _run_for(connection: socket.socket) -> None:
    from .runner import main

    try:
        for stream, theirs in enumerate(socket.recv_fds(connection, 1, 3)[1]):
            os.dup2(theirs, stream)
            os.close(theirs)
        proxy = Connection(connection.detach())
        arguments, folder, environment = proxy.recv()
        proxy.send(os.getpid())
    except (OSError, EOFError):  # it was stopped while it waited for the imports
        return
    _die_with(os.dup(proxy.fileno()))
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    leave_workers_group()
    proxy.send(main(arguments))


def _die_with(descriptor: int) -> None:
    """End this process as soon as the other end of `descriptor` is closed."""

    def watch() -> None:
        with suppress(OSError):
            os.read(descriptor, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    restart_without_thread_cache()
    _run_for(_serve(socket.socket(fileno=int(sys.argv[1]))))
