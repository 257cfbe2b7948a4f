import shutil

import pytest

from fournee.flows.export import export_experiment
from fournee.training.errors import UserError
from tests.in_process import executor, run
from tests.servable import SETTINGS, make_servable_workspace, needs_llama_cpp
from tests.workspaces import Workspace, merged

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("export flow")]


def export(workspace):
    with executor(workspace) as (execute, ran):
        export_experiment("tiny", [], execute)
    return ran


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    workspace = make_servable_workspace(tmp_path_factory.mktemp("export").resolve())
    with pytest.raises(UserError, match="never trains"):
        export(workspace)
    run(workspace)
    return workspace


@pytest.fixture
def workspace(finished, tmp_path):
    return Workspace(shutil.copytree(finished.root, tmp_path / "workspace", symlinks=True))


@needs_llama_cpp
def test_adding_gguf_to_a_finished_experiment_runs_only_the_stages_after_training(workspace):
    workspace.write_params(tiny=merged(SETTINGS, {"export": {"gguf": ["q8_0"]}}))
    assert run(workspace) == ["export", "report", "push"]
    assert (workspace.layout().export / "model-q8_0.gguf").exists()


def test_export_runs_only_the_stages_between_training_and_the_push(workspace):
    workspace.write_params(tiny=merged(SETTINGS, {"generate": {"seed": 1}}))
    assert export(workspace) == ["generate", "export", "report"]
    workspace.write_params(tiny=merged(SETTINGS, {"train": {"seed": 1}}))
    with pytest.raises(UserError, match="never trains"):
        export(workspace)
