"""The record of what a run has been paid for, and the cap on it."""

import time

import pytest

from fournee.tasks.stopping import stopping_at_once
from fournee.tasks.workspace.bookkeeping import spending
from fournee.tasks.workspace.bookkeeping.spending import billing, metering, read_spending
from fournee.training.errors import CapReached, UserError
from tests.workspaces import make_workspace, wait_until

A_DOLLAR_A_SECOND = {"per_hour": 3600, "cap": 0.3}


@pytest.fixture
def workspace(tmp_path, tiny_model_folder, chats_file, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_workspace(tmp_path, tiny_model_folder, chats_file, tiny={"cost": A_DOLLAR_A_SECOND})


def test_every_attempt_counts_and_is_on_disk_before_it_ends(workspace, monkeypatch):
    monkeypatch.setattr(spending, "_TICK_SECONDS", 0.01)
    job = workspace.job()
    with pytest.raises(UserError), metering(job.layout, "train", job.settings):
        wait_until(lambda: read_spending(job.layout).total > 0.1)  # what a kill would leave
        raise UserError("it failed")
    first = read_spending(job.layout).total
    for stage in ("train", "push"):
        with metering(job.layout, stage, job.settings):
            time.sleep(0.05)
    spent = read_spending(job.layout).seconds
    assert spent["train"] >= first + 0.05 and spent["push"] >= 0.05

    assert read_spending(workspace.job(overrides=["cost.cap=9"]).layout).seconds == spent
    assert read_spending(workspace.job(overrides=["train.lr=1e-4"]).layout).total == 0


def test_the_cap_stops_a_later_stage_and_lets_no_other_start(workspace, monkeypatch):
    def read_from_a_slow_disk(layout):
        time.sleep(0.05)
        return read_spending(layout)

    monkeypatch.setattr(spending, "read_spending", read_from_a_slow_disk)
    job = workspace.job()
    stopped = pytest.raises(CapReached, match=r"cost\.cap \(\$0\.30\) in the evaluate stage")
    with stopped, stopping_at_once(), billing(job, "evaluate"):
        time.sleep(60)
    assert read_spending(job.layout).total >= 0.3
    with pytest.raises(CapReached, match="push stage"), billing(job, "push"):
        pytest.fail("the stage started")
    with billing(workspace.job(overrides=["cost.cap=1000"]), "push"):
        assert read_spending(job.layout).total >= 0.3
