"""Each strategy against one process, through the whole pipeline.

    python -m benchmarks.strategies FOLDER [ddp] [full] [hybrid]

FOLDER keeps the run on one process for later calls.
"""

import sys
from pathlib import Path

from tests.saboteur import holding
from tests.workspaces import Workspace

from .ranks import Deviation, small_workspace

DEVICES = {"ddp": 2, "full": 2, "hybrid": 4}


def main(folder: Path, strategies: list[str]) -> None:
    if folder.exists():
        workspace = Workspace(folder, {"OMP_NUM_THREADS": "1"})
    else:
        experiments = {
            strategy: {"hardware": {"devices": devices, "strategy": strategy}}
            for strategy, devices in DEVICES.items()
        }
        workspace = small_workspace(folder, **experiments)
    workspace.dvc("repro", "train@tiny")
    for name in strategies or DEVICES:
        workspace.dvc("repro", f"push@{name}")
        held = holding(workspace.root)
        print(
            f"{held['strategy']} on {held['devices']}: rank 0 holds {held['share']:.0%}, "
            f"{Deviation.between(workspace, name, 'tiny')}",
            flush=True,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
