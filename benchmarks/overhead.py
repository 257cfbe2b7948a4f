"""What the pipeline itself costs: `--help`, a run with nothing to do, a whole tiny run, and
restoring that run from the store, alone and among other experiments.

    python benchmarks/overhead.py [--repeats 3] [--experiments 50] [--cpu]

The model is so small that its arithmetic takes no time to speak of. Every setting that is not
about size is at its default, Trackio included. The other experiments are copies of the first
under new names, with their outputs and their entries in dvc.lock. `--cpu` counts the CPU time of
all processes, the Prefect server's too, for a machine that is busy. The last line printed is JSON.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from fournee.flows.server import prefect_server
from fournee.tasks.workspace.layout import Layout
from fournee.tasks.workspace.root import create_workspace

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.tiny import save_tiny_model, write_chats

FOURNEE = Path(sys.executable).with_name("fournee")
PARAMS = """\
experiments:
  tiny:
    model: {name: ../model}
    data: {source: ../chats.jsonl, max_length: 64}
    train: {steps: 20, batch_size: 4, lr: 1e-2}
    generate: {max_new_tokens: 16}
"""


def timed(root: Path, *arguments: str) -> float:
    began, before = time.perf_counter(), cpu_seconds()
    used = dict(before)
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen([FOURNEE, *arguments], cwd=root, stdout=output, stderr=output)
        while process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.1 if "--cpu" in sys.argv else None)
            used |= cpu_seconds()
        if process.returncode:
            output.seek(0)
            sys.exit(output.read())
    if "--cpu" in sys.argv:
        return sum(used.values()) - sum(before.values())
    return time.perf_counter() - began


def cpu_seconds() -> dict[int, float]:
    """By process id. They are sampled, since nobody waits for a stage's fork."""
    seconds = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds[process.pid] = sum(process.cpu_times()[:2])
    return seconds


def restoring(root: Path) -> float:
    layout = Layout(root, "tiny")
    shutil.rmtree(layout.outputs)
    shutil.rmtree(layout.prepared)
    return timed(root, "run", "tiny")


def add_copies(root: Path, count: int) -> None:
    lock, tiny = root / "dvc.lock", Layout(root, "tiny")
    entries = lock.read_text().partition("stages:\n")[2]
    for other in (Layout(root, f"other{number}") for number in range(count)):
        with lock.open("a") as file:
            file.write(entries.replace("tiny", other.name))
        with (root / "params.yaml").open("a") as file:
            file.write(PARAMS.partition("\n")[2].replace("tiny", other.name))
        for folder in ("state", "outputs", "prepared", "checkpoints", "runs"):
            shutil.copytree(getattr(tiny, folder), getattr(other, folder))


def measure(root: Path, experiments: int) -> dict[str, float]:
    create_workspace(root)
    (root / "params.yaml").write_text(PARAMS)
    alone = {
        "help": timed(root, "--help"),
        "whole_run": timed(root, "run", "tiny"),
        "nothing_stale": timed(root, "run", "tiny"),
        "status": timed(root, "status"),
        "restore": restoring(root),
    }
    add_copies(root, experiments - 1)
    return alone | {
        "nothing_stale_among_many": timed(root, "run", "tiny"),
        "restore_among_many": restoring(root),
        "whole_run_among_many": timed(root, "run", "tiny", "--set", "data.split_seed=1"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--experiments", type=int, default=50)
    parser.add_argument("--cpu", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ.pop("PREFECT_API_URL", None)
        os.environ |= {"PREFECT_HOME": f"{scratch}/prefect", "TRACKIO_DIR": f"{scratch}/trackio"}
        save_tiny_model(folder / "model")
        write_chats(folder / "chats.jsonl")
        began = time.perf_counter()
        with prefect_server():
            first_start = time.perf_counter() - began
            rounds = [
                measure(folder / f"workspace-{number}", options.experiments)
                for number in range(options.repeats)
            ]
    medians = {"first_server_start": round(first_start, 2)}
    for name in rounds[0]:
        seconds = [one[name] for one in rounds]
        medians[name] = round(statistics.median(seconds), 2)
        print(f"{name:<25} {medians[name]:6.2f} s  ({min(seconds):.2f} to {max(seconds):.2f})")
    medians["restore_ratio"] = round(medians["restore_among_many"] / medians["restore"], 2)
    print(json.dumps(medians))


if __name__ == "__main__":
    main()
