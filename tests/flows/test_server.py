import os
import socket
import subprocess
import sys

import httpx
import psutil
import pytest

from fournee.flows.server import server_folder
from fournee.flows.sign_in import Login, signing_in
from fournee.training.system.locks import is_locked
from tests.workspaces import ending, wait_until

HOLD = (
    "import sys, time; from fournee.flows.server import prefect_server\n"
    "with prefect_server(int(sys.argv[1])): time.sleep(600)"
)


def hold_server(home, port=0):
    command = [sys.executable, "-c", HOLD, str(port)]
    env = os.environ | {"PREFECT_HOME": str(home)}
    return subprocess.Popen(command, env=env, stderr=subprocess.PIPE, start_new_session=True)


@pytest.mark.slow
def test_the_embedded_server_ends_when_its_last_user_is_killed(tmp_path):
    alive = tmp_path / "fournee" / socket.gethostname() / "alive"
    with ending(hold_server(tmp_path)) as user:
        wait_until(lambda: is_locked(alive) and psutil.Process(user.pid).children())
        user.kill()
        wait_until(lambda: not is_locked(alive), 60)


@pytest.mark.slow
def test_a_port_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with ending(hold_server(tmp_path, port)) as user:
            assert f"Port {port} cannot be used" in user.communicate()[1].decode()


@pytest.mark.slow
def test_only_its_owner_gets_into_the_server(prefect_server):
    url, password = prefect_server.url, tuple(prefect_server.password.split(":"))
    foreign = {"Origin": "http://elsewhere.invalid"}
    with httpx.Client(trust_env=False) as client:
        assert client.post(f"{url}/flows/filter", auth=password).status_code == 200
        assert client.post(f"{url}/flows/filter").status_code == 401
        assert client.post(f"{url}/flows/filter", auth=("fournee", "")).status_code == 401
        assert client.post(f"{url}/flows/", json={"name": "x"}, headers=foreign).status_code == 401
        page = client.get(f"{prefect_server.address}/sign-in")
    assert "prefect-password" in page.text
    assert password[1] not in page.text
    assert (server_folder() / "prefect.toml").stat().st_mode & 0o777 == 0o600


def test_a_users_own_prefect_toml_is_left_alone(tmp_path):
    Login("http://127.0.0.1:9").write(tmp_path / "server")
    (tmp_path / "prefect.toml").write_text("# mine")
    with signing_in(tmp_path, tmp_path / "server"):
        pass
    assert (tmp_path / "prefect.toml").read_text() == "# mine"
