import pytest

from fournee.tasks.workspace.removal import plan_removal, remove
from fournee.training.errors import UserError
from tests.in_process import QUICK, run

pytestmark = pytest.mark.slow


def test_remove_keeps_what_a_link_leads_to_and_a_users_file(trained, tmp_path, caplog):
    layout, disk = trained.layout(), tmp_path / "disk"
    layout.checkpoints.rename(disk)
    layout.checkpoints.symlink_to(disk)
    (disk / "thesis.txt").write_text("mine")
    (layout.model / "notes.txt").write_text("mine")
    before = sorted(disk.rglob("*"))
    remove(plan_removal(trained.root, "tiny"))
    assert sorted(disk.rglob("*")) == before
    assert f"The files in {disk} are kept" in caplog.text
    assert not layout.checkpoints.is_symlink()
    assert not layout.outputs.exists()
    assert (layout.aside / "model/notes.txt").exists()


def test_remove_frees_only_what_no_other_experiment_needs(trained):
    def files():
        return {*trained.root.glob(".dvc/cache/files/*/*/*"), *layout.shared_data.glob("*/")}

    layout = trained.layout("a")
    before = files()
    run(trained, overrides=["data.max_length=32"], as_name="a", until="tokenize")
    assert files() > before
    assert remove(plan_removal(trained.root, "a")) > 0
    assert files() == before
    assert not layout.prepared.exists()
    assert "@a:" not in (trained.root / "dvc.lock").read_text()
    assert run(trained) == []


def test_a_parent_is_not_removed(trained):
    trained.write_params(tiny=QUICK, child={"model": {"experiment": "tiny"}})
    with pytest.raises(UserError, match="needed by child"):
        plan_removal(trained.root, "tiny")
