"""Fournée installed outside the checkout, with this environment's packages as its dependencies."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.workspaces import Workspace

CHECKOUT = Path(__file__).parents[1]


def run(*command, cwd=None):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
def test_a_wheel_makes_a_workspace_whose_stages_run(tmp_path, tiny_model_folder):
    source, environment = tmp_path / "source", tmp_path / "environment"
    litter = (".git", ".venv", ".fournee", "*.egg-info", "__pycache__", "*cache")
    results = ("build", "checkpoints", "outputs", "prepared")

    def left_out(folder, names):
        at_top = results if Path(folder) == CHECKOUT else ()
        return {*shutil.ignore_patterns(*litter)(folder, names), *at_top}

    shutil.copytree(CHECKOUT, source, symlinks=True, ignore=left_out)
    pip = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
    offline = ("--no-deps", "--no-index")
    run(*pip, "wheel", *offline, "--no-build-isolation", "--wheel-dir", tmp_path, source)
    shutil.rmtree(source)
    venv.create(environment, symlinks=True)
    run(*pip, "--python", environment, "install", *offline, *tmp_path.glob("*.whl"))
    packages = next(environment.glob("lib/*/site-packages"))
    (packages / "dependencies.pth").write_text(str(Path(pytest.__file__).parents[1]))
    where = "import fournee.tasks as tasks; print(tasks.__file__)"
    assert str(packages) in run(environment / "bin/python", "-c", where, cwd=tmp_path)

    run(environment / "bin/fournee", "init", tmp_path / "work")
    workspace = Workspace(tmp_path / "work")
    params = workspace.root / "params.yaml"
    tiny = params.read_text("utf-8").replace("extends: demo", "extends: demo, model: {name: model}")
    params.write_text(tiny, "utf-8")
    shutil.copytree(tiny_model_folder, workspace.root / "model")
    planned = workspace.run(environment / "bin/python", "-m", "dvc", "stage", "list", "--name-only")
    assert {line.partition("@")[2] for line in planned.stdout.split()} == {"demo"}
    workspace.run(environment / "bin/python", "-m", "dvc", "repro", "tokenize@demo")
    assert (workspace.layout("demo").tokens / "summary.json").exists()
    for template in (CHECKOUT / "training").rglob("*.jinja"):
        assert (packages / "fournee" / template.relative_to(CHECKOUT)).exists()
