import os
import shutil
from dataclasses import replace

import pytest

from fournee.tasks.config.launched import read_launched
from fournee.tasks.config.params import Params
from fournee.tasks.stages import download, tokenize
from fournee.tasks.stages import settings as settings_stage
from fournee.tasks.workspace.inputs import contents, hashing
from fournee.tasks.workspace.resolved import Identity, fingerprint, load_job
from fournee.tasks.workspace.results.outputs import Outputs
from fournee.tasks.workspace.table import STAGES
from fournee.training.data.store import TokenStore
from fournee.training.errors import UserError
from fournee.training.network import hub
from tests.workspaces import make_workspace


@pytest.fixture
def workspace(tmp_path, tiny_model_folder, chats_file, monkeypatch):
    workspace = make_workspace(tmp_path / "here", tiny_model_folder, chats_file)
    monkeypatch.chdir(workspace.root)
    workspace.job()
    return workspace


def stale(workspace, *overrides):
    params = Params.read(workspace.root)
    resolution = settings_stage.resolve(workspace.root, params, "tiny", list(overrides))
    return set(resolution.changed_stages(workspace.layout()))


@pytest.mark.parametrize(
    ("override", "stages"),
    [
        ("train.lr=0.5", {"train"}),
        ("data.max_length=32", {"tokenize"}),
        ("data.split_seed=1", {"download"}),
        ("generate.tests=[Bonjour]", {"generate"}),
        ("cost.per_hour=2", {"dry_run"}),
        ("hardware.devices=2", {"dry_run"}),
        ("hardware.workers=4", set()),
        ("tracking.every=1", set()),
        ("window.hours=1", set()),
        ("train.seed=42", set()),
        ("data.source=./chats.jsonl", set()),
    ],
)
def test_a_setting_reaches_only_the_stages_that_it_can_change(workspace, override, stages):
    assert stale(workspace, override) == stages


def test_data_counts_by_its_content(workspace):
    chats = workspace.root / "chats.jsonl"
    chats.touch()
    (workspace.root / "moved").mkdir()
    shutil.copyfile(chats, "moved/chats.jsonl")
    assert stale(workspace) == stale(workspace, f"data.source={workspace.root}/moved/chats.jsonl")
    assert stale(workspace) == set()
    chats.write_bytes(chats.read_bytes().replace(b"Voici", b"Voila"))
    assert stale(workspace) == {"download"}


def test_new_weights_retrain_and_a_new_template_retokenizes(workspace):
    with (workspace.root / "model/model.safetensors").open("ab") as weights:
        weights.write(b" ")
    assert stale(workspace) == {"train"}
    (workspace.root / "model/chat_template.jinja").write_text("{{ messages }}")
    assert stale(workspace) == {"tokenize", "train"}


