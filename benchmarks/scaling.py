"""Training speed on one rank and on two, with one thread each and the same global batch.

    python -m benchmarks.scaling FOLDER [--repeats 2]

The first call prepares FOLDER; with --repeats 0 it does no more. The strategies take turns, so
that a drift of the machine favours none.
"""

import argparse
import json
import os
import shutil
import statistics
from pathlib import Path

from fournee.tasks.runs.training import Length
from fournee.training.records import History
from tests.tiny import tiny_model
from tests.workspaces import Workspace

from .ranks import small_workspace

SHAPE = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 4}
STEPS, WARM_UP = 10, 2
EXPERIMENT = {
    "train": {"steps": STEPS, "batch_size": 32, "callbacks": []},
    "validation": {"every": "never"},
    "checkpoint": {"every": "never"},
}
HARDWARE = {
    "1 rank": {"devices": 1},
    "2 ranks, ddp": {"devices": 2, "strategy": "ddp"},
    "2 ranks, full": {"devices": 2, "strategy": "full"},
}


def prepare(folder: Path) -> None:
    workspace = small_workspace(folder, tiny=EXPERIMENT)
    tiny_model("llama", **SHAPE).save_pretrained(folder / "model")
    for stage in ("settings", "download", "tokenizer", "tokenize"):
        workspace.run("python", "-m", "fournee.tasks", stage, "tiny")
    Length(steps=STEPS).write(workspace.layout().length)


def tokens_per_second(workspace: Workspace, hardware: dict[str, object]) -> float:
    layout = workspace.job(overrides=[f"hardware={json.dumps(hardware)}"]).layout
    shutil.rmtree(layout.checkpoints, ignore_errors=True)
    shutil.rmtree(layout.outputs, ignore_errors=True)
    workspace.run("python", "-m", "fournee.tasks", "train", "tiny")
    steps = History.read(layout.history).steps[WARM_UP:]
    return sum(step.tokens for step in steps) / sum(step.seconds for step in steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repeats", type=int, default=2)
    given = parser.parse_args()
    folder = given.folder.resolve()
    if not folder.exists():
        prepare(folder)
    os.chdir(folder)  # paths in settings start at the workspace
    workspace = Workspace(folder, {"OMP_NUM_THREADS": "1"})
    speeds: dict[str, list[float]] = {name: [] for name in HARDWARE}
    for _ in range(given.repeats):
        for name, hardware in HARDWARE.items():
            speeds[name].append(tokens_per_second(workspace, hardware))
    for name, runs in speeds.items() if given.repeats else ():
        gain = statistics.mean(runs) / statistics.mean(speeds["1 rank"])
        print(f"{name}: {', '.join(f'{run:.0f}' for run in runs)} tokens/s, {gain:.2f} x")
    if given.repeats:
        print(workspace.read("outputs/tiny/train.json")["method"]["parameters"], "parameters")


if __name__ == "__main__":
    main()
