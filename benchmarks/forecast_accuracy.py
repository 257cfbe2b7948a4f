"""Hold the dry run's forecast against real runs, and a budget against the run that it sized.

    python benchmarks/forecast_accuracy.py WORKSPACE --chats oasst.jsonl --text shakespeare.txt

Run it on an idle machine. What is done is kept in WORKSPACE, so cases can be run one at a time.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import yaml

from fournee.tasks.workspace.layout import Layout
from fournee.tasks.workspace.root import create_workspace
from fournee.training.planning.plan import Plan
from fournee.training.records import RunSummary

BUDGET = "budget"
BUDGET_SECONDS = 180
PROCESS_SECONDS = "process-seconds.txt"  # the train stage as seen from outside
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_LLAMA = {
    "hidden_size": 192,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
}


def cases(chats: Path, text: Path) -> dict[str, dict[str, Any]]:
    def case(model: dict[str, Any], source: Path, length: int, every: Any, **train: Any) -> Any:
        new = {} if "name" in model else {"tokenizer": {"vocab_size": 2048}}
        data = {"source": str(source.resolve()), "max_length": length, "on_bad_row": "skip"}
        return new | {"model": model, "data": data, "train": train, "validation": {"every": every}}

    llama = {"family": "llama", "config": SMALL_LLAMA}
    return {
        "depth-2": case({"depth": 2}, text, 256, 50, steps=200, batch_size=8),
        "depth-4": case({"depth": 4}, text, 128, 5, steps=60, batch_size=8),
        "llama-chats": case(llama, chats, 512, 25, steps=100, batch_size=4),
        "gpt2": case({"name": "gpt2"}, text, 64, "100%", steps=16, batch_size=1),
        "smollm2": case({"name": SMOLLM2}, chats, 128, "never", steps=16, batch_size=1),
        "smollm2-lora": case({"name": SMOLLM2, "lora": {}}, chats, 192, 8, steps=16, batch_size=1),
        BUDGET: case({"depth": 2}, text, 256, "20%", hours=BUDGET_SECONDS / 3600, batch_size=8),
    }


def run_stages(layout: Layout, *stages: str) -> None:
    """Without Prefect, whose server would share the cores with what is timed."""
    for stage in stages:
        command = [sys.executable, "-m", "fournee.tasks", stage, layout.name]
        subprocess.run(command, cwd=layout.root, check=True, stdout=sys.stderr)


def report(layouts: list[Layout]) -> None:
    print("| Run | Steps | Validations | Time: forecast, actual | Error | Memory (GiB) | Error |")
    print("|---|---|---|---|---|---|---|")
    errors: dict[str, list[float]] = {"seconds": [], "peak_memory_bytes": [], "disk_bytes": []}
    for layout in layouts:
        plan, actual = Plan.read(layout.plan), RunSummary.read(layout.summary)
        for key, found in errors.items():
            found.append(getattr(plan, key) / getattr(actual, key) - 1)
        print(
            f"| {layout.name} | {plan.steps:,} | {plan.validations} "
            f"| {plan.seconds:.1f} s, {actual.seconds:.1f} s | {errors['seconds'][-1]:+.1%} "
            f"| {plan.peak_memory_bytes / 2**30:.2f}, {actual.peak_memory_bytes / 2**30:.2f} "
            f"| {errors['peak_memory_bytes'][-1]:+.1%} |"
        )
    for key, found in errors.items():
        print(f"Median error of {key}: {median(map(abs, found)):.1%}")
    for layout in layouts:
        if layout.name == BUDGET:
            used = RunSummary.read(layout.summary).seconds
            whole = (layout.outputs / PROCESS_SECONDS).read_text()
            print(f"Of a budget of {BUDGET_SECONDS} s: {used:.1f} s, and {whole} s by the process.")


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("workspace", type=Path)
    parser.add_argument("--chats", type=Path, required=True, help="chats of uneven length")
    parser.add_argument("--text", type=Path, required=True, help="about 1 MB of plain text")
    parser.add_argument("--only", nargs="+", metavar="CASE", help="run these cases alone")
    parser.add_argument("--prepare", action="store_true", help="stop before anything is timed")
    arguments = parser.parse_args()

    root, experiments = arguments.workspace.resolve(), cases(arguments.chats, arguments.text)
    if not (root / "params.yaml").exists():
        create_workspace(root)
        (root / "params.yaml").write_text(yaml.safe_dump({"experiments": experiments}))
    for name in arguments.only or experiments:
        layout = Layout(root, name)
        if not layout.tokens.exists():
            run_stages(layout, "settings", "download", "tokenizer", "tokenize")
        if not (arguments.prepare or layout.summary.exists()):
            run_stages(layout, "dry_run")
            began = time.monotonic()
            run_stages(layout, "train")
            (layout.outputs / PROCESS_SECONDS).write_text(f"{time.monotonic() - began:.1f}")
    if done := [Layout(root, name) for name in experiments if Layout(root, name).summary.exists()]:
        report(done)


if __name__ == "__main__":
    main()
