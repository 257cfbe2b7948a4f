"""Earlier runs: they are listed, found again under a new name, and never dropped in silence."""

import shutil

import pytest

from fournee.flows.status import survey
from fournee.tasks.commands.history import result_lines
from fournee.tasks.runs.past_runs import read_run
from fournee.tasks.workspace.results.history import locate
from fournee.training.errors import UserError
from tests.in_process import QUICK, run, steps_trained
from tests.workspaces import merged

pytestmark = pytest.mark.slow


def rename(workspace, old, new):
    params = workspace.root / "params.yaml"
    params.write_text(params.read_text().replace(old, new))


def test_a_real_change_is_named_and_the_earlier_result_stays_at_hand(trained, caplog):
    metrics = trained.layout().metrics.read_bytes()
    trained.write_params(tiny=merged(QUICK, {"train": {"lr": 0.003}}))
    with (trained.root / "model/config.json").open("a") as config:
        config.write("\n")
    run(trained, until="train")
    changes = ["train.lr changed from 0.01 to 0.003", "the content of model changed"]
    notice = f"without its 3 earlier steps, because {', and '.join(changes)}."
    assert caplog.text.count(notice) == 1
    assert len(list(trained.layout().checkpoints.glob("*/step-3"))) == 2

    first, second = result_lines(trained.root, "tiny")
    assert (first.name, first.current, first.steps, first.changes) == ("tiny@1", False, 3, [])
    assert (second.name, second.current, second.changes) == ("tiny@2", True, changes)
    assert first.loss > 0
    assert second.loss is None  # metrics.json is still the first model's
    assert locate(trained.root, "tiny@1").metrics.read_bytes() == metrics
    assert read_run(trained.root, "tiny@1").settings.train.lr == 0.01
    with pytest.raises(UserError, match="lists tiny@1, tiny@2"):
        locate(trained.root, "tiny@3")


def test_status_knows_a_renamed_experiment_before_it_runs(trained):
    trained.write_params(tiny=QUICK, other={"train": {"lr": 0.003}})
    rename(trained, "tiny", "small")
    found = survey(trained.root, ["small", "other"])
    assert [one.renamed_from for one in found] == ["tiny", None]


@pytest.mark.parametrize("keeps_checkpoints", [True, False])
def test_a_renamed_experiment_is_not_trained_again(trained, keeps_checkpoints):
    weights = trained.weights()
    if not keeps_checkpoints:
        shutil.rmtree(trained.layout().checkpoints)
    rename(trained, "tiny:", "small:")
    (trained.root / "model/README.md").write_text("Edited as well.")
    run(trained, "small", until="train")
    assert (trained.weights("small"), steps_trained(trained)) == (weights, [])
    assert len(list(trained.layout("small").checkpoints.glob("*/step-3"))) == keeps_checkpoints
