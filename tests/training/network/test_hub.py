import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import HfApi, constants

from fournee.training.errors import TransientError, UserError
from fournee.training.network.hub import hub_errors, pin

COMMIT = "c" * 40
ANSWERS = {
    "/api/models/org/model": (200, ""),
    "/api/datasets/org/data/revision/v1": (200, ""),
    "/api/models/org/model/revision/v9": (404, "RevisionNotFound"),
    "/api/models/org/gated": (200, ""),
    "/api/models/org/gated/auth-check": (403, "GatedRepo"),
    "/api/models/org/busy": (503, ""),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, code = ANSWERS.get(self.path.partition("?")[0], (404, "RepoNotFound"))
        info = {"id": "org/model", "sha": COMMIT, "gated": "gated" in self.path and "manual"}
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.end_headers()
        self.wfile.write(json.dumps(info).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield
        server.shutdown()


def test_a_branch_is_pinned_to_its_commit(hub):
    assert pin("org/model", None, "model") == pin("org/data", "v1", "dataset") == COMMIT


@pytest.mark.parametrize(
    ("repo", "revision", "kind", "message"),
    [
        ("org/modle", None, UserError, "org/modle is not on the Hub"),
        ("org/model", "v9", UserError, "no such branch"),
        ("org/gated", None, UserError, "Accept its terms"),
        ("not a name", None, UserError, "neither a local path nor a Hub id"),
        ("org/busy", None, TransientError, "503"),
    ],
)
def test_a_failure_says_whether_trying_again_can_help(hub, repo, revision, kind, message):
    with pytest.raises(kind, match=message):
        pin(repo, revision, "model")


def test_without_a_network_a_commit_or_a_downloaded_model_still_works(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    assert pin("org/model", COMMIT, "model") == COMMIT
    with pytest.raises(TransientError, match="cannot be reached"):
        pin("org/model", None, "model")
    (tmp_path / "models--org--model/refs").mkdir(parents=True)
    (tmp_path / "models--org--model/refs/main").write_text(COMMIT)
    assert pin("org/model", None, "model") == COMMIT


def test_a_wrapped_failure_is_explained_and_another_fault_is_not():
    with pytest.raises(TransientError), hub_errors("the model"):
        raise OSError("a library's own words") from ConnectionResetError()
    with pytest.raises(KeyError), hub_errors("the model"):
        raise KeyError("a bug")


@pytest.mark.parametrize(
    "call",
    [
        lambda api: api.model_info("org/model"),  # it passes timeout=None
        lambda api: api.auth_check("org/model", token="dummy"),
        lambda api: api.create_repo("org/model", token="dummy"),
    ],
)
def test_a_hub_that_never_answers_is_an_outage(call, monkeypatch):
    monkeypatch.setattr("fournee.training.network.hub.IDLE_TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        api = HfApi(endpoint=f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(TransientError, match="cannot be reached"), hub_errors("the model"):
            call(api)
