"""The README and a Prefect deployment, typed as they stand by a user with nothing set up."""

import os
import time

import pytest
import yaml

from fournee.flows.sign_in import Login
from tests.doc_pages import blocks
from tests.reader import User, commands, tiny_hub
from tests.workspaces import ask, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.drill, pytest.mark.xdist_group("manual")]


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    """One who has followed the README, and so has a workspace with the experiment `mine`."""
    with tiny_hub(tmp_path_factory.mktemp("published")) as hub:
        user = User(tmp_path_factory.mktemp("home"), hub)
        user.follow("README.md")
        yield user


def test_the_readme_leads_to_a_model_and_its_report(user):
    assert (user.folder / "outputs/mine/model/model.safetensors").exists()
    assert (user.folder / "outputs/mine/report.html").exists()


def test_a_deployment_is_run_from_another_terminal_with_nothing_exported(user):
    path = user.folder / "params.yaml"
    params = yaml.safe_load(path.read_text("utf-8"))
    small = {  # of a size for a CPU, and still that preset's model
        "model": {"name": "HuggingFaceTB/SmolLM3-3B"},
        "data": {"source": "examples/demo/orders.jsonl"},
        "train": {"steps": 2},
    }
    params["presets"] = {"large-batch": small}
    path.write_text(yaml.safe_dump(params), "utf-8")
    up, *deployments = commands(blocks("docs/unattended.md", "sh")[0])
    with user.leaves_running(up, "deployment run") as said:
        login = Login.read(user.folder)
        assert login.password not in said  # this is no terminal, so it may be somebody's log
        assert "prefect.toml" not in user.types("git status --short")
        for number, command in enumerate(deployments, start=1):
            user.types(command)
            runs = wait_until(lambda number=number: ended(login, number), 900)
            assert {run["state_name"] for run in runs} == {"Completed"}, runs
        registered = {one["name"]: one for one in ask(login, "deployments/filter")}
        assert set(registered) == {"demo", "large-batch", "multi-pass", "run"}
        assert [night["active"] for night in registered["multi-pass"]["schedules"]] == [False]
    assert not os.path.lexists(user.folder / "prefect.toml")
    for name in ("large-batch", "mine"):
        assert (user.folder / "outputs" / name / "push.json").exists()


def ended(login, count):
    time.sleep(1)
    runs = [run for run in ask(login, "flow_runs/filter") if run["deployment_id"]]
    return sum(bool(run["end_time"]) for run in runs) == count and runs
