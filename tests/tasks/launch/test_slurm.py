"""What can be shown with no cluster. benchmarks/one_node_slurm.py runs a real one."""

import pytest
from pydantic import ValidationError
from submitit.slurm.slurm import _make_sbatch_string

from fournee.tasks.launch.slurm import sbatch_parameters
from fournee.training.settings.slurm import SlurmSettings


def directives(processes=1, **settings):
    parameters = sbatch_parameters(SlurmSettings(**settings), "fournee-demo-train", processes)
    script = _make_sbatch_string("true", "logs", **parameters)
    return {line.removeprefix("#SBATCH ") for line in script.splitlines()}


def test_the_script_asks_for_what_the_settings_say():
    asked = directives(
        nodes=2,
        gpus_per_node=4,
        hours=1.5,
        memory_gb=0.5,
        setup=["module load cuda"],
        options={"qos": "high", "exclusive": True, "hold": False, "comment": "a b; c"},
    )
    assert asked >= {
        "--nodes=2",
        "--ntasks-per-node=1",
        "--gpus-per-node=4",
        "--cpus-per-task=32",
        "--time=90",
        "--mem=512M",
        "--signal=USR2@180",
        "--requeue",
        "--qos=high",
        "--exclusive",
        "--comment='a b; c'",
        "module load cuda",
    }
    assert not any(line.startswith("--hold") for line in asked)


def test_a_job_of_one_gpu_asks_for_its_share_of_a_node():
    whole = {"nodes": 2, "gpus_per_node": 8, "cpus_per_node": 96, "memory_gb": 400}
    share = SlurmSettings(**whole, options={"exclusive": True}).for_one_device()
    asked = directives(**share.model_dump())
    assert asked >= {"--nodes=1", "--gpus-per-node=1", "--cpus-per-task=12", "--mem=51200M"}
    assert "--exclusive" not in asked


def test_a_job_on_cpus_asks_for_no_gpu_and_a_core_a_process():
    asked = directives(processes=3, gpus_per_node=0)
    assert "--cpus-per-task=3" in asked
    assert not any("gpu" in line for line in asked)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"time": 5}}, "set hardware.slurm.hours"),
        ({"options": {"ntasks_per_node": 8}}, "sets ntasks_per_node itself"),
        ({"options": {"--qos": "high"}}, "not an sbatch option"),
        ({"options": {"comment": "two\nlines"}}, "must be one line"),
        ({"partition": "two\nlines"}, "pattern"),
        ({"hours": 0.01}, "longer than the job"),
    ],
)
def test_settings_that_would_spoil_the_script_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        SlurmSettings(**settings)
