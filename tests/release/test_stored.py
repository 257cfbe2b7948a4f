"""What each release stored opens whole: no finished run is repeated, and no half-done one lost."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file
from torch.testing import assert_close

from fournee.tasks.workspace.root import create_workspace
from tests.in_process import run, steps_trained
from tests.release import programs
from tests.s3_server import running_s3
from tests.workspaces import Workspace

pytestmark = [pytest.mark.slow, pytest.mark.drill, pytest.mark.xdist_group("release")]

STORED = Path(__file__).parent / "stored"
each_release = pytest.mark.parametrize("release", sorted(path.name for path in STORED.iterdir()))


def unpacked(release, name, folder):
    with tarfile.open(STORED / release / f"{name}.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "tar_filter", None)  # new in Python 3.11.4
        archive.extractall(folder / name)
    (folder / name / "steps.txt").unlink(missing_ok=True)
    return (folder / name).resolve()


@pytest.fixture
def unpack(release, tmp_path):
    return lambda name: unpacked(release, name, tmp_path)


def assert_same_weights(folder, unbroken):
    """Another processor rounds otherwise. One step moves a weight by about 1e-2."""
    found, expected = (load_file(path / "model.safetensors") for path in (folder, unbroken))
    assert_close(found, expected, atol=1e-4, rtol=0)


def assert_resumed_from_step_4(root, finished):
    assert steps_trained(Workspace(root)) == [5, 6, 7, 8]
    assert_same_weights(root / "outputs/tiny/model", finished / "outputs/tiny/model")
    history = json.loads((root / "outputs/tiny/history.json").read_bytes())
    assert [step["step"] for step in history["steps"]] == list(range(1, 9))


@each_release
def test_no_finished_run_is_trained_again(unpack):
    """Among them are a launched LoRA run on tiny's export and, from 0.2, other objectives.
    From 0.3 there is a classifier of images, whose rate was chosen for it."""
    workspace = Workspace(unpack("finished"))
    shutil.rmtree(workspace.root / "checkpoints")  # or training again would have nothing to do
    trained = sorted(workspace.root.glob("outputs/*/train.json"))
    results = trained + [path.parent / "model/model.safetensors" for path in trained]
    before = [path.read_bytes() for path in results]
    names = [path.parent.name for path in trained]
    assert {"tiny", "short"} <= set(names)
    for name in names:
        assert run(workspace, name, "train") == []
    for name in ("tiny", "short"):
        run(workspace, name, "report")
    assert not (workspace.root / "set-aside").exists()
    assert steps_trained(workspace) == []
    assert [path.read_bytes() for path in results] == before
    for name in ("tiny", "short"):
        assert (workspace.root / "outputs" / name / "report.html").stat().st_size


@each_release
def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(unpack):
    root = unpack("killed")
    params = yaml.safe_load((root / "params.yaml").read_bytes())
    del params["experiments"]["tiny"]["storage"]
    (root / "params.yaml").write_text(yaml.safe_dump(params))
    run(Workspace(root), until="train")
    assert_resumed_from_step_4(root, unpack("finished"))


@each_release
def test_a_new_machine_resumes_from_the_bucket(unpack, tmp_path):
    lost, root = unpack("killed"), tmp_path.resolve() / "new"
    create_workspace(root)
    shutil.copytree(lost / "model", root / "model")
    for path in (lost / "params.yaml", lost / "watch.py", *lost.glob("*.jsonl")):
        shutil.copyfile(path, root / path.name)
    with running_s3(tmp_path / "s3") as server:
        server.files().mkdir("release")
        server.files().put(str(unpack("bucket")), "release/lab", recursive=True)
        run(Workspace(root), until="train")
    assert_resumed_from_step_4(root, unpack("finished"))


@each_release
def test_a_trainer_resumes_from_its_folder(unpack):
    root, witness = unpack("library"), programs.Witness()
    programs.fine_tune(root, witness)
    assert witness.steps == [5, 6, 7, 8]
    assert_same_weights(root / "run-tuned", root / "unbroken-tuned")


@each_release
def test_the_commands_find_a_finished_run_as_it_is(unpack):
    workspace = Workspace(unpack("finished"))
    assert "nothing to join" in workspace.fournee("join", "tiny", timeout=120).stderr
    assert "tiny@1" in workspace.fournee("history", "tiny").stdout


@each_release
def test_dvc_repro_trains_nothing_even_as_the_first_command(unpack):
    workspace = Workspace(unpack("finished"))
    shutil.rmtree(workspace.root / "checkpoints")
    weights = workspace.weights("short")
    workspace.dvc("repro", "train@short")
    assert (workspace.weights("short"), steps_trained(workspace)) == (weights, [])
