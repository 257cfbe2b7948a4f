import hashlib
import json
import math
import os

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from safetensors.torch import load, save_file

from fournee.training.errors import GateError, TransientError, UserError
from fournee.training.publishing.access import check_push_access
from fournee.training.settings.push import PushSettings
from tests.finished import RESULTS, finished_workspace, run_stages
from tests.hub_server import READER, WRITER, Repo
from tests.tiny import tiny_model

pytestmark = pytest.mark.slow


REPO = "baker/loaf"
PUSH = f"push.repo={REPO}"


@pytest.fixture
def workspace(tmp_path_factory):
    return finished_workspace(tmp_path_factory)


def push(workspace, *overrides):
    run_stages(workspace, ["report", "push"], overrides)
    return workspace.read("outputs/tiny/push.json")


def test_without_a_repo_the_hub_hears_nothing(hub, workspace):
    check_push_access(PushSettings())
    assert push(workspace)["pushed"] is False
    assert hub.requests == []


def test_the_export_arrives_whole_and_private_in_one_commit(hub, workspace):
    receipt = push(workspace, PUSH)
    repo = hub.repos[REPO]
    export = {path.name: path.read_bytes() for path in workspace.layout().model.iterdir()}
    assert repo.files == export | {"README.md": repo.files["README.md"]}
    assert repo.private and len(repo.commits) == 1 and receipt["commit"] == repo.head
    for content in repo.files.values():
        assert str(workspace.root.parent).encode() not in content


def test_the_card_has_data_settings_results_and_lineage_and_keeps_text_as_text(hub, workspace):
    folder = (workspace.root / "model").rename(workspace.root / f"``` <img src x> {WRITER}")
    overrides = [f"model.name={json.dumps(str(folder))}"]
    push(workspace, PUSH, "push.license=apache-2.0", *overrides)
    card = ModelCard(hub.repos[REPO].files["README.md"].decode())
    assert (card.data.license, card.data.library_name) == ("apache-2.0", "transformers")
    base_loss = workspace.read("outputs/tiny/metrics.json")["base_loss"]
    checksum = hashlib.sha256(workspace.weights()).hexdigest()
    for part in ("chats.jsonl", "train.lr: 0.01", f"{base_loss:.4g}", checksum):
        assert part in card.text
    assert WRITER not in card.content and str(workspace.root) not in card.content
    html = MarkdownIt().render(card.text)
    assert "<img" not in html and html.count("<h1>") == 1


def test_a_failed_gate_is_named_as_in_the_report_and_nothing_is_sent(hub, workspace):
    with pytest.raises(GateError, match=r"max_loss: held-out loss is .* at most 1e-09"):
        run_stages(workspace, ["report", "push"], [PUSH, "gates.max_loss=1e-9"])
    assert hub.requests == [] and not workspace.layout().receipt.exists()
    report = workspace.layout().report.read_text(encoding="utf-8")
    assert "Held back" in report and "at most 1e-09" in report


def test_a_failed_generation_test_stops_a_push_but_not_a_run_with_no_repo(hub, workspace):
    failing = "generate.tests=[{prompt: sel, exact: no}]"
    run_stages(workspace, ["generate"], [failing])
    assert push(workspace, failing)["pushed"] is False
    with pytest.raises(GateError, match="min_tests: 0 of 1"):
        push(workspace, failing, PUSH)


def test_the_results_of_one_model_never_open_the_gates_to_another(hub, workspace):
    tiny_model().save_pretrained(workspace.layout().model)
    with pytest.raises(GateError, match="changed since it was tested"):
        push(workspace, PUSH)
    run_stages(workspace, ["evaluate"])
    with pytest.raises(GateError, match="changed since it was tested"):
        push(workspace, PUSH, "gates={beats_base: false, beats_commonest: false}")
    assert hub.requests == []


@pytest.mark.parametrize("damage", [math.nan, 30.0], ids=["not finite", "scrambled"])
def test_the_default_gates_stop_a_model_whose_weights_are_broken(hub, workspace, damage):
    file = workspace.layout().model / "model.safetensors"
    weights = load(file.read_bytes())
    weights["lm_head.weight"] = weights["lm_head.weight"].roll(1, 0) * damage
    save_file(weights, file, metadata={"format": "pt"})
    with pytest.raises(GateError, match=r"(?s)beats_base: .*\n  min_tests: 0 of 6"):
        run_stages(workspace, [*RESULTS, "push"], [PUSH])
    assert hub.requests == []
    assert "Held back" in workspace.layout().report.read_text(encoding="utf-8")


