"""What each release stored opens whole: no finished run is repeated, and no half-done one lost."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.release import programs
from tests.s3_server import running_s3
from tests.workspaces import Workspace, shared_prefect_server

pytestmark = [pytest.mark.slow, pytest.mark.drill, pytest.mark.xdist_group("release")]

STORED = Path(__file__).parent / "stored"
each_release = pytest.mark.parametrize("release", sorted(path.name for path in STORED.iterdir()))


@pytest.fixture(scope="module")
def prefect_server():
    with shared_prefect_server():
        yield


@pytest.fixture
def unpack(release, tmp_path):
    def unpacked(name):
        with tarfile.open(STORED / release / f"{name}.tar.xz") as archive:
            archive.extractall(tmp_path / name, filter="tar")
        (tmp_path / name / "steps.txt").unlink(missing_ok=True)
        return (tmp_path / name).resolve()

    return unpacked


def steps_trained(root):
    path = root / "steps.txt"
    return [int(step) for step in path.read_text().split()] if path.exists() else []


def assert_same_weights(folder, unbroken):
    """Another processor rounds otherwise. One step moves a weight by about 1e-2."""
    found, expected = (load_file(path / "model.safetensors") for path in (folder, unbroken))
    assert_close(found, expected, atol=1e-4, rtol=0)


def assert_went_on_from_step_4(root, finished):
    assert steps_trained(root) == [5, 6, 7, 8]
    assert_same_weights(root / "outputs/tiny/model", finished / "outputs/tiny/model")
    history = json.loads((root / "outputs/tiny/history.json").read_bytes())
    assert [step["step"] for step in history["steps"]] == list(range(1, 9))


@each_release
def test_no_finished_run_is_trained_again(unpack, prefect_server):
    """Among them are a launched LoRA run on tiny's export and, from 0.2, other objectives."""
    workspace = Workspace(unpack("finished"))
    shutil.rmtree(workspace.root / "checkpoints")  # or training again would have nothing to do
    trained = sorted(workspace.root.glob("outputs/*/train.json"))
    results = trained + [path.parent / "model/model.safetensors" for path in trained]
    before = [path.read_bytes() for path in results]
    names = [path.parent.name for path in trained]
    assert {"tiny", "short"} <= set(names)
    for name in names:
        assert name in workspace.fournee("status", name).stdout
        workspace.fournee("run", name, *([] if name == "tiny" else ["--until", "train"]))
    assert steps_trained(workspace.root) == []
    assert [path.read_bytes() for path in results] == before
    for name in ("tiny", "short"):
        assert (workspace.root / "outputs" / name / "report.html").stat().st_size


@each_release
def test_a_killed_run_goes_on_to_the_weights_of_an_unbroken_one(unpack, prefect_server):
    root = unpack("killed")
    params = yaml.safe_load((root / "params.yaml").read_bytes())
    del params["experiments"]["tiny"]["storage"]
    (root / "params.yaml").write_text(yaml.safe_dump(params))
    Workspace(root).fournee("run", "tiny", "--until", "train")
    assert_went_on_from_step_4(root, unpack("finished"))


@each_release
def test_a_new_machine_goes_on_from_the_bucket(unpack, prefect_server, tmp_path):
    lost, root = unpack("killed"), tmp_path.resolve() / "new"
    Workspace(tmp_path).fournee("init", root)
    shutil.copytree(lost / "model", root / "model")
    for path in (lost / "params.yaml", lost / "watch.py", *lost.glob("*.jsonl")):
        shutil.copyfile(path, root / path.name)
    with running_s3(tmp_path / "s3") as server:
        server.files().mkdir("release")
        server.files().put(str(unpack("bucket")), "release/lab", recursive=True)
        Workspace(root).fournee("run", "tiny", "--until", "train")
    assert_went_on_from_step_4(root, unpack("finished"))


@each_release
def test_a_trainer_goes_on_from_its_folder(unpack):
    root, witness = unpack("library"), programs.Witness()
    programs.fine_tune(root, witness)
    assert witness.steps == [5, 6, 7, 8]
    assert_same_weights(root / "run-tuned", root / "unbroken-tuned")


@each_release
def test_a_machine_that_joins_a_finished_run_does_not_wait(unpack, prefect_server):
    workspace = Workspace(unpack("finished"))
    workspace.fournee("run", "tiny", "--until", "train")
    assert "nothing to join" in workspace.fournee("join", "tiny", timeout=120).stderr
