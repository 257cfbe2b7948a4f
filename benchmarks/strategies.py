"""Each strategy against one process, through the whole pipeline.

    python -m benchmarks.strategies FOLDER [CASE...]

The cases are ddp, full, hybrid, killed-on-2 and killed-on-1. A killed run ends on the other count.
"""

import sys
from pathlib import Path

from tests.saboteur import holding, sabotage
from tests.workspaces import Workspace, shared_prefect_server

from .ranks import Deviation, small_workspace

SHARDED = {"devices": 2, "strategy": "full"}
HARDWARE = {
    "ddp": {"devices": 2, "strategy": "ddp"},
    "full": SHARDED,
    "hybrid": {"devices": 4, "strategy": "hybrid"},
    "killed-on-2": SHARDED,
    "killed-on-1": SHARDED,
}
ALONE = ("--set", "hardware={}")
# The killed rank, and the options before and after the kill.
KILLS = {"killed-on-2": (1, (), ALONE), "killed-on-1": (0, ALONE, ())}


def run_case(workspace: Workspace, name: str) -> None:
    options = ()
    if name in KILLS:
        rank, before, after = KILLS[name]
        options = (*after, "--until", "train")
        workspace.fournee("run", name, "--until", "dry_run", *before)
        sabotage(workspace.root, 11, rank, "SIGKILL")
        no_retry = {"FOURNEE_RETRY_SECONDS": ""}
        killed = workspace.fournee("run", name, *before, check=False, env=no_retry)
        print(f"{name}: {killed.stderr.splitlines()[-1]}")
    workspace.fournee("run", name, *options)
    held = holding(workspace.root)
    print(
        f"{name}: {held['strategy']} on {held['devices']} from step {held['first_step']}, "
        f"rank 0 holds {held['share']:.0%}, {Deviation.between(workspace, name, 'tiny')}",
        flush=True,
    )


def main(folder: Path, cases: list[str]) -> None:
    if folder.exists():
        workspace = Workspace(folder, {"OMP_NUM_THREADS": "1"})
    else:
        experiments = {name: {"hardware": hardware} for name, hardware in HARDWARE.items()}
        workspace = small_workspace(folder, **experiments)
    with shared_prefect_server():
        workspace.fournee("run", "tiny", "--until", "train")
        for name in cases or HARDWARE:
            run_case(workspace, name)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
