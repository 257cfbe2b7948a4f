import pytest

from fournee.tasks.config.launched import read_launched
from fournee.tasks.config.params import Params, load_experiment
from fournee.tasks.workspace.request import read_request, recorded
from fournee.training.errors import UserError
from tests.in_process import run
from tests.workspaces import Workspace, make_workspace

PRESETS = "presets:\n  quick: {extends: tiny, train: {steps: 2}}\n  bare: {model: {name: model}}\n"


@pytest.fixture
def root(tmp_path, tiny_model_folder, chats_file, monkeypatch):
    make_workspace(tmp_path, tiny_model_folder, chats_file)
    with (tmp_path / "params.yaml").open("a") as params:
        params.write(PRESETS)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def launch(root, name, *overrides, as_name=None):
    request = read_request(root, name, overrides, as_name)
    with recorded(request):
        return request.layout.name


def test_an_override_that_changes_the_weights_records_a_new_experiment(root):
    before = (root / "params.yaml").read_bytes()
    name = launch(root, "tiny", "train.lr=1e-4", "data.system_prompt=007", "window.hours=1")
    recorded_as = load_experiment(root, name)
    assert Params.read(root).names == ["tiny", name]
    assert (recorded_as.train.lr, recorded_as.data.system_prompt) == (1e-4, "007")
    assert recorded_as.window.hours is None
    assert (root / "params.yaml").read_bytes() == before


def test_the_same_change_gets_the_same_name_however_it_is_made(root):
    name = launch(root, "tiny", "train.lr=1e-4", "train.seed=1")
    assert launch(root, "tiny", "train.seed=1", "train.lr=0.0001", "hardware.devices=1") == name
    assert launch(root, launch(root, "tiny", "train.seed=1"), "train.lr=1e-4") == name
    assert launch(root, "tiny", "train.lr=2e-4", "train.seed=1") != name


@pytest.mark.parametrize(
    "override", ["push.repo=me/model", "generate.tests=[Salut]", "window.hours=1", "train.lr=0.01"]
)
def test_any_other_override_holds_for_one_launch_of_the_same_experiment(root, override):
    request = read_request(root, "tiny", [override])
    assert (request.layout.name, request.overrides, request.variant) == ("tiny", [override], None)


def test_data_that_a_stage_refuses_is_not_recorded(root):
    (root / "bad.jsonl").write_text('{"messages": [\n')
    with pytest.raises(UserError, match=r"bad\.jsonl"):
        run(Workspace(root), overrides=["data.source=bad.jsonl"], as_name="bad")
    assert read_launched(root).launched == {}


def test_a_preset_becomes_an_experiment_when_it_is_launched(root):
    assert Params.read(root).names == ["tiny"]
    assert launch(root, "quick") == "quick"
    assert Params.read(root).names == ["tiny", "quick"]
    assert load_experiment(root, "quick").train.steps == 2


def test_an_override_can_complete_a_preset(root):
    with pytest.raises(UserError, match="data is missing"):
        launch(root, "bare")
    assert launch(root, "bare", "data.source=chats.jsonl", as_name="mine") == "mine"
    assert Params.read(root).names == ["tiny", "mine"]


def test_a_name_replaces_its_earlier_record_but_never_the_users_experiment(root):
    for rate in (1, 2):
        launch(root, "tiny", f"train.lr={rate}", as_name="mine")
        assert load_experiment(root, "mine").train.lr == rate
    for taken in ("tiny", "quick"):
        with pytest.raises(UserError, match=f"already has {taken}"):
            launch(root, "tiny", "train.lr=3", as_name=taken)


def test_a_refused_experiment_is_not_recorded(root):
    before = (root / "launched.yaml").read_bytes()
    with pytest.raises(UserError):
        launch(root, "tiny", "data.source=absent.jsonl")
    with pytest.raises(UserError), recorded(read_request(root, "quick")):
        raise UserError("a later stage finds no usable row")
    assert (root / "launched.yaml").read_bytes() == before


def test_a_parent_is_linked_for_dvc_even_if_it_is_a_preset(root):
    launch(root, "tiny", "model.experiment=quick", as_name="child")
    assert read_launched(root).parents == {"child": "quick"}
    assert set(Params.read(root).names) == {"tiny", "child", "quick"}


def test_a_launched_experiment_whose_base_is_gone_says_how_to_forget_it(root):
    launch(root, "quick", "train.lr=1", as_name="mine")
    params = root / "params.yaml"
    params.write_text(params.read_text().replace("quick", "renamed"))
    with pytest.raises(UserError, match="fournee remove mine"):
        load_experiment(root, "mine")


def test_a_damaged_record_says_what_to_do(root):
    (root / "launched.yaml").write_text("<<<<<<< HEAD\nlaunched: [")
    with pytest.raises(UserError, match="Restore it from git, or delete it"):
        launch(root, "tiny")
