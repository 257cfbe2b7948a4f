"""Real ranks on gloo. The launching stage runs in this process wherever it is not the victim."""

import importlib
import json
import shutil
from contextlib import chdir

import psutil
import pytest
from safetensors.numpy import load_file

from fournee.tasks.runs.training import Length
from fournee.tasks.stages import train
from fournee.training.errors import Stopped, TransientError, UserError
from tests.s3_server import free_port
from tests.saboteur import CALLBACK, holding, sabotage
from tests.workspaces import Workspace, ending, make_workspace, wait_until

pytestmark = pytest.mark.slow

STEPS = 8
# AdamW divides by the gradient, which turns the rounding of one near zero into a whole step.
TRAIN = {"steps": STEPS, "batch_size": 6, "lr": 1e-3, "eps": 1e-6, "callbacks": [CALLBACK]}
EXPERIMENT = {"train": TRAIN, "checkpoint": {"every": 2, "background": "off"}}
SHARDED = ["hardware.devices=2", "hardware.strategy=full"]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory, tiny_model_folder, chats_file):
    root = tmp_path_factory.mktemp("prepared")
    workspace = make_workspace(root, tiny_model_folder, chats_file, tiny=EXPERIMENT)
    with chdir(root):
        for stage in ("download", "tokenizer", "tokenize"):
            importlib.import_module(f"fournee.tasks.stages.{stage}").run(workspace.job())
    Length(steps=STEPS).write(workspace.layout().length)
    return root


@pytest.fixture(scope="module")
def alone(prepared, tmp_path_factory):
    workspace = Workspace(shutil.copytree(prepared, tmp_path_factory.mktemp("alone") / "copy"))
    with chdir(workspace.root):
        train.run(workspace.job())
    return workspace


@pytest.fixture
def workspace(prepared, tmp_path):
    with chdir(shutil.copytree(prepared, tmp_path / "copy")):
        yield Workspace(tmp_path / "copy")


def assert_alike(workspace, alone):
    histories = (json.loads(w.layout().history.read_text()) for w in (workspace, alone))
    ours, theirs = ([step["loss"] for step in history["steps"]] for history in histories)
    assert len(ours) == STEPS
    assert ours == pytest.approx(theirs, abs=1e-5)
    ours, theirs = (load_file(w.layout().model / "model.safetensors") for w in (workspace, alone))
    assert ours.keys() == theirs.keys()
    assert max(abs(ours[name] - theirs[name]).max() for name in ours) < 1e-5


def living(pids):
    found = (process for process in psutil.process_iter(["status"]) if process.pid in pids)
    return [process for process in found if process.info["status"] != psutil.STATUS_ZOMBIE]


def test_ddp_from_an_accelerate_config_matches_one_process(workspace, alone):
    config = "distributed_type: MULTI_CPU\nnum_processes: 2\n"
    (workspace.root / "accelerate.yaml").write_text(config)
    train.run(workspace.job(overrides=["hardware.accelerate_config=accelerate.yaml"]))
    held = holding(workspace.root)
    assert (held["strategy"], held["devices"], held["share"]) == ("ddp", 2, 1)
    assert_alike(workspace, alone)


def test_hybrid_on_four_ranks_holds_half_on_each_and_matches_one_process(workspace, alone):
    train.run(workspace.job(overrides=["hardware.devices=4", "hardware.strategy=hybrid"]))
    held = holding(workspace.root)
    assert (held["devices"], held["share"]) == (4, 0.5)
    assert_alike(workspace, alone)


def test_a_killed_sharded_rank_is_named_and_one_process_finishes(workspace, alone):
    sabotage(workspace.root, 5, 1, "SIGKILL")
    with pytest.raises(TransientError, match="Rank 1 was killed by SIGKILL"):
        train.run(workspace.job(overrides=SHARDED))
    assert holding(workspace.root)["share"] == 0.5
    train.run(workspace.job())
    assert holding(workspace.root)["first_step"] == 5
    assert_alike(workspace, alone)


def test_a_killed_process_is_finished_by_two_sharded_ranks_of_the_users_torchrun(workspace, alone):
    workspace.job()
    sabotage(workspace.root, 5, 0, "SIGKILL")
    stage = ("-m", "fournee.tasks", "train", "tiny")
    assert workspace.run("python", *stage, check=False).returncode == -9
    workspace.job(overrides=["hardware.strategy=full"])
    workspace.run("torchrun", "--nproc-per-node=2", f"--master-port={free_port()}", *stage)
    held = holding(workspace.root)
    assert (held["share"], held["first_step"]) == (0.5, 5)
    assert_alike(workspace, alone)


def test_a_hung_rank_ends_the_job_and_is_killed(workspace):
    sabotage(workspace.root, 3, 1, "SIGSTOP")
    with pytest.raises(TransientError, match=r"silent for hardware\.timeout_seconds \(15\)"):
        train.run(workspace.job(overrides=["hardware.devices=2", "hardware.timeout_seconds=15"]))
    assert not living(holding(workspace.root)["ranks"])


def test_no_rank_outlives_a_killed_launcher(workspace):
    workspace.job(overrides=["hardware.devices=2", "train.steps=100000"])
    Length(steps=100_000).write(workspace.layout().length)
    sabotage(workspace.root, 2, "launcher", "SIGKILL")
    with ending(workspace.start("python", "-m", "fournee.tasks", "train", "tiny")) as launcher:
        assert launcher.wait() == -9
    ranks = holding(workspace.root)["ranks"]
    assert len(ranks) == 2
    wait_until(lambda: not living(ranks), seconds=60)


def test_a_signal_on_the_first_machine_saves_and_stops_a_second_that_joined(workspace):
    machines = ["hardware.nodes=2", f"hardware.rendezvous=127.0.0.1:{free_port()}"]
    job = workspace.job(overrides=[*machines, "train.steps=100000", "checkpoint.every=never"])
    Length(steps=100_000).write(workspace.layout().length)
    sabotage(workspace.root, 2, "launcher", "SIGTERM")
    with ending(workspace.start("fournee", "join", "tiny")) as second:
        with pytest.raises(Stopped, match="which is saved"):
            train.run(job)
        assert holding(workspace.root)["devices"] == 2
        assert list(workspace.layout().checkpoints.glob("*/step-*/checkpoint.json"))
        assert any("Waiting for the next launch" in line for line in second.stderr)


@pytest.mark.parametrize(
    ("host", "error", "message"),
    [
        ("127.0.0.1:0", UserError, "Choose one from 1 to 65535"),
        ("127.0.0.1:{port}", TransientError, "Only 1 of 2 machines came.*`fournee join tiny`"),
    ],
)
def test_a_rendezvous_that_cannot_happen_is_explained(workspace, host, error, message):
    address = f"hardware.rendezvous={host.format(port=free_port())}"
    job = workspace.job(overrides=["hardware.nodes=2", "hardware.timeout_seconds=0.5", address])
    with pytest.raises(error, match=message):
        train.run(job)


def test_slurm_settings_on_a_machine_without_slurm_are_explained(workspace, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match="has no sbatch"):
        train.run(workspace.job(overrides=["hardware.slurm.nodes=2"]))
