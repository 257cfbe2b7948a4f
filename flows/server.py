"""The Prefect server of a run: the one that the user has set, or else an embedded one.

Two servers on one SQLite file lock each other out, so all runs on a machine share one embedded
server. Each holds a shared lock on `users`, and the server ends when it finds that nobody does:
even runs that were killed leave nothing behind.
"""

import gc
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from ..training.errors import TransientError, UserError
from ..training.network.proxies import LOOPBACK, prepare_proxies
from ..training.network.telemetry import turn_telemetry_off
from ..training.system.locks import file_lock, is_locked, try_file_lock
from .sign_in import FILE, Login, with_sign_in

log = logging.getLogger(__name__)

_START_SECONDS = 300  # the first start builds the database, perhaps on a busy machine
_LAST_WRITES_SECONDS = 1.5  # it stores events in batches


@contextmanager
def prefect_server(port: int = 0) -> Iterator[str]:
    """Point Prefect at a live server, and yield the address of its API. It can be nested."""
    turn_telemetry_off()
    prepare_proxies()
    # Prefect's log is for its UI. Here it would say everything a second time.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    os.environ.setdefault("PREFECT_LOGGING_INTERNAL_LEVEL", "CRITICAL")
    from prefect.settings import get_current_settings, temporary_settings

    url = get_current_settings().api.url
    if url and not is_embedded(url):
        if _answers():
            yield url
            return
        if port and urlsplit(url).hostname not in LOOPBACK:  # only that one would get its runs
            raise TransientError("The server at PREFECT_API_URL does not answer. Start it first.")
        if not port:
            log.warning("The server at PREFECT_API_URL does not answer. Using an embedded one.")
    folder = server_folder()
    with _sharing_server(folder, port) as login, temporary_settings(_settings(login)):
        _await_server(folder)
        if os.environ.get("PREFECT_API_AUTH_STRING") != login.password:  # or it has been shown
            log.info("Prefect's UI is at %s", login.way_in(folder))
        try:
            with patch.dict(os.environ, login.environment):  # for child processes
                yield login.url
        finally:
            _flush_events()


def server_folder() -> Path:
    from prefect.settings import get_current_settings

    return get_current_settings().home / "fournee" / socket.gethostname()


def is_embedded(url: str) -> bool:
    folder = server_folder()
    with file_lock(folder / "gate"):
        return is_locked(folder / "alive") and Login.read(folder).url == url.rstrip("/")


def _settings(login: Login) -> dict[Any, str]:
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL

    return {PREFECT_API_URL: login.url, PREFECT_API_AUTH_STRING: login.password}


@contextmanager
def _sharing_server(folder: Path, port: int) -> Iterator[Login]:
    started = None
    try:
        with ExitStack() as stack:
            with file_lock(folder / "gate"):
                stack.enter_context(file_lock(folder / "users", shared=True))
                if not is_locked(folder / "alive"):
                    started = _start_server(folder, port)
            yield Login.read(folder)
    finally:
        while is_locked(folder / "alive") and not _has_users(folder):
            time.sleep(0.1)
        if started and not is_locked(folder / "alive"):
            started.wait()


def _has_users(folder: Path) -> bool:
    with try_file_lock(folder / "users") as free:
        return not free


def _start_server(folder: Path, port: int) -> subprocess.Popen[bytes]:
    from prefect.settings import get_current_settings

    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise UserError(
            f"Port {port} cannot be used: {os.strerror(error.errno or 0)}. Choose another --port, "
            "or set PREFECT_API_URL if your own Prefect server is there."
        ) from None
    address = f"http://127.0.0.1:{listener.getsockname()[1]}"
    chosen = get_current_settings().server.api.auth_string
    login = Login(address, chosen.get_secret_value()) if chosen else Login(address)
    login.write(folder)
    log.info("Starting a Prefect server.")
    variables = {
        "PREFECT_SERVER_API_AUTH_STRING": login.password,
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": address,  # no other web page may call it
        "PREFECT_UI_API_URL": login.url,
        "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "WARNING",
    }
    # The server inherits the lock `alive`, and holds it until it ends.
    with listener, file_lock(folder / "alive") as alive, (folder / "log").open("w") as output:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(folder), str(listener.fileno())],
            pass_fds=(listener.fileno(), alive.fileno()),
            env=os.environ | variables,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # after Ctrl-C it still has to hear how the run ended
        )


def _await_server(folder: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while not _answers():
        if not is_locked(folder / "alive") or time.monotonic() > deadline:
            raise TransientError(
                f"The Prefect server did not start. See {folder / 'log'}. If its database is at "
                "fault, set PREFECT_HOME to a new folder: only the UI's history stays behind."
            )
        time.sleep(0.2)


def _answers() -> bool:
    from prefect.client.orchestration import get_client
    from prefect.exceptions import PrefectHTTPStatusError

    with get_client(sync_client=True) as client:
        if client.api_healthcheck() is not None:
            return False
        try:
            client.hello()
        except PrefectHTTPStatusError as error:
            raise UserError(
                f"The Prefect server at {client.api_url} answers {error.response.status_code}. Set "
                "PREFECT_API_AUTH_STRING to its password, or unset PREFECT_API_URL."
            ) from None
    return True


def _flush_events() -> None:
    """Task states and logs travel in the background. They must arrive before the server goes."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all(timeout=5)
    APILogWorker.drain_all(timeout=5)


def _serve(folder: Path, descriptor: int) -> None:
    def end_when_unused() -> None:
        while True:
            time.sleep(0.2)
            with file_lock(folder / "gate"):
                if not _has_users(folder):
                    (folder / FILE).unlink(missing_ok=True)
                    time.sleep(_LAST_WRITES_SECONDS)
                    os._exit(0)  # SQLite is safe from this, and a tidy shutdown takes seconds

    threading.Thread(target=end_when_unused, daemon=True).start()
    gc.set_threshold(50_000)  # it starts seconds sooner
    import uvicorn
    from prefect.server.api.server import create_app

    config = uvicorn.Config(with_sign_in(create_app(final=True)), log_level="warning")
    uvicorn.Server(config).run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]))
