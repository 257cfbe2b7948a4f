import json
import shutil

import pytest

from fournee.flows.dvc.amend import accept_outputs
from fournee.flows.dvc.repro import Staleness
from tests.servable import SETTINGS, make_servable_workspace, needs_llama_cpp
from tests.workspaces import Workspace, merged

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("export flow")]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    workspace = make_servable_workspace(tmp_path_factory.mktemp("export").resolve())
    assert "never trains" in workspace.fournee("export", "tiny", check=False).stderr
    workspace.fournee("run", "tiny")
    return workspace


@pytest.fixture
def workspace(finished, tmp_path):
    return Workspace(shutil.copytree(finished.root, tmp_path / "workspace", symlinks=True))


@needs_llama_cpp
def test_adding_gguf_to_a_finished_experiment_runs_only_the_stages_after_training(workspace):
    workspace.write_params(tiny=merged(SETTINGS, {"export": {"gguf": ["q8_0"]}}))
    with workspace.counting_stages() as ran:
        workspace.fournee("run", "tiny")
    assert ran == ["export", "report", "push"]
    assert (workspace.layout().export / "model-q8_0.gguf").exists()


def test_an_earlier_export_is_rewritten_unless_another_run_starts_from_it(workspace):
    layout = workspace.layout()
    config = workspace.read("outputs/tiny/model/config.json")
    (layout.model / "config.json").unlink()
    (layout.model / "config.json").write_text(json.dumps(config | {"rope_theta": None}))
    accept_outputs(layout, "train")

    workspace.write_params(tiny=SETTINGS, heir={"model": {"name": None, "experiment": "tiny"}})
    assert "heir would train again" in workspace.fournee("export", "tiny").stderr
    assert workspace.read("outputs/tiny/model/config.json") != config

    workspace.write_params(tiny=SETTINGS)
    workspace.fournee("export", "tiny")
    assert workspace.read("outputs/tiny/model/config.json") == config
    with Staleness(workspace.root) as staleness:
        assert staleness.of("tiny", ["dry_run", "train", "generate", "export"]) == []
