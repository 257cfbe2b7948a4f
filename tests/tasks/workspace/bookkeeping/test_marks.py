import pytest
import yaml

from fournee.tasks.config.launched import Variant, editing_launched
from fournee.tasks.config.params import load_experiment
from fournee.tasks.workspace.bookkeeping.marks import as_preset, mark_of, set_mark
from fournee.training.errors import UserError
from tests.workspaces import make_workspace


@pytest.fixture
def workspace(tmp_path, tiny_model_folder, chats_file, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_workspace(tmp_path, tiny_model_folder, chats_file)


def test_a_mark_stays_with_its_run_and_lapses_when_the_settings_make_another(workspace):
    layout = workspace.job().layout
    set_mark(layout, "stable")
    assert mark_of(workspace.job(overrides=["tracking.every=3"]).layout) == "stable"
    assert mark_of(workspace.job(overrides=["train.lr=0.5"]).layout) is None
    set_mark(workspace.job().layout, "none")
    assert mark_of(layout) is None


def test_a_misspelt_mark_and_a_damaged_file_are_refused(workspace):
    layout = workspace.job().layout
    with pytest.raises(UserError, match="Did you mean baseline"):
        set_mark(layout, "basline")
    (workspace.root / "marks.json").write_text("<<<<<<< HEAD")
    with pytest.raises(UserError, match="damaged"):
        set_mark(layout, "stable")
    assert (workspace.root / "marks.json").read_text() == "<<<<<<< HEAD"


@pytest.mark.parametrize(
    "overrides",
    [
        ["train.lr=3e-4", "validation.every=never"],
        ["train.passes=2", "data.system_prompt=no"],
        ["model.lora={}", "data.date=2025-03-04"],
        ["model.lora.rank=4", "train.betas=[0.8, 0.9]", "train.lr=null"],
        ["model={depth: 2, config: {hidden_act: gelu}}"],
    ],
)
def test_a_printed_preset_gives_the_settings_of_its_run(workspace, overrides):
    with editing_launched(workspace.root) as launched:
        launched.launched["trial"] = Variant(extends="tiny", overrides=overrides)
    text = as_preset(workspace.root, "trial", "kept")
    with (workspace.root / "params.yaml").open("a") as params:
        params.write(text)

    assert yaml.safe_load(text)["presets"]["kept"]["extends"] == "tiny"
    assert "checkpoint" not in text
    assert load_experiment(workspace.root, "kept") == load_experiment(workspace.root, "trial")
