"""Which runs get word dropout, and that they still resume exactly."""

import random
import shutil

import pytest

from fournee.tasks.runs.past_runs import run_folder
from fournee.tasks.runs.training import setup_of
from fournee.training.errors import UserError
from fournee.training.planning.formatting import describe
from fournee.training.planning.plan import Plan
from tests.finished import run_stages
from tests.in_process import run
from tests.tiny import WORDS
from tests.workspaces import make_workspace

pytestmark = pytest.mark.slow

DATA_STAGES = ["download", "tokenizer", "tokenize"]


@pytest.fixture
def workspace(tmp_path, tiny_model_folder, chats_file, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny = {
        "data": {"source": "labels.csv"},
        "train": {"steps": None, "passes": 2, "batch_size": 8, "export": "last"},
        "checkpoint": {"every": 1, "keep": 20},
    }
    others = {
        "off": {"train": {"word_dropout": 0}},
        "once": {"train": {"word_dropout": 0.1, "passes": 1}},
        "chats": {"data": {"source": "chats.jsonl"}},
    }
    workspace = make_workspace(tmp_path, tiny_model_folder, chats_file, tiny=tiny, **others)
    draw = random.Random(0)
    rows = (f"{' '.join(draw.sample(WORDS, 6))},{'ab'[number % 2]}" for number in range(60))
    (tmp_path / "labels.csv").write_text("\n".join(["text,label", *rows]), encoding="utf-8")
    return workspace


def test_a_classifier_gets_it_by_default_and_resumes_exactly(workspace):
    run(workspace, until="train")
    assert "train" in run(workspace, "off", "train")
    summaries = [workspace.read(f"outputs/{name}/train.json") for name in ("tiny", "off")]
    assert [summary["method"]["word_dropout"] for summary in summaries] == [0.2, 0]
    unbroken = workspace.weights()
    assert unbroken != workspace.weights("off")
    assert "word dropout of 20%" in describe(Plan.read(workspace.layout().plan))

    folder, last = run_folder(workspace.layout()), summaries[0]["steps"]
    for step in (last - 1, last):
        shutil.rmtree(folder / f"step-{step}")
    shutil.rmtree(workspace.root / "outputs/tiny/model")
    run_stages(workspace, ["train"])
    assert workspace.weights() == unbroken


def test_other_data_gets_none_and_refuses_it(workspace):
    assert setup_of(run_stages(workspace, DATA_STAGES, name="chats")).recipe.word_dropout == 0
    with pytest.raises(UserError, match="word_dropout is for a classifier of texts"):
        run(workspace, "chats", "dry_run", overrides=["train.word_dropout=0.1"])


def test_the_plan_says_when_it_would_never_start(workspace):
    run(workspace, "once", "dry_run")
    warnings = Plan.read(workspace.layout("once").plan).warnings
    assert any("starts with the second pass" in warning for warning in warnings)
