import logging
import tarfile
from pathlib import Path

import pytest
import yaml

from fournee.tasks.workspace.migrations.pipeline_files import pipeline, upgrade_pipeline_files
from fournee.tasks.workspace.root import create_workspace, enter_workspace
from fournee.tasks.workspace.table import EACH, STAGES, Stage
from fournee.training.errors import UserError

RELEASED = Path(__file__).parents[3] / "release/stored/0.1/finished.tar.xz"
OWN_STAGE = """\
  # My own.
  measure:
    cmd: python measure.py
    deps: [outputs/tiny/model]
"""


@pytest.fixture
def root(tmp_path, caplog, monkeypatch):
    """The pipeline files that the release wrote."""
    caplog.set_level(logging.INFO)
    monkeypatch.chdir(tmp_path)
    with tarfile.open(RELEASED) as archive:
        names = ("params.yaml", "dvc.yaml", "prefect.yaml", ".dvc/config", ".dvc/stage.sh")
        archive.extraction_filter = getattr(tarfile, "tar_filter", None)  # new in Python 3.11.4
        archive.extractall(tmp_path, [archive.getmember(name) for name in names])
    return tmp_path


def read(path):
    return yaml.safe_load(path.read_bytes())


def edit(path, old, new):
    assert old in path.read_text("utf-8")
    path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")


def test_a_new_entry_of_the_table_reaches_a_released_workspace_and_edits_stay(
    root, monkeypatch, caplog
):
    path = root / "dvc.yaml"
    edit(path, "  download:\n", OWN_STAGE + "  download:\n")
    edit(path, "exec sh .dvc/stage.sh train", "exec nice sh .dvc/stage.sh train")
    edit(path, "- outputs/${key}/history.json\n      metrics:", "- notes.md\n      metrics:")
    edit(path, "train.json\n\n", "train.json\n        - outputs/${key}/history.json\n\n")
    edit(root / "prefect.yaml", "0 22 * * *", "0 3 * * *")
    before, deployments = read(path)["stages"], read(root / "prefect.yaml")["deployments"]
    monkeypatch.setitem(STAGES, "sign", Stage(1, deps=(EACH.model,), outs=(EACH.outputs / "sig",)))
    monkeypatch.setitem(STAGES, "push", Stage(1, deps=(EACH.outputs / "sig",)))

    enter_workspace()

    after = read(path)["stages"]
    assert "results/train.json" in str(after["train"]["do"]["outs"].pop())
    assert [after[key] for key in ("measure", "train")] == [before["measure"], before["train"]]
    assert "# My own." in path.read_text("utf-8")
    assert after["sign"] == pipeline()["stages"]["sign"]
    assert "outputs/${key}/sig" in after["push"]["do"]["deps"]
    assert "${key}" not in after["settings"]["do"]["cmd"]
    assert read(root / "prefect.yaml")["deployments"] == deployments
    assert "find_workspace" in str(read(root / "prefect.yaml")["pull"])
    for said in ("added sign to stages", "sig to the deps of push", "added pull"):
        assert said in caplog.text


def test_what_a_user_deletes_after_an_upgrade_stays_deleted(root, caplog):
    upgrade_pipeline_files(root)
    edit(root / "dvc.yaml", "        - outputs/${key}/plan.json\n", "")
    edited = (root / "dvc.yaml").read_bytes()
    caplog.clear()
    upgrade_pipeline_files(root)
    assert ((root / "dvc.yaml").read_bytes(), caplog.text) == (edited, "")


def test_a_new_workspace_needs_no_upgrade(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    create_workspace(tmp_path)
    assert read(tmp_path / "dvc.yaml") == pipeline()
    assert caplog.text == ""


def test_a_broken_pipeline_file_is_named_and_left_as_it_is(root):
    (root / "dvc.yaml").write_text("stages: [")
    with pytest.raises(UserError, match=r"dvc\.yaml is not valid YAML"):
        upgrade_pipeline_files(root)
    assert (root / "dvc.yaml").read_text() == "stages: ["
