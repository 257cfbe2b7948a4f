import pytest

from tests.ssh_server import Client, running_sshd


@pytest.fixture
def client(tmp_path, monkeypatch):
    client = Client(tmp_path / "client")
    monkeypatch.setenv("PATH", client.environment["PATH"])
    return client


@pytest.fixture
def gpu(tmp_path, client):
    """The machine that `ssh gpu` reaches."""
    with running_sshd(tmp_path / "gpu", client, "gpu") as machine:
        yield machine
