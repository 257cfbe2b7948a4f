"""The CPU time and peak memory of `fournee predict`, on some rows and on ten times as many.

    python -m benchmarks.predict_scaling [--rows 4000]

The model is tiny, so that the reading, saving and writing around it are what is measured.
"""

import argparse
import json
import os
import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from fournee.training.disk.csv_files import write_csv
from tests.finished import ANSWER, SETTINGS, TRAINING, run_stages
from tests.tiny import chats, save_tiny_model
from tests.workspaces import Workspace, make_workspace


def trained_workspace(folder: Path) -> Workspace:
    rows = ({"prompt": question["content"], "completion": ANSWER} for question, _ in chats())
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    model = save_tiny_model(folder / "model")
    workspace = make_workspace(folder / "workspace", model, folder / "chats.jsonl", tiny=SETTINGS)
    run_stages(workspace, TRAINING)
    return workspace


def measure(workspace: Workspace, count: int) -> tuple[float, float]:
    """CPU seconds and MiB. Each row carries 2 kB of other text, to show if rows are held."""
    rows = ([n, chat[0]["content"], f"{n:09} " * 200] for n, chat in enumerate(chats(count)))
    write_csv(workspace.root / "new.csv", ["id", "prompt", "note"], rows)
    command = "fournee", "predict", "tiny", "new.csv", "--out", "out.jsonl"
    process = workspace.start(*command, stdout=None, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    with (workspace.root / "out.jsonl").open("rb") as out:
        if status or sum(1 for _ in out) != count:
            raise SystemExit(f"`fournee predict` failed on {count} rows.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4000)
    rows = parser.parse_args().rows
    with TemporaryDirectory() as folder:
        with ProcessPoolExecutor(1) as pool:  # a child's peak memory starts at its parent's
            workspace = pool.submit(trained_workspace, Path(folder).resolve()).result()
        results = {count: measure(workspace, count) for count in (1, rows, 10 * rows)}
    print("| Rows | CPU time | Less the start | Peak memory |\n|---|---|---|---|")
    for count, (seconds, memory) in results.items():
        print(
            f"| {count:,} | {seconds:.1f} s | {seconds - results[1][0]:.1f} s | {memory:.0f} MiB |"
        )


if __name__ == "__main__":
    main()
