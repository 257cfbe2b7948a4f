import pytest
from typer.testing import CliRunner

from fournee.cli.app import app
from fournee.training.tracking import trackers
from tests.in_process import QUICK, run
from tests.workspaces import make_workspace, merged

pytestmark = pytest.mark.slow


def test_history_compare_and_the_dashboards_show_the_task_metric(
    tmp_path, tiny_model_folder, chats_file, monkeypatch
):
    sent = []

    class Channel:
        def __init__(self, destination):
            self.send, self.close = lambda message: sent.append((destination, message)), list

    monkeypatch.setattr(trackers, "Channel", Channel)
    settings = {
        "train": {"callbacks": []},
        "evaluate": {"metrics": ["token_f1"], "rows": 4},
        "tracking": {"trackio": True},
    }
    workspace = make_workspace(
        tmp_path, tiny_model_folder, chats_file, tiny=merged(QUICK, settings)
    )
    run(workspace, until="report")
    task = workspace.read("outputs/tiny/metrics.json")["tasks"]["token_f1"]
    assert sent[-1][1].values == {
        "test_token_f1": task["value"],
        "test_token_f1_base": task["base"],
    }
    assert len({destination.id for destination, _ in sent}) == 1

    monkeypatch.chdir(workspace.root)
    header, line = CliRunner().invoke(app, ["history", "tiny"]).stdout.splitlines()
    assert line[header.index("token_f1") :].startswith(f"{task['value']:.4f}")
    assert "\ntoken_f1 " in CliRunner().invoke(app, ["compare", "tiny", "tiny@1"]).stdout
