"""Who may use the embedded Prefect server, whose worker runs any command that it is given.

Each start makes a new password, in a file that only its owner can read. The file is in the form of
prefect.toml, so a link to it is all that Prefect's own commands need.
"""

import json
import logging
import os
import secrets
import sys
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from ..tasks.workspace.root import ignore_in_git
from ..training.disk.files import write_privately

log = logging.getLogger(__name__)

FILE = "prefect.toml"
_PATH = "/sign-in"
# A browser does not send the part after the #. This is where Prefect's own login form puts it.
_PAGE = """<!doctype html><script>
localStorage.setItem("prefect-password", btoa(decodeURIComponent(location.hash.slice(1))));
location.replace("/");
</script>"""


@dataclass(frozen=True)
class Login:
    address: str
    password: str = field(default_factory=lambda: f"fournee:{secrets.token_hex(24)}", repr=False)

    @property
    def url(self) -> str:
        return f"{self.address}/api"

    @property
    def environment(self) -> dict[str, str]:
        return {"PREFECT_API_URL": self.url, "PREFECT_API_AUTH_STRING": self.password}

    def write(self, folder: Path) -> None:
        url, password = json.dumps(self.url), json.dumps(self.password, ensure_ascii=False)
        write_privately(folder / FILE, f"[api]\nurl = {url}\nauth_string = {password}\n")

    @classmethod
    def read(cls, folder: Path) -> Self:
        api = tomllib.loads((folder / FILE).read_text(encoding="utf-8"))["api"]
        return cls(api["url"].removesuffix("/api"), api["auth_string"])

    def way_in(self, folder: Path) -> str:
        """A terminal gets a link that signs in. A log may be read by others, and does not."""
        if sys.stderr.isatty():
            return f"{self.address}{_PATH}#{quote(self.password, safe=':')}"
        return f"{self.address}, and its password is in {folder / FILE}"


def with_sign_in(app: Any) -> Any:
    """The server's ASGI app, and the page that the link opens."""
    from starlette.responses import HTMLResponse

    async def serve(scope: dict[str, Any], receive: Any, send: Any) -> None:
        is_page = scope["type"] == "http" and scope["path"] == _PATH
        await (HTMLResponse(_PAGE) if is_page else app)(scope, receive, send)

    return serve


@contextmanager
def signing_in(root: Path, folder: Path) -> Iterator[None]:
    """Point Prefect's commands in this workspace at the server, unless the user points them."""
    link, target = root / FILE, folder / FILE
    if link.is_symlink() and not link.exists():  # the last `fournee up` was killed
        link.unlink()
    if not os.path.lexists(link):
        ignore_in_git(root, [f"/{FILE}"])
        link.symlink_to(target)
    if link.resolve() != target.resolve():
        log.warning(
            "This workspace has a %s of its own. For Prefect's commands, set PREFECT_API_URL and "
            "PREFECT_API_AUTH_STRING to the values in %s.",
            FILE,
            target,
        )
        yield
        return
    try:
        yield
    finally:
        with suppress(FileNotFoundError):
            link.unlink()
