import json

import pytest

from fournee.flows.rounds import next_round, run_rounds
from fournee.training.errors import UserError
from fournee.training.evaluation.generation.results import Generations
from tests.finished import finished_workspace, run_stages
from tests.hub_server import running_hub
from tests.tiny import WORDS
from tests.workspaces import make_workspace

pytestmark = pytest.mark.slow


ROUNDS = {"scorer": "score.py:reward", "prompts": "prompts.jsonl", "count": 1, "candidates": 4}


def write_task(root, body):
    rows = (json.dumps({"prompt": f"Répète {number}"}) for number in range(200, 248))
    (root / "prompts.jsonl").write_text("\n".join(rows))
    (root / "score.py").write_text(f"def reward(answer, row):\n    return {body}\n")


def test_a_round_raises_the_reward_and_only_the_last_model_is_published(
    tmp_path, tiny_model_folder, prefect_server
):
    rows = ({"prompt": f"Répète {n}", "completion": WORDS[n % 3]} for n in range(90))
    (tmp_path / "words.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {
        "train": {"steps": 40, "batch_size": 8},
        "rounds": ROUNDS | {"min_reward": 1, "max_new_tokens": 8, "lr": 3e-3, "batch_size": 4},
        "push": {"repo": "baker/loaf"},
    }
    workspace = make_workspace(
        tmp_path / "work", tiny_model_folder, tmp_path / "words.jsonl", tiny=settings
    )
    write_task(workspace.root, "answer == 'pain'")
    with running_hub() as hub:
        workspace.env = hub.environment()
        printed = workspace.fournee("rounds", "tiny").stdout
        with workspace.counting_stages("tiny-round-1") as ran:
            assert workspace.fournee("rounds", "tiny").stdout == printed
    before, after = Generations.read(workspace.layout("tiny-round-1").generations).rounds
    assert after.mean_reward > before.mean_reward + 0.2
    assert f"{after.mean_reward:.4f}" in printed and ran == []
    repo = hub.repos["baker/loaf"]
    assert len(repo.commits) == 1
    assert repo.files["model.safetensors"] == workspace.weights("tiny-round-1")


def test_rounds_need_their_settings_and_something_to_train_on(tmp_path_factory, monkeypatch):
    workspace = finished_workspace(tmp_path_factory)
    monkeypatch.chdir(workspace.root)
    with pytest.raises(UserError, match="tiny has no rounds"):
        run_rounds("tiny")
    write_task(workspace.root, "None")
    job = run_stages(workspace, ["generate", "report"], [f"rounds={json.dumps(ROUNDS)}"])
    with pytest.raises(UserError, match="0 of its 192 answers were valid"):
        next_round(job.settings, job.settings.rounds, job.layout)