def test_a_file_is_hashed_again_only_if_it_may_have_changed(workspace, monkeypatch):
    monkeypatch.setattr(hashing, "_SETTLED_SECONDS", 0)
    chats, hashed, real = workspace.root / "chats.jsonl", [], hashing._hash
    first = contents.Contents(workspace.root).digest("chats.jsonl")
    monkeypatch.setattr(hashing, "_hash", lambda *given: hashed.append(1) or real(*given))
    assert contents.Contents(workspace.root).digest("chats.jsonl") == first
    assert not hashed
    before = chats.stat()
    chats.write_bytes(chats.read_bytes().replace(b"Voici", b"Voila"))
    os.utime(chats, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert contents.Contents(workspace.root).digest("chats.jsonl") != first


def test_a_new_version_of_a_stage_makes_only_that_stage_stale(workspace, monkeypatch):
    monkeypatch.setitem(STAGES, "evaluate", replace(STAGES["evaluate"], version=99))
    assert stale(workspace) == {"evaluate"}


def test_an_identity_covers_earlier_stages_and_not_the_name(workspace):
    workspace.write_params(twin={}, faster={"train": {"lr": 1}}, other={"data": {"split_seed": 1}})
    names = ("tiny", "twin", "faster", "other")
    layouts = [workspace.job(name).layout for name in names]
    tokens, runs = [Outputs(one).key("tokenize") for one in layouts], [*map(fingerprint, layouts)]
    assert tokens[0] == tokens[1] == tokens[2] != tokens[3]
    assert runs[0] == runs[1]
    assert len(set(runs)) == 3


def test_a_hub_model_keeps_the_commit_of_its_first_use(workspace, monkeypatch):
    commits = iter(["123e45" + "0" * 34, "b" * 40])
    monkeypatch.setattr(hub, "pin", lambda *_: next(commits))
    workspace.write_params(tiny={"model": {"name": "org/model"}})
    for _ in range(2):
        settings_stage.run(workspace.layout())
        assert load_job(workspace.root, "tiny").settings.model.revision == "123e45" + "0" * 34
    assert list(read_launched(workspace.root).pins) == ["model org/model@main"]


def test_a_teacher_keeps_its_commit_and_only_one_that_is_asked_for_names_the_run(
    workspace, monkeypatch
):
    commits = iter(["a" * 40, "b" * 40])
    monkeypatch.setattr(hub, "pin", lambda *_: next(commits))

    def settled(**train):
        workspace.write_params(tiny={"train": {"teacher": "org/large", **train}})
        settings_stage.run(layout := workspace.layout())
        in_use = load_job(workspace.root, "tiny").settings.train.teacher_model.revision
        named_by = Identity.read(layout.identity("train")).settings["train"]
        return in_use, named_by.get("teacher_revision")

    assert settled() == settled() == ("a" * 40, None)
    assert settled(teacher_revision="v2") == ("b" * 40, "b" * 40)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "train.teacher=./modle",
            "train.teacher: the folder modle does not exist. Did you mean model?",
        ),
        ("train={teacher: model, teacher_revision: v2}", "train.teacher_revision is for the Hub"),
        ("train.teacher_revision=v2", "teacher_revision needs a teacher"),
        ("data.source=chat.jsonl", "chat.jsonl does not exist. Did you mean chats.jsonl?"),
        ("data.source=*.csv", "No file matches *.csv"),
        ("data.source=.", "holds the workspace"),
        ("data.source=https://example.invalid/a.csv", "is a URL"),
        ("model.name=~no-such-user/model", "does not exist"),
        ("generate.file=tests.jsonl", "generate: tests.jsonl does not exist"),
        ("model.name=./modle", "the folder modle does not exist. Did you mean model?"),
        ("model.name=examples", "has no config.json"),
        ("model.name=model/config.json", "is a file"),
        ("model.revision=main", "is a folder"),
        ("model.family=lama", "Did you mean llama?"),
    ],
)
def test_a_missing_file_is_refused_before_any_work(workspace, override, message):
    with pytest.raises(UserError) as caught:
        stale(workspace, override)
    assert message in str(caught.value)


def test_a_folder_without_weights_serves_only_a_model_from_scratch(workspace):
    (workspace.root / "model/model.safetensors").unlink()
    with pytest.raises(UserError, match="holds no weights"):
        stale(workspace)
    assert "train" in stale(workspace, "model.weights=random")


def test_a_child_starts_from_its_parents_export(workspace):
    workspace.write_params(child={"model": {"experiment": "tiny"}})
    job = workspace.job("child")
    assert (job.parent, job.settings.model.name) == ("tiny", "outputs/tiny/model")


@pytest.mark.parametrize(
    ("parent", "message"), [("tini", "Did you mean tiny"), ("second", "which is a cycle")]
)
def test_a_parent_that_cannot_be_built_is_refused(workspace, parent, message):
    workspace.write_params(
        first={"model": {"experiment": parent}}, second={"model": {"experiment": "first"}}
    )
    with pytest.raises(UserError, match=message):
        workspace.job("first")


def test_later_stages_see_the_length_that_the_data_turned_out_to_need(workspace):
    workspace.write_params(tiny={"data": {"max_length": None}})
    job = workspace.job()
    download.run(job)
    tokenize.run(job)
    length = TokenStore(job.layout.tokens / "train").max_length
    assert load_job(workspace.root, "tiny").settings.data.max_length == length != 2048
    assert stale(workspace) == set()