def test_gates_that_could_never_pass_are_refused_before_training(hub, workspace):
    nothing_held_out = ["data.test_size=0", "data.validation_size=0"]
    run_stages(workspace, ["download", "tokenizer", "tokenize"], nothing_held_out)
    with pytest.raises(UserError, match="beats_base needs held-out rows"):
        run_stages(workspace, ["dry_run"], [*nothing_held_out, PUSH])


def test_a_new_push_takes_away_old_weights_and_leaves_other_files(hub, workspace):
    old = ["adapter_config.json", "model-00001-of-00002.safetensors", "notes.md", "model/a.txt"]
    hub.repos[REPO] = Repo(private=True, files=dict.fromkeys(old, b"old"))
    push(workspace, PUSH)
    assert [name for name in old if name in hub.repos[REPO].files] == old[2:]


def test_a_public_repository_gets_a_model_only_when_the_user_says_so(hub, workspace):
    hub.repos[REPO] = Repo(private=False)
    with pytest.raises(UserError, match="exists and is public"):
        push(workspace, PUSH)
    assert not hub.repos[REPO].files
    push(workspace, "push={repo: baker/open, private: false}")
    assert not hub.repos["baker/open"].private


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("token", "message"), [(READER, "403"), ("hf_wrong", "401|token"), ("", "no Hub token")]
)
def test_a_token_that_cannot_write_is_refused_early(hub, monkeypatch, token, message, exists):
    if exists:
        hub.repos[REPO] = Repo(private=True)
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(UserError, match=message) as refusal:
        check_push_access(PushSettings(repo=REPO))
    assert not token or token not in str(refusal.value)


def test_an_outage_is_a_fault_to_try_again_and_leaves_no_receipt(hub, workspace):
    hub.commit_status = 503
    with pytest.raises(TransientError, match="503"):
        push(workspace, PUSH)
    assert not workspace.layout().receipt.exists() and not hub.repos[REPO].files
    hub.commit_status = 200
    assert push(workspace, PUSH)["pushed"]
    assert sum(request.startswith("PUT") for request in hub.requests) == 1


def test_an_error_page_in_place_of_the_verdict_on_the_card_is_tried_again(hub, workspace):
    hub.outages["POST /api/validate-yaml"] = 3
    with pytest.raises(TransientError, match="error page"):
        push(workspace, PUSH)
    hub.outages["POST /api/validate-yaml"] = 2
    assert push(workspace, PUSH)["pushed"] and len(hub.repos[REPO].commits) == 1


@pytest.mark.parametrize("stage", ["dry_run", "train", "push"])
def test_a_licence_that_the_hub_refuses_is_found_before_training(hub, workspace, stage):
    with pytest.raises(UserError, match=r"does not take apache2 as push\.license"):
        run_stages(workspace, [stage], [PUSH, "push.license=apache2"])


@pytest.mark.parametrize("stage", ["dry_run", "train"])
def test_a_compute_node_does_not_ask_the_hub(hub, workspace, monkeypatch, stage):
    launched = []
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr(f"fournee.tasks.stages.{stage}.launch", lambda *_: launched.append(stage))
    run_stages(workspace, [stage], [PUSH, "push.license=mit"])
    assert launched and hub.requests == []


def test_weights_changed_in_place_are_found_whatever_their_times_say(hub, workspace, monkeypatch):
    monkeypatch.setattr("fournee.tasks.workspace.inputs.hashing._stamp", lambda path: "unchanged")
    monkeypatch.setattr("fournee.tasks.workspace.inputs.hashing._SETTLED_SECONDS", -1)
    run_stages(workspace, ["evaluate"])
    with (workspace.layout().model / "model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"oops")
    with pytest.raises(GateError, match="changed since it was tested"):
        push(workspace, PUSH)
    assert hub.requests == []


def test_a_secret_that_markdown_would_escape_stays_out_of_the_card(hub, workspace, monkeypatch):
    monkeypatch.setenv("OVEN_PASSWORD", "sel&levain")
    (workspace.root / "model").rename(workspace.root / "sel&levain")
    push(workspace, PUSH, "model.name=sel&levain")
    assert b"levain" not in hub.repos[REPO].files["README.md"]


@pytest.mark.parametrize("stage", ["dry_run", "push"])
def test_a_token_pasted_with_curly_quotes_is_named_and_never_sent(
    hub, workspace, monkeypatch, stage
):
    monkeypatch.setenv("HF_TOKEN", f"“{WRITER}”")
    with pytest.raises(UserError, match="HF_TOKEN holds quotes") as refusal:
        run_stages(workspace, [stage], [PUSH])
    assert hub.requests == [] and WRITER not in str(refusal.value)
