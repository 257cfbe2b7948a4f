"""A server's process on loopback, which never outlives the one that started it."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from ..errors import FourneeError, UserError
from .causes import cause_lines

HOST = "127.0.0.1"
direct = build_opener(ProxyHandler({}))  # a proxy from the environment cannot reach loopback

# The shell becomes the server, and leaves a child that ends it once our end of the pipe closes.
# That happens even when we are killed outright.
_TETHER = 'exec 3<&0; (read _ <&3; kill $$) & exec "$@" </dev/null 3<&-'
_GRACE_SECONDS = 10  # Ollama first ends its runners
_TIMEOUT_SECONDS = 3600  # a large model on a small CPU


class ServerError(FourneeError):
    """A server ended, or could not answer."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output


class RequestError(ServerError):
    """The server still runs, but failed at one request."""


@dataclass(frozen=True)
class Running:
    url: str
    process: subprocess.Popen[bytes]
    output: IO[bytes]

    def ask(self, path: str, **body: Any) -> Any:
        """POST the values that are not None as JSON, or GET if there are none."""
        given = {key: value for key, value in body.items() if value is not None}
        data = json.dumps(given).encode() if given else None
        request = Request(f"{self.url}/{path}", data, {"Content-Type": "application/json"})
        try:
            with direct.open(request, timeout=_TIMEOUT_SECONDS) as response:
                return json.load(response)
        except HTTPError as error:
            message = error.read().decode(errors="replace")[:300]
            raise RequestError(f"it answered {error.code} to /{path}: {message}") from None
        except OSError as error:
            raise self.failure() from error

    def failure(self) -> ServerError:
        self.output.seek(0)
        output = self.output.read().decode(errors="replace")
        cause = "".join(f"\n  {line}" for line in cause_lines(output))
        return ServerError(f"The server ended with exit code {self.process.poll()}.{cause}", output)


@contextmanager
def running(
    command: Sequence[str | Path],
    port: int = 0,
    environment: Mapping[str, str] = os.environ,
    folder: Path | None = None,
    address_variable: str | None = None,
    health: str = "health",
) -> Iterator[Running]:
    """Start `command` on `port` (0 is any), and wait until it answers at /`health`.

    It is told its address by `--host` and `--port`, or else in `address_variable`.
    """
    port = _free(port)
    if address_variable:
        environment = {**environment, address_variable: f"{HOST}:{port}"}
    else:
        command = [*command, "--host", HOST, "--port", str(port)]
    with (
        TemporaryFile("a+b") as output,
        subprocess.Popen(
            ["sh", "-c", _TETHER, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=environment,
            cwd=folder,
            start_new_session=True,
        ) as process,
    ):
        try:
            server = Running(f"http://{HOST}:{port}", process, output)
            while not _is_healthy(f"{server.url}/{health}"):
                if process.poll() is not None:
                    raise server.failure()
                time.sleep(0.05)
            yield server
        finally:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=_GRACE_SECONDS)  # closes the pipe
            process.kill()


def _free(port: int) -> int:
    try:
        with socket.create_server((HOST, port)) as listener:
            return listener.getsockname()[1]
    except OSError as error:
        reason = os.strerror(error.errno or 0).lower()
        raise UserError(f"Port {port} cannot be used ({reason}). Choose another --port.") from None


def _is_healthy(url: str) -> bool:
    with suppress(OSError, HTTPException), direct.open(url, timeout=5):
        return True
    return False
