import json
import math
import os
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
import torch

from fournee.training.callbacks import Callback, RunView
from fournee.training.errors import UserError
from fournee.training.records import Event, History, ValidationRecord
from fournee.training.settings.tracking import AlertSettings
from fournee.training.tracking import channel
from fournee.training.tracking.messages import EvaluationScores
from fournee.training.tracking.metrics import Thresholds, summarise, validation_values
from fournee.training.tracking.trackers import sending_scores, trackers
from tests.loopback import serving
from tests.tiny import tiny_tokenizer
from tests.training.diagnosis.runs import counting, trained
from tests.training.planning.profiles import METHOD, experiment, step
from tests.training.tracking.wandb_server import WandbServer


class Dashboard:
    """Trackio's own database."""

    def __init__(self, folder):
        self.folder = folder

    def query(self, sql):
        with closing(sqlite3.connect(self.folder / "trackio" / "fournee.db")) as database:
            return database.execute(sql).fetchall()

    def values(self, metric):
        rows = [
            (at, json.loads(row)) for at, row in self.query("SELECT step, metrics FROM metrics")
        ]
        return sorted((at, row[metric]) for at, row in rows if metric in row)

    def tracker(self, tokenizer=None, cost=None, **tracking):
        settings = experiment(tracking=tracking, cost=cost or {})
        (tracker,) = trackers(settings, "run", "abcdef123456", tokenizer, self.folder)
        return tracker


@pytest.fixture
def dashboard(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACKIO_DIR", str(tmp_path / "trackio"))
    for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    return Dashboard(tmp_path)


def sitting(tracker, done, steps, events=()):
    """One process's share of a run of 20 steps, in which the loss is the step's number."""
    history = History(steps=[step(n, loss=n) for n in range(1, done + 1)], events=list(events))
    view = RunView(None, METHOD, 20, history, earlier_seconds=done)
    tracker.on_train_start(view)
    for number in steps:
        tracker.on_step_start(number)
        tracker.on_step_end(step(number, loss=number))
        if number % 10 == 0:
            tracker.on_validation(ValidationRecord(step=number, loss=1.0, tokens=9, seconds=0))
    tracker.on_train_end(view)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sqlite", "jsonl"])  # Trackio takes the second on NFS
def test_a_resume_and_a_rollback_leave_one_run_with_one_value_a_step(dashboard, monkeypatch, mode):
    monkeypatch.setenv("TRACKIO_STORAGE_MODE", mode)
    repair = Event(step=2, kind="out_of_memory", message="Cut finer.")
    sitting(dashboard.tracker(every=1), 4, range(5, 16), [repair])
    sitting(dashboard.tracker(every=1), 10, [11, 12, 13, 14, 15, 16, 17, *range(11, 21)], [repair])
    if mode == "jsonl":
        assert not list(dashboard.folder.rglob("*.db"))
        as_its_dashboard_does = "import trackio.fragments as f; f.import_inbox_dir()"
        subprocess.run([sys.executable, "-c", as_its_dashboard_does], check=True)

    assert dashboard.values("loss") == [(n, n) for n in range(1, 21)]
    assert dashboard.values("validation_loss") == [(10, 1.0), (20, 1.0)]
    assert len(dashboard.query("SELECT DISTINCT run_id FROM metrics")) == 1
    assert dashboard.query("SELECT step, title FROM alerts") == [(2, "out of memory")]


@pytest.mark.slow
def test_held_out_scores_join_the_finished_run_once(dashboard):
    sitting(dashboard.tracker(system=False), 0, range(1, 21))
    settings, scores = experiment(), EvaluationScores(step=20, values={"test_accuracy": 0.75})
    for _ in range(2):
        with sending_scores(settings, "run", "abcdef123456", dashboard.folder, scores):
            pass
    assert dashboard.values("test_accuracy") == [(21, 0.75)]
    assert len(dashboard.query("SELECT DISTINCT run_id FROM metrics")) == 1


@pytest.mark.slow
def test_a_real_run_sends_everything_and_its_weights_do_not_change(dashboard, tmp_path):
    class Weights(Callback):
        def on_train_end(self, run):
            self.last = torch.cat([p.detach().flatten() for p in run.model.parameters()])

    data, watched, unwatched = counting(tmp_path / "data", 40, seed=0), Weights(), Weights()
    tracker = dashboard.tracker(
        tiny_tokenizer(),
        {"per_hour": 2},
        every=4,
        prompts=["Répète 1: <b>pain</b>"],
        answer_tokens=4,
        histograms=8,
        artifacts=True,
        alerts=[{"metric": "loss", "below": 5.7}],
        wandb="offline",
    )
    run = {"train": {"steps": 8}, "validation": {"every": 4}}
    trained(data, data, [tracker, watched], folder=tmp_path / "run", checkpoint={"keep": 9}, **run)
    trained(data, data, [unwatched], **run)

    assert torch.equal(watched.last, unwatched.last)
    for metric in ("loss", "lr", "grad_norm", "tokens_per_second", "mfu", "memory_gib", "dollars"):
        assert [at for at, _ in dashboard.values(metric)] == [1, 4, 8]
    tables = dashboard.values("generations")
    assert [at for at, _ in tables] == [0, 4, 8]
    assert tables[0][1]["_value"][0]["prompt"] == "Répète 1: <b>pain</b>"
    ((_, histogram),) = dashboard.values("gradients/model.layers.mlp.up_proj.weight")
    assert sum(histogram["values"]) == 2 * 32 * 64
    assert dashboard.query("SELECT title FROM alerts") == [("loss below 5.7",)]
    assert len(dashboard.query("SELECT * FROM artifact_versions")) == 2
    assert dashboard.query("SELECT * FROM system_metrics")
    ((config,),) = dashboard.query("SELECT config FROM configs")
    assert json.loads(config)["tracking"]["every"] == 4

    (offline,) = tmp_path.glob("tracking/wandb/offline-run-*/*.wandb")
    for word in (b"tokens_per_second", b"generations", b"gradients/", b"loss below", b"step-8"):
        assert word in offline.read_bytes()


@pytest.mark.slow
def test_a_wandb_run_that_was_deleted_is_made_anew_with_its_history(dashboard, monkeypatch):
    with serving(WandbServer()) as server:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        for name, value in {"API_KEY": "0" * 40, "MODE": "online", "INIT_TIMEOUT": "4"}.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        sitting(dashboard.tracker(trackio=False, wandb="online", system=False), 10, [11])
    assert server.opened == {f"{server.deleted}-2"}
    assert b"tokens_per_second" in server.streamed


@pytest.mark.slow
def test_local_tracking_calls_nobody_even_with_a_token(dashboard, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.setblocking(False)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.getsockname()[1]}")
        monkeypatch.setenv("HF_TOKEN", "hf_dummy")
        sitting(dashboard.tracker(), 0, range(1, 11))
        with pytest.raises(BlockingIOError):
            hub.accept()
    assert dashboard.values("loss") == [(1, 1), (10, 6)]
    assert b"hf_dummy" not in (dashboard.folder / "trackio" / "fournee.db").read_bytes()


@pytest.mark.slow
def test_a_dashboard_that_fails_is_named_and_training_goes_on(dashboard, capfd):
    sitting(dashboard.tracker(space="nobody/nothing"), 0, range(1, 21))  # with no token
    assert "trackio failed, and training continues" in capfd.readouterr().err


@pytest.mark.slow
def test_a_dashboard_that_hangs_holds_up_no_step(dashboard, monkeypatch, tmp_path, caplog):
    hung = tmp_path / "hung"
    hung.write_text("#!/bin/sh\nexec sleep 600\n")
    hung.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(hung))
    monkeypatch.setattr(channel, "_CLOSE_TIMEOUT_SECONDS", 0.1)
    sitting(dashboard.tracker(every=1), 0, range(1, 2000))  # far more than a pipe holds
    assert "did not finish in time" in caplog.text


