"""Hold the dry run's forecast against real runs, and a budget against the run that it sized.

    python benchmarks/forecast_accuracy.py WORKSPACE --chats oasst.jsonl --text shakespeare.txt \
        --pairs pairs.json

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

from fournee.tasks.workspace.bookkeeping.spending import read_spending
from fournee.tasks.workspace.layout import Layout
from fournee.tasks.workspace.root import create_workspace
from fournee.training.planning.plan import Plan
from fournee.training.records import RunSummary

BUDGET = "budget"
BUDGET_SECONDS = 60
CLOCKED = "seconds-after-the-dry-run.txt"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_LLAMA = {
    "hidden_size": 192,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
}


def cases(chats: Path, text: Path, pairs: Path) -> dict[str, dict[str, Any]]:
    def case(model: dict[str, Any], source: Path, length: int, every: Any, **train: Any) -> Any:
        new = {} if model.keys() & {"name", "experiment"} else {"tokenizer": {"vocab_size": 2048}}
        data = {"source": str(source.resolve()), "max_length": length, "on_bad_row": "skip"}
        return new | {
            "model": model,
            "data": data | ({} if source == text else {"test_size": 8}),
            "train": train,
            "validation": {"every": every},
            "generate": {"max_new_tokens": 48},
        }

    llama = {"family": "llama", "config": SMALL_LLAMA}
    return {
        "depth-2": case({"depth": 2}, text, 256, 50, steps=100, batch_size=8),
        "llama-chats": case(llama, chats, 512, 25, steps=50, batch_size=4),
        "llama-dpo": case({"experiment": "llama-chats"}, pairs, 512, 10, steps=20, batch_size=4),
        "smollm2": case({"name": SMOLLM2}, chats, 128, "never", steps=12, batch_size=1),
        "smollm2-lora": case({"name": SMOLLM2, "lora": {}}, chats, 192, 8, steps=16, batch_size=1),
        BUDGET: case({"depth": 2}, text, 256, "20%", hours=BUDGET_SECONDS / 3600, batch_size=8),
    }


def run(layout: Layout) -> None:
    """The whole command, by a clock of our own: from the plan's writing to the process's end."""
    command = [sys.executable, "-m", "fournee.cli", "run", layout.name]
    subprocess.run(command, cwd=layout.root, check=True, stdout=sys.stderr)
    (layout.outputs / CLOCKED).write_text(f"{time.time() - layout.plan.stat().st_mtime:.1f}")


def report(layouts: list[Layout]) -> None:
    print("| Run | Steps | Whole run: forecast, actual | Error | Train stage | Memory |")
    print("|---|---|---|---|---|---|")
    errors = []
    for layout in layouts:
        plan, actual = Plan.read(layout.plan), RunSummary.read(layout.summary)
        whole = float((layout.outputs / CLOCKED).read_text())
        shares = (
            plan.total_seconds / whole,
            plan.seconds / actual.seconds,
            plan.peak_memory_bytes / actual.peak_memory_bytes,
        )
        errors.append([share - 1 for share in shares])
        cells = " | ".join(f"{error:+.1%}" for error in errors[-1])
        times = f"{plan.total_seconds:.1f} s, {whole:.1f} s"
        print(f"| {layout.name} | {plan.steps:,} | {times} | {cells} |")
    medians = (f"{median(map(abs, column)):.1%}" for column in zip(*errors, strict=True))
    print(f"| median | | | {' | '.join(medians)} |\n")
    for layout in layouts:
        spent, stages = read_spending(layout).seconds, Plan.read(layout.plan).stages
        parts = (f"{stage} {seconds:.1f}/{spent[stage]:.1f}" for stage, seconds in stages.items())
        print(f"{layout.name}, forecast/spent: {', '.join(parts)}")
        if layout.name == BUDGET:
            print(f"Of a budget of {BUDGET_SECONDS} s, the train stage took {spent['train']:.1f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("workspace", type=Path)
    parser.add_argument("--chats", type=Path, required=True, help="chats of uneven length")
    parser.add_argument("--text", type=Path, required=True, help="about 1 MB of plain text")
    parser.add_argument("--pairs", type=Path, required=True, help="chosen and rejected answers")
    parser.add_argument("--only", nargs="+", metavar="CASE", help="run these cases alone")
    given = parser.parse_args()

    root, experiments = given.workspace.resolve(), cases(given.chats, given.text, given.pairs)
    if not (root / "params.yaml").exists():
        create_workspace(root)
        (root / "params.yaml").write_text(yaml.safe_dump({"experiments": experiments}))
    for name in given.only or experiments:
        if not (Layout(root, name).outputs / CLOCKED).exists():
            run(Layout(root, name))
    layouts = [Layout(root, name) for name in experiments]
    report([layout for layout in layouts if (layout.outputs / CLOCKED).exists()])


if __name__ == "__main__":
    main()
