import socket
import subprocess
import sys
from textwrap import dedent

import psutil
import pytest

from fournee.training.errors import UserError
from fournee.training.exporting.loopback import ServerError, running

SERVER = dedent("""
    import http.server, sys
    handler = http.server.SimpleHTTPRequestHandler
    http.server.HTTPServer((sys.argv[2], int(sys.argv[4])), handler).serve_forever()
""")
STARTER = dedent(f"""
    import sys
    from fournee.training.exporting.loopback import running
    with running([sys.executable, "-c", {SERVER!r}]) as server:
        print(server.process.pid, flush=True)
        server.process.wait()
""")


@pytest.mark.slow
def test_a_server_ends_when_its_starter_is_killed_outright(tmp_path):
    (tmp_path / "health").touch()
    command = [sys.executable, "-c", STARTER]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as starter:
        server = psutil.Process(int(starter.stdout.readline()))
        (listener,) = [c for c in server.net_connections() if c.status == psutil.CONN_LISTEN]
        starter.kill()
    _, alive = psutil.wait_procs([server], timeout=5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
    assert listener.laddr.ip == "127.0.0.1"


def test_a_server_that_ends_early_is_quoted():
    with (
        pytest.raises(ServerError, match=r"exit code 3\.\n  no such file"),
        running(["sh", "-c", "echo no such file; exit 3"]),
    ):
        pass


def test_the_cause_is_quoted_however_much_follows_it():
    with (
        pytest.raises(ServerError, match=r"exit code 1\.\n  error: bad magic$"),
        running(["sh", "-c", "echo error: bad magic; seq 100; exit 1"]),
    ):
        pass


def test_another_server_on_the_port_is_not_taken_for_ours():
    with (
        socket.create_server(("127.0.0.1", 0)) as other,
        pytest.raises(UserError, match=r"already in use.*--port"),
        running(["true"], other.getsockname()[1]),
    ):
        pass
