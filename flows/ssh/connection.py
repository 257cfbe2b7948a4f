"""One ssh connection to the agent on a host: calls, transfers, and the job's output."""

import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Self

from ...tasks.workspace.inputs.hashing import Hasher
from ...training.display.progress import ERASE_LINE, Progress
from ...training.display.terminal import printable
from ...training.errors import UserError
from .host import Host
from .installation import MISSING, Installation
from .protocol import EVENT, READY, Channel, ConnectionLost, Event, Inventory, JobState

_CLOSING_SECONDS = 5
_WORTH_SHOWING = 20e6  # bytes


class NotInstalled(UserError):
    """The host lacks the code or its libraries."""


class Display:
    """Shows the job's log and, on a terminal, its progress as a live line. It outlives a
    connection, so that the next one continues the log."""

    def __init__(self) -> None:
        self.offset: int | None = None  # None: the last lines
        self._is_live = sys.stderr.isatty()

    def relay(self, stream: IO[bytes]) -> None:
        with suppress(OSError, ValueError):  # the terminal has gone, or the last line was cut
            for line in stream:
                if line.startswith(EVENT):
                    self._show(Event.model_validate_json(line.removeprefix(EVENT)))
                else:  # from ssh itself
                    self._print([line.decode(errors="replace").rstrip()])
            self._print([])

    def _show(self, event: Event) -> None:
        self.offset, lines, live = event.offset, event.lines, ""
        if self._is_live and event.progress:
            label, live = f"{event.progress.label}: ", printable(str(event.progress))
            lines = [line for line in lines if not (line.startswith(label) and " left" in line)]
        self._print(lines, live[: shutil.get_terminal_size().columns - 1])

    def _print(self, lines: list[str], live: str = "") -> None:
        text = "".join(f"{printable(line)}\n" for line in lines)
        sys.stderr.write(ERASE_LINE * self._is_live + text + live)
        sys.stderr.flush()


class Connection:
    def __init__(self, host: Host, channel: Channel) -> None:
        self.host, self._channel = host, channel

    @classmethod
    @contextmanager
    def open(
        cls,
        host: Host,
        installation: Installation,
        name: str,
        display: Display | None,
        install: bool = False,
    ) -> Iterator[Self]:
        """Without a `display`, it prints nothing and asks for no password."""
        for may_install in (install, False):
            command = host.command(installation.agent_script(), prompts=display is not None)
            with _ssh(command, display) as channel:
                if (greeting := _greet(channel, host, installation)) == READY:
                    connection = cls(host, channel)
                    connection.call("open", folder=host.folder, name=name)
                    yield connection
                    return
            if not may_install:
                raise NotInstalled(f"{host} no longer has Fournée.")
            installation.install(host, greeting)

    def call(self, method: str, **arguments: object) -> Any:
        """One of `Agent`'s methods."""
        self._channel.send([method, arguments])
        return self._reply()

    def state(self) -> JobState:
        return JobState.model_validate(self.call("state"))

    def inventory(self, fingerprint: str) -> Inventory:
        return Inventory.model_validate(self.call("inventory", fingerprint=fingerprint))

    def upload(self, files: Mapping[str, Path], hasher: Hasher) -> int:
        """Make the host's files equal to these. Returns the bytes that this took."""
        by_path = hasher.digests(files.values())
        digests = {place: by_path[path] for place, path in files.items()}
        sources = {digest: path for path, digest in by_path.items()}
        offsets: dict[str, int] = self.call("expect", digests=digests)
        sizes = {one: max(0, sources[one].stat().st_size - done) for one, done in offsets.items()}
        self._channel.send(["receive", {"sizes": sizes}])
        # If the agent has given up, as on a full disk, its reply says why.
        with suppress(ConnectionLost), _counting("Sending", sum(sizes.values())) as advance:
            for digest, size in sizes.items():
                with sources[digest].open("rb") as file:
                    file.seek(offsets[digest])
                    self._channel.send_file(file, size, advance)
        self._reply()
        return sum(sizes.values())

    def download(self, files: Mapping[str, Path], label: str) -> bool:
        """Complete each local file from the host's. False if one is no longer there."""
        offsets = {
            name: path.stat().st_size if path.exists() else 0 for name, path in files.items()
        }
        sizes: list[int] | None = self.call("send", offsets=offsets)
        if sizes is not None:
            with _counting(label, sum(sizes)) as advance:
                for path, size in zip(files.values(), sizes, strict=True):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with path.open("ab") as file:
                        self._channel.receive_file(file, size, advance)
        self._reply()
        return sizes is not None

    def _reply(self) -> Any:
        reply = self._channel.receive()
        if "error" in reply:
            raise UserError(f"On {self.host}: {reply['error']}")
        return reply["value"]


def _greet(channel: Channel, host: Host, installation: Installation) -> bytes:
    try:
        channel.send_bytes(f"{installation.python}\n".encode())
        while (line := channel.receive_line()) != READY and not line.startswith(MISSING):
            continue
    except ConnectionLost:
        advice = f", and that {installation.python} has Fournée's libraries"
        raise ConnectionLost(
            f"Could not connect to {host}: see the message above. Check that `ssh {host}` works"
            f"{advice if installation.python else ''}."
        ) from None
    return line


@contextmanager
def _ssh(command: list[str], display: Display | None) -> Iterator[Channel]:
    errors = subprocess.PIPE if display else subprocess.DEVNULL
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors
    )
    assert process.stdin and process.stdout
    relay = threading.Thread(target=display and display.relay, args=[process.stderr], daemon=True)
    relay.start()
    try:
        yield Channel(process.stdout, process.stdin)
    finally:
        for stream in (process.stdout, process.stdin):
            with suppress(OSError):
                stream.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_CLOSING_SECONDS)  # the agent sends the rest of the log, and exits
        process.kill()
        process.wait()
        relay.join(1)  # a ControlPersist master keeps that pipe open


@contextmanager
def _counting(label: str, size: int) -> Iterator[Callable[[int], None]]:
    if size < _WORTH_SHOWING or not label:
        yield lambda count: None
        return
    with Progress(label, size / 1e6, "MB") as progress:
        yield lambda count: progress.advance(count / 1e6)
