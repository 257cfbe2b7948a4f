"""Each guide, followed as it stands with the real commands."""

import csv
import json
from pathlib import Path

import pytest

from tests.reader import COPIES, User, tiny_hub
from tests.servable import needs_llama_cpp
from tests.tiny_vision import picture, save_tiny_vision_model
from tests.workspaces import shared_prefect_server

pytestmark = [pytest.mark.slow, pytest.mark.drill, pytest.mark.xdist_group("guides")]


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with tiny_hub(tmp_path_factory.mktemp("published")) as hub:
        yield hub


@pytest.fixture(scope="module")
def new_user(tmp_path_factory, hub):
    """The users share one Prefect server, to spare its start. test_manual.py's has none."""

    def make():
        user = User(tmp_path_factory.mktemp("home"), hub)
        user.environment["PREFECT_HOME"] = str(Path.home() / ".prefect")
        return user

    with shared_prefect_server():
        yield make


@pytest.fixture(scope="module")
def with_mine(new_user):
    user = new_user()
    user.follow("docs/guides/chats.md")
    return user


def output(user, path):
    return json.loads((user.folder / "outputs" / path).read_bytes())


def test_chats_lead_to_a_model_that_beats_its_base(with_mine):
    metrics = output(with_mine, "mine/metrics.json")
    assert metrics["loss"] < metrics["base_loss"] / 2
    assert (with_mine.folder / "outputs/mine/report.html").exists()


def test_pairs_lead_to_a_model_that_prefers_the_chosen_answers(with_mine):
    with_mine.follow("docs/guides/preferences.md")
    assert output(with_mine, "polite/metrics.json")["tasks"]["preference_accuracy"]["value"] > 0.5


@needs_llama_cpp
def test_a_served_model_answers(with_mine):
    answer = with_mine.follow("docs/guides/serve.md").splitlines()[-1]
    assert answer.strip() not in ("", "None")
    assert (with_mine.folder / "outputs/mine/export/Modelfile").exists()


def test_a_table_leads_to_labelled_rows(new_user):
    user = new_user()
    assert "The answers are 3 labels, so this is a classifier" in user.follow(
        "docs/guides/classify.md"
    )
    rows = list(csv.DictReader((user.folder / "answered.csv").read_text("utf-8-sig").splitlines()))
    assert len(rows) == COPIES
    assert {row["prediction"] for row in rows} <= {"billing", "delivery", "damage"}
    assert all(0 < float(row["confidence"]) <= 1 for row in rows)
    assert (user.folder / "outputs/tickets/suspects.csv").exists()


def test_pictures_lead_to_answers(new_user, hub, tmp_path):
    hub.host("HuggingFaceTB/SmolVLM-256M-Instruct", save_tiny_vision_model(tmp_path))
    user = new_user()
    (photos := user.home / "runs/photos").mkdir(parents=True)
    for kind, first in enumerate((1042, 2317, 3580)):
        for copy in range(COPIES):
            picture(3 * copy + kind).save(photos / f"{first + copy}.png")
    assert "[4 image tokens]" in user.follow("docs/guides/images.md")
    assert "without_images" in output(user, "loaves/metrics.json")["tasks"]["accuracy"]["baselines"]
    assert (user.folder / "answered.jsonl").read_text().count('"prediction"') == 3 * COPIES


def test_calls_are_learnt_scored_and_offered_to_a_server(new_user):
    user = new_user()
    assert "⟦<tool_call>" in user.follow("docs/guides/tools.md")
    assert "tool_call" in output(user, "caller/metrics.json")["tasks"]


def test_rewards_train_a_model_and_score_it(new_user):
    user = new_user()
    user.follow("docs/guides/rewards.md")
    assert len(output(user, "sums/metrics.json")["tasks"]) == 2
    assert any(step["grad_norm"] > 0 for step in output(user, "sums/history.json")["steps"])


def test_an_axolotl_file_leads_to_a_model(new_user):
    user = new_user()
    user.follow("docs/guides/migrate.md")
    assert output(user, "orders/model/config.json")["model_type"] == "llama"
    assert (user.folder / "params.yaml").read_text("utf-8").count("Lost") == 1  # none of Unsloth's
