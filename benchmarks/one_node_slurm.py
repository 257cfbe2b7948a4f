"""Runs the pipeline on a real Slurm of one node, which it starts and stops itself.

    python -m benchmarks.one_node_slurm FOLDER

It needs root, and Debian's slurmctld, slurmd, slurm-client and munge. The daemons live in a network
namespace of their own, so nothing outside can reach them. Training on two sharded ranks is
pre-empted by an urgent job, and later gets the signal that warns of the time limit. Then an
endless run is killed on the login node, started again, and stopped with Ctrl-C.
"""

import os
import secrets
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fournee.tasks.runs.training import Length
from fournee.tasks.workspace.layout import Layout
from fournee.training.records import History
from tests.workspaces import Workspace, ending, shared_prefect_server, wait_until

from .ranks import SLOW, Deviation, small_workspace, steps_done

CONFIG = """\
ClusterName=fournee
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
# A requeued job waits until its old credential has expired.
AuthInfo=socket={folder}/munge.socket,cred_expire=15
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SchedulerParameters=sched_interval=2,batch_sched_delay=0
NodeName={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=main Nodes={host} Default=YES State=UP
PartitionName=urgent Nodes={host} PriorityTier=2 State=UP
"""
HARDWARE = {
    "devices": 2,
    "strategy": "full",
    "slurm": {"gpus_per_node": 0, "hours": 0.5, "evaluate_checkpoints": True},
}
ENDLESS = {"train": {"steps": 10_000}, "hardware": {"slurm": {"gpus_per_node": 0}}}


@contextmanager
def one_node_slurm(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True)
    (folder / "munge.key").write_bytes(secrets.token_bytes(128))
    (folder / "munge.key").chmod(0o600)
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(CONFIG.format(host=host, folder=folder))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
    munged = [f"--{option}={folder}/munge.{suffix}" for option, suffix in files.items()]
    with ExitStack() as stack, (folder / "daemons.log").open("w") as log:

        def start(*command: str) -> None:
            daemon = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
            stack.enter_context(ending(daemon))

        start("munged", "--foreground", *munged)
        wait_until((folder / "munge.socket").exists, seconds=30)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_until(lambda: "idle" in ask("sinfo"), seconds=60)
        stack.callback(wait_until, lambda: not ask("squeue", "--noheader"), seconds=60)
        stack.callback(ask, "scancel", "--partition=main")
        yield


def ask(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def await_step(run: subprocess.Popen[str], layout: Layout, step: int) -> None:
    wait_until(lambda: run.poll() is not None or steps_done(layout) >= step, seconds=600)


def preempt_and_warn(workspace: Workspace) -> None:
    layout = workspace.layout("queued")
    workspace.fournee("run", "tiny", "--until", "train")
    with ending(
        workspace.start("fournee", "run", "queued", "--until", "train", stderr=None)
    ) as run:
        await_step(run, layout, 3)
        ask("sbatch", "--partition=urgent", "-c4", f"--output={os.devnull}", "--wrap=true")
        await_step(run, layout, 25)
        ask("scancel", "--signal=USR2", "--name=fournee-queued-train")
        if run.wait():
            raise SystemExit("The run failed.")
    wait_until(lambda: not ask("squeue", "--noheader"))
    print(*(event.message for event in History.read(layout.history).events))
    print("Evaluated:", *sorted(path.stem for path in layout.outputs.glob("evaluations/*")))
    print(ask("sinfo", "--version"), Deviation.between(workspace, "queued", "tiny"))


def kill_and_interrupt(workspace: Workspace) -> None:
    layout, stage = (
        workspace.layout("endless"),
        ("python", "-m", "fournee.tasks", "train", "endless"),
    )
    workspace.dvc("repro", "tokenize@endless")
    Length(steps=ENDLESS["train"]["steps"]).write(layout.length)
    with ending(workspace.start(*stage, stderr=None)) as run:
        await_step(run, layout, 3)
    with ending(workspace.start(*stage, stderr=None)) as run:
        wait_until(lambda: run.poll() is not None or any(layout.checkpoints.glob("*/step-*")))
        await_step(run, layout, steps_done(layout) + 3)
        run.send_signal(signal.SIGINT)
        run.wait()
    print("Saved at the stops:", *sorted(path.name for path in layout.checkpoints.glob("*/step-*")))


def main(folder: Path) -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # With loopback alone, the C library takes IPv4 to be missing and resolves no address.
    subprocess.run(["ip", "address", "add", "192.0.2.1/32", "dev", "lo"], check=True)
    rarely_saved = SLOW | {"checkpoint": {"every": 10_000}}  # so each stop has to save for itself
    workspace = small_workspace(
        folder / "workspace", tiny=rarely_saved, queued={"hardware": HARDWARE}, endless=ENDLESS
    )
    with one_node_slurm(folder / "slurm"), shared_prefect_server():
        preempt_and_warn(workspace)
        kill_and_interrupt(workspace)
        print(ask("squeue", "--states=all", "--Format=JobID:6,Name:36,State:12,RestartCnt"))


if __name__ == "__main__":
    if sys.argv[2:] == ["inside"]:
        main(Path(sys.argv[1]).resolve())
    else:
        inside = [sys.executable, "-m", "benchmarks.one_node_slurm", sys.argv[1], "inside"]
        os.execvp("unshare", ["unshare", "--net", *inside])
