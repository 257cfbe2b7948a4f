"""plan --gpu, doctor, compare and mark, on real tiny runs."""

import json
import re
import shlex
import sys

import pytest

from fournee.cli.app import main
from fournee.training.errors import Paused
from tests.finished import TRAINING, finished_workspace, run_stages

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("plans-and-hindsight")]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    workspace = finished_workspace(tmp_path_factory)
    tiny = {"train": {"steps": 40, "batch_size": 4, "lr": 1e-2}}
    timid = {"train": {"lr": 1e-8}, "cost": {"per_hour": 3600}}
    workspace.write_params(tiny=tiny, timid=timid, waiting={"train": {"seed": 1}})
    with pytest.raises(Paused):
        run_stages(workspace, TRAINING, ["window.passes=0.7"], "timid")
    run_stages(workspace, (), name="waiting")
    return workspace


@pytest.fixture
def fournee(workspace, monkeypatch, capsys):
    """Returns what a command prints, or its error if it `fails`."""
    monkeypatch.chdir(workspace.root)
    monkeypatch.setattr("fournee.tasks.logs.log_to_console", lambda: None)

    def run(line, fails=False):
        monkeypatch.setattr(sys, "argv", ["fournee", *shlex.split(line)])
        with pytest.raises(SystemExit) as ending:
            main()
        out, err = capsys.readouterr()
        assert bool(ending.value.code) == fails, err
        return err if fails else out

    return run


def test_the_doctor_clears_a_healthy_run_and_reads_an_unfinished_one(fournee):
    assert "is healthy" in fournee("doctor tiny")
    assert json.loads(fournee("doctor tiny --json")) is None
    said = fournee("doctor timid")
    assert "steps so far" in said
    assert "fournee run timid --set train.lr=" in said


def test_a_comparison_shows_what_differs_and_nothing_else(fournee, workspace):
    fournee("mark tiny baseline")
    table = json.loads(fournee("compare tiny timid --json"))
    assert table["tiny"]["settings"]["train.lr"] == 1e-2
    assert "train.steps" not in table["tiny"]["settings"]
    assert table["tiny"]["loss"] == workspace.read("outputs/tiny/metrics.json")["loss"]
    assert (table["tiny"]["mark"], table["timid"]["finished"]) == ("baseline", False)
    assert table["timid"]["dollars"] == pytest.approx(table["timid"]["seconds"])

    assert "Bits per byte" in fournee("compare tiny timid")
    assert (workspace.root / "outputs/compare.html").read_text().count("<svg") >= 3


def test_a_plan_on_paper_counts_local_data_as_tokenizing_does_and_writes_nothing(
    fournee, workspace
):
    before = set(workspace.root.rglob("*"))
    paper = json.loads(fournee("plan tiny --gpu l4 --json"))
    real = workspace.read("outputs/tiny/plan.json")
    assert (paper["measured"], paper["fits"]) == (False, True)
    assert paper["method"]["parameters"] == real["method"]["parameters"]
    assert (paper["tokens"], paper["passes"]) == pytest.approx(
        (real["tokens"], real["passes"]), rel=0.05
    )
    assert set(workspace.root.rglob("*")) == before


def test_a_stated_size_stands_in_for_remote_data(fournee):
    stated = "--set data.source=some/set --set 'data.size={rows: 9000, tokens_per_row: 50}'"
    assert "9,000 rows of 50 tokens" in fournee(f"plan tiny --gpu h100 --gpus 16 {stated}")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("doctor tini", "Did you mean tiny?"),
        ("doctor waiting", "no training to look at yet"),
        ("compare tiny tiny", "two or more"),
        ("compare tiny timid --page chats.jsonl/page.html", "another --page"),
        ("plan tiny --gpus 4", "add --gpu"),
        ("plan tiny --gpu h100 --gpus 17", "evenly"),
        ("plan tiny --gpu h100 --set train.precision=fp32", "train.precision=auto"),
        ("sweep tiny --vary train.lr=1,2 --name ../up", "'../up' cannot name"),
    ],
)
def test_a_mistake_gets_its_way_out(fournee, line, said):
    assert said in fournee(line, fails=True)


def test_a_comparison_names_a_winner_only_beyond_the_noise_and_shows_how_data_differs(
    fournee, workspace
):
    rows = (workspace.root / "chats.jsonl").read_text().splitlines()
    (workspace.root / "fewer.jsonl").write_text("\n".join(rows[:100]))
    tiny = {"train": {"steps": 40, "batch_size": 4, "lr": 1e-2}}
    twin, brief = {"data": {"source": "fewer.jsonl"}}, {"train": {"steps": 1, "lr": 1e-5}}
    workspace.write_params(tiny=tiny, twin=twin, brief=brief)
    for name in ("twin", "brief"):
        run_stages(workspace, (*TRAINING, "evaluate"), name=name)

    said = fournee("compare tiny twin")
    assert "No winner: tiny and twin cannot be told apart" in said
    assert re.search(r"About [\d,]+ rows would\s+settle", said)
    assert re.search(r"The train rows differ: \d+ are shared, \d+ are only in tiny", said)
    table = json.loads(fournee("compare brief tiny --json"))
    assert (table["brief"]["winner"], table["tiny"]["winner"]) == (False, True)
    assert table["tiny"]["against_first"]["exact_match"]["low"] > 0
    assert table["tiny"]["data_differences"] == []
