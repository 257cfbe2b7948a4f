import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fournee.training.errors import TransientError, UserError
from fournee.training.evaluation.held_out import judge
from fournee.training.evaluation.held_out.judge import KEY_VARIABLE, Judge
from fournee.training.evaluation.inputs import check_inputs
from fournee.training.evaluation.results.answers import EvalRow, Reply
from fournee.training.network import retries
from fournee.training.settings.evaluation import JudgeSettings
from fournee.training.settings.experiment import Experiment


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
        refusal = server.refusal(request)
        self.send_response(400 if refusal else server.statuses.pop() if server.statuses else 200)
        self.send_header("Retry-After", server.retry_after)
        self.end_headers()
        reply = {"choices": [{"message": {"content": server.rule(*answers)}}]}
        reply = {"error": {"message": refusal}} if refusal else reply
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(retries, "WAITS", (0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        server.seen, server.statuses, server.rule = [], [], likes_bread
        server.refusal, server.retry_after = lambda request: None, "0"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def settings_of(server):
    return JudgeSettings(url=f"http://127.0.0.1:{server.server_port}/v1/", model="wise")


def wins(server, folder):
    pairs = [
        ("bread", "stone"),
        ("sand", "bread {0}"),
        ("same", "<think>bread</think>same"),
        ("sand", "stone"),
    ]
    rows = [
        EvalRow(key=str(n), where="", prompt="Food?", reference=None, fields={}) for n in range(4)
    ]
    ours, theirs = (
        [Reply(text=text, stopped=True) for text in side] for side in zip(*pairs, strict=True)
    )
    return list(Judge(settings_of(server), folder).wins(rows, ours, theirs).values())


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


def test_a_model_that_refuses_a_temperature_is_asked_without_one(server, tmp_path):
    server.refusal = lambda request: "temperature" in request and "Unsupported: 'temperature'"
    assert wins(server, tmp_path) == [1, 0, 0.5, 0.5]


def test_the_wait_that_the_server_asks_for_is_kept(server, tmp_path, monkeypatch):
    waits = []
    monkeypatch.setattr(judge.time, "sleep", waits.append)
    server.statuses, server.retry_after = [429], "300"
    assert wins(server, tmp_path / "soon") == [1, 0, 0.5, 0.5]
    assert 200 < max(waits) <= 300
    server.statuses, server.retry_after = [429], "Fri, 01 Jan 2100 00:00:00 GMT"
    with pytest.raises(UserError, match="asks for a wait of"):
        wins(server, tmp_path / "never")


def test_a_refused_row_is_left_out_and_the_server_s_words_are_shown(
    server, tmp_path, caplog, monkeypatch
):
    monkeypatch.setenv(KEY_VARIABLE, "a-dummy-key")
    server.refusal = lambda request: "{0}" in str(request) and "Filtered, for a-dummy-key"
    assert wins(server, tmp_path / "one") == [1, 0.5, 0.5]
    assert "400 Bad Request: Filtered, for ***." in caplog.text
    server.refusal = lambda request: "No model is called wise"
    with pytest.raises(UserError, match=r"6 of 6 requests were refused.*No model is called wise"):
        wins(server, tmp_path / "all")


def test_a_reply_that_names_no_winner_is_asked_for_again_next_time(server, tmp_path):
    server.rule = lambda first, second: "<think>Perhaps [[A]]"
    with pytest.raises(UserError, match="name no winner"):
        wins(server, tmp_path)
    server.rule = likes_bread
    assert wins(server, tmp_path) == [1, 0, 0.5, 0.5]


def test_a_judge_is_tried_before_training(server):
    settings = Experiment.model_validate(
        {"model": {"name": "m"}, "data": {"source": "d.csv"}}
        | {"evaluate": {"judge": settings_of(server).model_dump()}}
    )
    check_inputs(settings)
    assert len(server.seen) == 1
    server.rule = lambda first, second: "Both have their merits."
    with pytest.raises(UserError, match="names no winner"):
        check_inputs(settings)
    server.shutdown()
    server.server_close()
    with pytest.raises(UserError, match="does not answer"):
        check_inputs(settings)
