"""Puts this very code on a host, with the pinned libraries that an experiment needs.

Code and libraries are kept apart there, each under its digest. So an edit of the code costs an
upload of a megabyte, and a run that is under way keeps the code that it started with.
"""

import io
import logging
import re
import subprocess
import sys
import tarfile
import tomllib
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self
from zipfile import ZipFile

from ...tasks.workspace.migrations.pipeline_files import SHIPPED
from ...training.disk.digests import digest_of, text_digest
from ...training.disk.stored import Record
from ...training.errors import TransientError, UserError
from .host import Host

log = logging.getLogger(__name__)

MISSING = b"fournee-missing"
"""Printed in place of the agent's start, with the system, its architecture and what it lacks."""

_BASE = "base=$HOME/.local/share/fournee"
_UV = "uv>=0.9,<1"
_SSH_FAILED = 255


class Installation(Record):
    code: str
    environment: str
    extras: tuple[str, ...]
    python: str = ""
    """An interpreter on the host that has the libraries, so that none is installed."""

    @classmethod
    def current(cls, extras: Sequence[str], python: str = "") -> Self:
        if not python.isprintable():
            raise UserError(f"--python {python!r} is not a path.")
        code = digest_of({name: text_digest(content) for name, content in _code().items()})
        environment = digest_of([_project()["project"]["dependencies"], _constraints()])
        return cls(code=code, environment=environment, extras=tuple(extras), python=python)

    @property
    def marker(self) -> str:
        return "-".join(("installed", *self.extras))

    def agent_script(self) -> str:
        """It reads `python` from its first line of input."""
        environment = f"$base/environments/{self.environment}"
        return (
            f"read -r python; {_BASE}; code=$base/code/{self.code}; lacks=; "
            '[ -e "$code" ] || lacks=code; if [ -z "$python" ]; then '
            f'python={environment}/bin/python; [ -e "{environment}/{self.marker}" ] && '
            '[ -x "$python" ] || lacks=libraries; '
            'elif ! command -v "$python" > /dev/null; then lacks=python; fi; echo; '
            f'if [ -n "$lacks" ]; then echo {MISSING.decode()} $(uname -s -m) $lacks; exit; fi; '
            f'PYTHONPATH=$code exec "$python" -P -m {__package__}.agent'
        )

    def install(self, host: Host, missing: bytes) -> None:
        """`missing` is the line that `agent_script` printed."""
        _, system, architecture, lacks = missing.decode().split()
        if lacks == "python":
            raise UserError(f"--python: {host} has no {self.python}. Name one, or leave it out.")
        files = {f"code/{name}": content for name, content in _code().items()}
        files["install.sh"] = Path(__file__).with_name("install.sh").read_bytes()
        if lacks == "libraries":
            if system != "Linux":
                raise UserError(f"{host} runs {system}. Fournée installs itself only on Linux.")
            log.info("Installing Fournée on %s. That takes a few minutes, once.", host)
            files["uv"] = _download_uv(architecture)
            files["requirements.txt"] = "\n".join(self._requirements()).encode()
            files["constraints.txt"] = _constraints().encode()
        script = (
            f'set -e; {_BASE}; mkdir -p "$base"; new=$(mktemp -d "$base/incoming.XXXXXX"); '
            'remove() { rm -rf "$new"; }; trap remove EXIT; cd "$new"; tar -xzf -; '
            f'sh install.sh "$base" {self.code} {self.environment} {self.marker} >&2'
        )
        ran = subprocess.run(
            host.command(script), input=_archive(files), stdout=subprocess.DEVNULL, check=False
        )
        if ran.returncode == _SSH_FAILED:
            raise TransientError(f"The connection to {host} was lost. Run the same command again.")
        if ran.returncode:
            raise UserError(
                f"Fournée could not be installed on {host}: see the message above. If a Python "
                "there has its libraries, name that with --python."
            )

    def _requirements(self) -> list[str]:
        project = _project()["project"]
        optional = (project["optional-dependencies"][extra] for extra in self.extras)
        return [*project["dependencies"], *(one for group in optional for one in group)]


@cache
def _project() -> dict[str, Any]:
    return tomllib.loads((SHIPPED / "pyproject.toml").read_text("utf-8"))


def _constraints() -> str:
    return (SHIPPED / "constraints.txt").read_text("utf-8")


@cache
def _code() -> dict[str, bytes]:
    """The files as a wheel lays them out, whether we run from a wheel or from a checkout."""
    layout = _project()["tool"]["setuptools"]
    paths = [
        path
        for folder in layout["package-dir"].values()
        for pattern in ("*.py", *layout["package-data"]["*"])
        for path in (SHIPPED / folder).rglob(pattern)
        if path.is_file()
    ]
    paths += [SHIPPED / name for name in (".dvcignore", ".dvc/.gitignore", ".dvc/stage.sh")]
    files = {path.relative_to(SHIPPED).as_posix(): path.read_bytes() for path in paths}
    # A checkout is a workspace too, so its copies of these may hold the user's secrets.
    files["params.yaml"] = b"experiments: {}\n"
    files["prefect.yaml"] = b"deployments: []\n"
    files[".dvc/config"] = _without_remotes((SHIPPED / ".dvc/config").read_bytes())
    number = version("fournee")
    metadata = f"Metadata-Version: 2.1\nName: fournee\nVersion: {number}\n".encode()
    return {f"fournee/{name}": content for name, content in files.items()} | {
        f"fournee-{number}.dist-info/METADATA": metadata
    }


def _without_remotes(config: bytes) -> bytes:
    return re.sub(rb"(?m)^\['?remote .*\n(?:[^\[].*\n?)*|^[ \t]*remote *=.*\n", b"", config)


def _download_uv(architecture: str) -> bytes:
    """At home, since the host may have no Python, no pip and no curl to fetch it with."""
    with TemporaryDirectory(prefix="fournee-") as folder:
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", _UV]
        command += ["--only-binary=:all:", f"--dest={folder}", "--disable-pip-version-check"]
        command += [f"--platform=manylinux{tag}_{architecture}" for tag in ("2014", "_2_28")]
        if subprocess.run(command, check=False).returncode:
            raise TransientError("pip could not download uv, the installer for the host.")
        with ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            return wheel.read(next(n for n in wheel.namelist() if n.endswith("/scripts/uv")))


def _archive(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=3) as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode, entry.mtime = len(content), 0o755, 1_000_000_000
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()
