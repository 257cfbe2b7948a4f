"""The installer's decisions, with a uv that only records them."""

import os
import subprocess
import sys

import pytest

from fournee.flows.ssh import installation
from fournee.flows.ssh.connection import Connection, Display, NotInstalled
from fournee.flows.ssh.host import Host
from fournee.flows.ssh.installation import Installation
from fournee.training.errors import UserError
from tests.ssh_server import needs_sshd

UV = f"""#!/bin/sh
echo "$1 $2 backend=${{UV_TORCH_BACKEND:-}}" >> "$HOME/uv.log"
for last; do :; done
case $1 in
venv) mkdir -p "$last/bin"; printf '#!/bin/sh\\nexec {sys.executable} "$@"\\n' > "$last/bin/python"
      chmod +x "$last/bin/python" ;;
pip) cp requirements.txt constraints.txt "$HOME" ;;
esac
"""
HOST = Host.parse("gpu:runs")


def connect(what, install=True):
    with Connection.open(HOST, what, "tiny", Display(), install) as connection:
        return connection.state()


@needs_sshd
@pytest.mark.slow
def test_libraries_are_installed_once_and_an_extra_when_it_is_first_needed(gpu, monkeypatch):
    monkeypatch.setattr(installation, "_download_uv", lambda architecture: UV.encode())
    with pytest.raises(NotInstalled):
        connect(Installation.current([]), install=False)
    for _ in range(2):
        assert connect(Installation.current([])).job is None
    assert "torch" in (plain := (gpu.home / "requirements.txt").read_text())
    assert "torch==" in (gpu.home / "constraints.txt").read_text()
    assert "bitsandbytes" not in plain
    connect(Installation.current(["quantize"]))
    assert "bitsandbytes" in (gpu.home / "requirements.txt").read_text()
    calls = [line.split()[1] for line in (gpu.home / "uv.log").read_text().splitlines()]
    assert calls == ["--quiet", *2 * ["compile", "install"]]
    with pytest.raises(UserError, match="gpu has no /no such/python"):
        connect(Installation.current([], "/no such/python"))


@pytest.mark.parametrize(("driver", "backend"), [("550.54.15", "auto"), ("580.65", ""), ("", "")])
def test_an_older_driver_gets_its_own_build_of_torch(tmp_path, driver, backend):
    (unpacked := tmp_path / "unpacked" / "code").mkdir(parents=True)
    programs = {"uv": UV, "nvidia-smi": f"#!/bin/sh\necho {driver}\n", "cc": ""}
    for name, text in (programs | {"requirements.txt": "", "constraints.txt": ""}).items():
        (unpacked.parent / name).write_text(text)
        (unpacked.parent / name).chmod(0o755)
    script = installation.SHIPPED / "flows/ssh/install.sh"
    variables = {"HOME": str(tmp_path), "PATH": f"{unpacked.parent}:{os.environ['PATH']}"}
    command = ["sh", script, tmp_path, "c", "e", "installed"]
    subprocess.run(command, cwd=unpacked.parent, env=variables, check=True)
    assert (tmp_path / "uv.log").read_text().endswith(f"pip install backend={backend}\n")
    assert (tmp_path / "environments/e/installed").exists()


def test_a_checkouts_own_remotes_stay_at_home():
    config = (
        b"[core]\n    remote = s\n['remote \"s\"']\n    secret_access_key = k\n[cache]\n    a = b\n"
    )
    assert installation._without_remotes(config) == b"[core]\n[cache]\n    a = b\n"
