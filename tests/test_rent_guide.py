"""docs/guides/rent.md, typed as it stands, with a loopback sshd as the rented machine."""

import re
import sys

import pytest

from tests.reader import User, tiny_hub
from tests.ssh_server import Client, needs_sshd, running_sshd

pytestmark = [needs_sshd, pytest.mark.slow, pytest.mark.drill]


class Renter(User):
    """The machine has the libraries already, and `finish.command` is harmless."""

    def saves(self, block):
        text, found = re.subn(r"command: [^}]*", "command: touch released", block.text)
        assert found == 1
        with (self.folder / block.file).open("a", encoding="utf-8") as file:
            file.write(text)

    def types(self, command, lines=""):
        ready = f"--on gpu --python {sys.executable} --skip-selftest"
        return super().types(command.replace("--on gpu", ready), lines)


def test_a_rented_machine_trains_and_is_released(tmp_path):
    client = Client(tmp_path / "client")
    with tiny_hub(tmp_path / "hub") as hub, running_sshd(tmp_path / "gpu", client, "gpu") as gpu:
        user = Renter(tmp_path / "laptop", hub)
        user.environment["PATH"] = f"{client.bin}:{user.environment['PATH']}"
        printed = user.follow("docs/guides/rent.md")
        assert "rented: running on gpu" in printed
        assert (gpu.home / "fournee/runs/released").exists()
    assert "rented: up to date" in user.types("fournee status rented")
