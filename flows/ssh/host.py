"""The address after `--on`, and the `ssh` command that reaches it."""

import re
import shlex
import shutil
from typing import Self

from ...training.disk.stored import Record
from ...training.errors import UserError

# Neither part can start with a dash, or hold what a ProxyCommand's shell would interpret.
_DESTINATION = r"(?P<user>\w[\w.+@-]*@)?(?P<name>\w[\w.-]*|\[[0-9a-fA-F:.]+\])"
_FORMS = (
    re.compile(rf"ssh://{_DESTINATION}(:(?P<port>\d{{1,5}}))?(?P<folder>/.*)?", re.ASCII),
    re.compile(rf"(?!ssh://){_DESTINATION}(:(?P<folder>.*))?", re.ASCII),
)
_OPTIONS = (
    "ServerAliveInterval=15",  # so that a dead connection is noticed within a minute
    "ServerAliveCountMax=4",
    "ClearAllForwardings=yes",  # the user's own terminal may hold those ports
    "RemoteCommand=none",
)
_WITHOUT_PROMPTS = ("BatchMode=yes", "ConnectTimeout=5")


class Host(Record):
    destination: str
    """[USER@]NAME, where NAME may be an alias of the user's ssh config."""
    port: int | None = None
    folder: str = ""
    """The workspace there. A relative path starts at the home folder."""

    @classmethod
    def parse(cls, text: str) -> Self:
        match = next(filter(None, (form.fullmatch(text) for form in _FORMS)), None)
        if not match or not text.isprintable():
            raise UserError(
                f"--on {text!r} is not an address. Write [USER@]HOST[:FOLDER], or "
                "ssh://[USER@]HOST:PORT[/FOLDER]. Keys and other options belong in ~/.ssh/config."
            )
        folder, port = match["folder"] or "", match.groupdict().get("port")
        if re.match(r"\d+($|[:/])", folder):
            raise UserError(
                f"--on {text}: a folder follows the colon. For a port, write "
                f"ssh://{match['user'] or ''}{match['name']}:{re.split('[:/]', folder)[0]}."
            )
        destination = (match["user"] or "") + match["name"].strip("[]")
        folder = folder.removeprefix("/") if folder.startswith("/~") else folder
        return cls(destination=destination, port=port and int(port), folder=folder)  # pyright: ignore[reportArgumentType]

    def __str__(self) -> str:
        """The machine, as `--on` takes it."""
        user, at, name = self.destination.rpartition("@")
        address = user + at + (f"[{name}]" if ":" in name else name)
        return f"ssh://{address}:{self.port}" if self.port else address

    def is_same(self, earlier: "Host") -> bool:
        """Without a folder, an address means the one that was used before."""
        return str(self) == str(earlier) and self.folder in ("", earlier.folder)

    def command(self, script: str, prompts: bool = True) -> list[str]:
        """`script` is one line of our own. Users' text goes through standard input."""
        if not shutil.which("ssh"):
            raise UserError("--on needs the `ssh` command. Install OpenSSH's client.")
        options = _OPTIONS if prompts else (*_OPTIONS, *_WITHOUT_PROMPTS)
        return [
            *("ssh", "-T", *(f"-o{option}" for option in options)),
            *(["-p", str(self.port)] if self.port else []),
            *("--", self.destination, f"exec sh -c {shlex.quote(script)}"),
        ]
