import pytest

from fournee.tasks.evaluation.validation_metric import validation_metric
from fournee.training.errors import UserError
from tests.finished import TRAINING, finished_workspace, run_stages

pytestmark = pytest.mark.slow


def test_a_metric_chooses_the_export_even_against_the_loss(tmp_path_factory):
    workspace = finished_workspace(tmp_path_factory)
    (workspace.root / "mine.py").write_text(
        "from itertools import count\ncalls = count()\nearly = lambda answer, row: -next(calls)"
    )
    train = {"steps": 6, "best_by": "mine.py:early"}
    # With a callback, the dry run's steps are not kept, so one process scores every validation.
    train["callbacks"] = ["fournee.training.callbacks:Callback"]
    workspace.write_params(tiny={"train": train, "validation": {"every": 3}})
    job = run_stages(workspace, TRAINING)
    validations = workspace.read("outputs/tiny/history.json")["validations"]
    assert validations[2]["loss"] < validations[1]["loss"]
    assert validations[2]["figures"]["metric"] < validations[1]["figures"]["metric"]
    assert workspace.read("outputs/tiny/train.json")["exported_step"] == 3
    with pytest.raises(UserError, match="a sharded model cannot"):
        validation_metric(job, sharded=True)
