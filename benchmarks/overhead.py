"""What the pipeline itself costs: `--help`, a run with nothing to do, and a whole tiny run.

    python benchmarks/overhead.py [--repeats 3]

The model is so small that its arithmetic takes no time to speak of. Every setting that is not
about size is at its default, Trackio included. The last line printed is JSON.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fournee.flows.server import prefect_server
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
    began = time.perf_counter()
    result = subprocess.run([FOURNEE, *arguments], cwd=root, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return time.perf_counter() - began


def measure(root: Path) -> dict[str, float]:
    create_workspace(root)
    (root / "params.yaml").write_text(PARAMS)
    return {
        "help": timed(root, "--help"),
        "whole_run": timed(root, "run", "tiny"),
        "nothing_stale": timed(root, "run", "tiny"),
        "status": timed(root, "status"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ.pop("PREFECT_API_URL", None)
        os.environ |= {"PREFECT_HOME": f"{scratch}/prefect", "TRACKIO_DIR": f"{scratch}/trackio"}
        save_tiny_model(folder / "model")
        write_chats(folder / "chats.jsonl")
        began = time.perf_counter()
        with prefect_server():
            first_start = time.perf_counter() - began
            rounds = [measure(folder / f"workspace-{number}") for number in range(repeats)]
    medians = {"first_server_start": round(first_start, 2)}
    for name in rounds[0]:
        seconds = [one[name] for one in rounds]
        medians[name] = round(statistics.median(seconds), 2)
        print(f"{name:<14} {medians[name]:6.2f} s  ({min(seconds):.2f} to {max(seconds):.2f})")
    print(json.dumps(medians))


if __name__ == "__main__":
    main()
