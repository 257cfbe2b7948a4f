import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fournee.training import retries
from fournee.training.errors import TransientError, UserError
from fournee.training.evaluation.answers import AskedRow, Reply
from fournee.training.evaluation.judge import KEY_VARIABLE, Judge
from fournee.training.settings.evaluation import JudgeSettings


def likes_bread(first, second):
    return (
        "[[tie]]"
        if ("bread" in first) == ("bread" in second)
        else f"So: [[{'AB'['bread' in second]}]]"
    )


class Endpoint(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.seen.append((self.path, self.headers["Authorization"], request["model"]))
        answers = re.findall(r"<answer_.>(.*?)</answer_.>", request["messages"][0]["content"], re.S)
        self.send_response(server.statuses.pop() if server.statuses else 200)
        self.end_headers()
        reply = {"choices": [{"message": {"content": server.rule(*answers)}}]}
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(retries, "WAITS", (0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        server.seen, server.statuses, server.rule = [], [], likes_bread
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def wins(server, folder):
    pairs = [("bread", "stone"), ("sand", "bread {0}"), ("same", "same"), ("sand", "stone")]
    rows = [
        AskedRow(key=str(n), where="", prompt="Food?", reference=None, fields={}) for n in range(4)
    ]
    ours, theirs = (
        [Reply(text=text, stopped=True) for text in side] for side in zip(*pairs, strict=True)
    )
    settings = JudgeSettings(url=f"http://127.0.0.1:{server.server_port}/v1/", model="wise")
    return list(Judge(settings, folder).wins(rows, ours, theirs).values())


def test_both_orders_are_asked_once_however_often_the_service_fails(server, tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "a-dummy-key")
    server.statuses = [503, 429]
    assert wins(server, tmp_path) == wins(server, tmp_path) == [1, 0, 0.5, 0.5]
    assert server.seen == [("/v1/chat/completions", "Bearer a-dummy-key", "wise")] * (6 + 2)


def test_a_judge_that_always_takes_the_first_answer_gives_ties(server, tmp_path):
    server.rule = lambda first, second: "A"
    assert wins(server, tmp_path) == [0.5] * 4


def test_a_judge_that_refuses_is_down_or_names_no_winner_gets_one_message(server, tmp_path):
    server.statuses = [401] * 20
    with pytest.raises(UserError, match=f"401 Unauthorized.*{KEY_VARIABLE}"):
        wins(server, tmp_path / "refused")
    server.statuses = [500] * 20
    with pytest.raises(TransientError, match="answered 500"):
        wins(server, tmp_path / "down")
    server.statuses, server.rule = [], lambda first, second: "Both have their merits."
    with pytest.raises(UserError, match="6 of 6 replies name no winner"):
        wins(server, tmp_path / "vague")