def test_no_dashboard_is_told_a_private_setting(tmp_path):
    settings = experiment(finish={"command": "curl -u me:hunter2 localhost"})
    (tracker,) = trackers(settings, "run", "abc", None, tmp_path)
    (told,) = (destination.model_dump_json() for destination in tracker._destinations)
    assert "hunter2" not in told and "max_length" in told


def test_with_every_dashboard_off_there_is_no_tracker(tmp_path):
    assert trackers(experiment(tracking={"trackio": False}), "run", "abc", None, tmp_path) == []


def test_wandb_without_its_extra_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=r"fournee\[wandb\]"):
        trackers(experiment(tracking={"wandb": "offline"}), "run", "abc", None, tmp_path)


def test_a_threshold_alerts_once_for_each_crossing():
    thresholds = Thresholds([AlertSettings(metric="loss", above=2)])
    losses = enumerate([1, 3, 4, 1, math.nan, 5])
    alerts = [alert for at, loss in losses for alert in thresholds.check(at, {"loss": loss})]
    assert [alert.step for alert in alerts] == [1, 4]


def test_a_nan_is_not_averaged_away():
    assert math.isnan(summarise([step(1), step(2, loss=math.nan)], None)["loss"])


def test_an_objectives_figures_are_charted_over_the_steps_that_have_them():
    steps = [step(n).model_copy(update={"figures": {"margin": n} if n else {}}) for n in range(3)]
    assert summarise(steps, None)["margin"] == 1.5
    record = ValidationRecord(step=1, loss=2, tokens=9, seconds=0, figures={"accuracy": 0.5})
    assert validation_values(record) == {"validation_loss": 2, "validation_accuracy": 0.5}


@pytest.mark.slow
def test_ctrl_c_does_not_reach_a_relay_that_is_starting(dashboard, monkeypatch):
    groups = []

    def start(*arguments, real=subprocess.Popen, **options):
        process = real(*arguments, **options)
        groups.append(os.getpgid(process.pid))
        return process

    monkeypatch.setattr(channel.subprocess, "Popen", start)
    sitting(dashboard.tracker(), 0, [1])
    assert groups and os.getpgrp() not in groups
