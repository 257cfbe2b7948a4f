"""A stage uses exactly the bytes that its identity names."""

from types import SimpleNamespace

import pytest

from fournee.tasks import runner
from fournee.tasks.stages import origin
from fournee.tasks.workspace.inputs.watching import unchanged_inputs
from fournee.training.errors import TransientError, UserError
from tests.workspaces import make_workspace

SETTINGS = {"generate": {"file": "tests.jsonl"}, "data": {"template": "chat.jinja"}}
READERS = [
    ("tests.jsonl", "generate"),
    ("chat.jinja", "tokenize"),
    ("chats.jsonl", "download"),
    ("model/config.json", "dry_run"),
    ("model/model.safetensors", "evaluate"),
]


@pytest.fixture
def workspace(tmp_path, tiny_model_folder, chats_file, monkeypatch):
    workspace = make_workspace(tmp_path, tiny_model_folder, chats_file, tiny=SETTINGS)
    (tmp_path / "tests.jsonl").write_text('{"prompt": "Salut", "exact": "strict"}\n')
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    monkeypatch.chdir(tmp_path)
    workspace.job()
    return workspace


@pytest.fixture
def run(workspace):
    def run_as(stage, work, name="tiny"):
        module = SimpleNamespace(run=lambda job: work())
        runner.run_stage(stage, workspace.layout(name), lambda _: module)

    return run_as


@pytest.mark.parametrize(("name", "stage"), READERS)
def test_a_file_that_was_edited_since_the_run_began_is_not_read(workspace, run, name, stage):
    path, ran = workspace.root / name, []
    original = path.read_bytes()
    path.write_bytes(original + b" ")
    with pytest.raises(UserError, match=f"{name.split('/')[0]} changed during the run"):
        run(stage, lambda: ran.append("edited"))
    path.write_bytes(original)
    run(stage, lambda: ran.append("restored"))
    assert ran == ["restored"]


def test_an_edit_inside_the_stage_voids_it_even_if_it_is_undone(workspace, run):
    path = workspace.root / "tests.jsonl"
    strict = path.read_bytes()
    with pytest.raises(TransientError, match="was written to"):
        run("generate", lambda: (path.write_text("loose"), path.write_bytes(strict)))
    with pytest.raises(UserError, match="changed during the run"):
        run("generate", lambda: path.write_text("loose"))


def test_files_that_a_stage_does_not_read_may_change(workspace, run):
    edited = [workspace.root / name for name in ("tests.jsonl", "chats.jsonl", "model/README.md")]
    run("train", lambda: [path.write_text("new") for path in edited])
    assert all(path.read_text() == "new" for path in edited)


def test_half_done_work_on_an_edited_file_is_undone(workspace):
    undone = []
    with (
        pytest.raises(KeyboardInterrupt),
        unchanged_inputs(workspace.layout(), "download", lambda: undone.append(True)),
    ):
        (workspace.root / "chats.jsonl").write_text("other")
        raise KeyboardInterrupt
    assert undone


def test_a_parents_export_counts_as_an_input(workspace, run):
    workspace.write_params(child={"model": {"experiment": "tiny"}})
    weights = workspace.layout().model / "model.safetensors"
    weights.parent.mkdir(parents=True)
    weights.write_text("first")
    origin.run(workspace.job("child").layout)
    weights.write_text("trained again")
    with pytest.raises(UserError, match="outputs/tiny/model changed"):
        run("train", lambda: None, "child")
