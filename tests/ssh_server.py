"""OpenSSH's own server on loopback, and a client that knows only such servers.

Each has its own keys, config and empty home folder. Nothing of the user's or the system's is used.
"""

import os
import pwd
import shlex
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from tests.workspaces import wait_until

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
SSH = shutil.which("ssh")
needs_sshd = pytest.mark.skipif(not (SSHD and SSH), reason="needs OpenSSH's sshd and ssh")

# These only keep the host's processes from the clouds, and from the other tests' cores.
_GUARDS = (
    *("AWS_EC2_METADATA_DISABLED", "AWS_ENDPOINT_URL", "HF_ENDPOINT", "HF_HUB_DISABLE_XET"),
    *("DO_NOT_TRACK", "OMP_NUM_THREADS"),
)


@dataclass
class Machine:
    home: Path
    server: subprocess.Popen

    def processes(self):
        """Those that this server's sessions have started, which may have outlived them."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("HOME") == str(self.home):
                    found.append(process)
        return found

    def cut_connections(self):
        for session in psutil.Process(self.server.pid).children(recursive=True):
            with suppress(psutil.Error):
                if session.name().startswith("sshd"):
                    session.kill()

    def lose(self):
        """As when its provider takes it back."""
        self.cut_connections()
        while processes := self.processes():
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()
        shutil.rmtree(self.home, ignore_errors=True)


class Client:
    """With `bin` first on PATH, `ssh` reads this config and no other."""

    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "bin"
        self.bin.mkdir(parents=True)
        _new_key(folder / "key")
        (folder / "config").write_text("Host *\n  ProxyCommand false\n")
        ssh = self.bin / "ssh"
        ssh.write_text(f'#!/bin/sh\nexec {SSH} -F {shlex.quote(str(folder / "config"))} "$@"\n')
        ssh.chmod(0o755)

    @property
    def environment(self):
        return {"PATH": f"{self.bin}:{os.environ['PATH']}"}

    def add(self, alias, port, host_key):
        known = self.folder / f"known-{alias}"
        known.write_text(f"[127.0.0.1]:{port} {host_key}")
        options = (
            *("HostName 127.0.0.1", f"Port {port}", "ProxyCommand none", "BatchMode yes"),
            *(f"IdentityFile {self.folder / 'key'}", "IdentitiesOnly yes", "IdentityAgent none"),
            *(f"UserKnownHostsFile {known}", "GlobalKnownHostsFile /dev/null"),
        )
        config = self.folder / "config"
        config.write_text("\n  ".join([f"Host {alias}", *options]) + "\n" + config.read_text())


@contextmanager
def running_sshd(folder, client, alias):
    (home := folder / "home").mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client.add(alias, port, _new_key(folder / "host_key"))
    variables = {name: os.environ[name] for name in _GUARDS}
    variables |= {"HOME": home, "FOURNEE_GPU_LOCKS": folder / "locks"}
    settings = (
        *(f"ListenAddress 127.0.0.1:{port}", f"HostKey {folder / 'host_key'}", "PidFile none"),
        *(f"AuthorizedKeysFile {client.folder / 'key.pub'}", "AuthenticationMethods publickey"),
        *("StrictModes no", "UsePAM no", "PermitUserRC no"),
        "SetEnv " + " ".join(f'"{name}={value}"' for name, value in variables.items()),
    )
    (folder / "config").write_text("\n".join(settings) + "\n")
    log = folder / "log"
    log.touch()
    command = [*_as_root(folder, home), SSHD, "-D", "-f", folder / "config", "-E", log]
    machine = Machine(home, subprocess.Popen(command, stdin=subprocess.DEVNULL))
    try:
        wait_until(lambda: "listening" in log.read_text() or machine.server.poll() is not None)
        assert machine.server.poll() is None, log.read_text()
        yield machine
    finally:
        if machine.server.poll() is None:
            machine.lose()
        machine.server.kill()
        machine.server.wait()


def _as_root(folder, home):
    """Root's sshd needs an account and /run/sshd. It gets them in a mount namespace of its own."""
    if os.geteuid() != 0:
        return []
    if subprocess.run(["unshare", "--mount", "true"], check=False).returncode:
        pytest.skip("as root, sshd needs a mount namespace")
    accounts = folder / "passwd"
    root = pwd.getpwuid(0).pw_name
    accounts.write_text(f"{root}:*:0:0::{home}:/bin/sh\nsshd:*:65534:65534::/run/sshd:/bin/false\n")
    script = 'mount --bind "$0" /etc/passwd && mount -t tmpfs none /run && mkdir /run/sshd'
    return ["unshare", "--mount", "sh", "-c", f'{script} && exec "$@"', accounts]


def _new_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return path.with_suffix(".pub").read_text()
