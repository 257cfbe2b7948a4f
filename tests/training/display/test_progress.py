import logging

import pytest

from fournee.training.display import progress
from fournee.training.display.progress import Progress
from fournee.training.display.units import duration


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    return now


@pytest.fixture
def heard(monkeypatch):
    snapshots = []
    monkeypatch.setattr(progress, "listeners", [snapshots.append])
    return snapshots


def test_the_time_left_counts_only_this_processs_work(clock, heard):
    with Progress("Training", 100, "steps", done=50) as bar:
        for _ in range(10):
            clock[0] += 2
            bar.advance(note="loss 1.5")
    assert str(heard[-1]) == "Training: 60/100 steps (60%), 80 s left, loss 1.5"


def test_a_log_gets_a_line_now_and_then_and_one_at_the_end(clock, monkeypatch):
    lines = []
    monkeypatch.setattr(progress.log, "handle", lambda record: lines.append(record.getMessage()))
    monkeypatch.setattr(progress.log, "isEnabledFor", lambda level: level >= logging.INFO)
    with Progress("Reading", None) as bar:
        for _ in range(40):
            clock[0] += 1
            bar.advance(100)
    assert lines == ["Reading: 1,500 rows", "Reading: 3,000 rows", "Reading: 4,000 rows"]


def test_only_the_first_rank_reports(heard, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    with Progress("Training", 2) as bar:
        bar.advance()
    assert heard == []


def test_durations_read_as_a_person_would_say_them():
    assert [duration(s) for s in (0.4, 59.6, 7500)] == ["0.4 s", "60 s", "2.1 h"]
