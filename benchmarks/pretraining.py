"""A small model from nothing, with Muon and with AdamW, beside `xz -9` on the same held-out text.

python benchmarks/pretraining.py --text plays.txt
"""

import argparse
import json
import lzma
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from fournee.tasks.workspace.layout import Layout
from fournee.tasks.workspace.root import create_workspace
from fournee.training.data.splits.rows import read_rows

OPTIMIZERS = {"muon": {}, "adamw": {"optimizer": "adamw", "lr": 0.01, "betas": [0.9, 0.95]}}


def xz_bits_per_byte(rows: Path) -> float:
    """What the held-out text adds to the compressed size of the training text."""
    train, test = (
        "".join(row.text for row in read_rows(rows, split)).encode() for split in ("train", "test")
    )
    alone, both = (len(lzma.compress(text, preset=9)) for text in (train, train + test))
    return 8 * (both - alone) / len(test)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--tokens", type=int, default=1_000_000)
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    options = parser.parse_args()
    experiments = {
        name: {
            "model": {"depth": 2},
            "tokenizer": {"vocab_size": 2048},
            "data": {"source": str(options.text.resolve()), "max_length": 256},
            "train": {"tokens": options.tokens, "schedule": "flat-decay", **OPTIMIZERS[name]},
        }
        for name in options.optimizers
    }
    figures = {}
    with TemporaryDirectory() as temporary:
        root = Path(temporary)
        create_workspace(root)
        (root / "params.yaml").write_text(yaml.safe_dump({"experiments": experiments}))
        for name in experiments:
            dvc = [Path(sys.executable).with_name("dvc"), "repro", "--quiet", f"evaluate@{name}"]
            subprocess.run(dvc, cwd=root, check=True)
            layout = Layout(root, name)
            figures[name] = json.loads(layout.metrics.read_text())["bits_per_byte"]
            figures[f"{name}_seconds"] = json.loads(layout.summary.read_text())["seconds"]
            figures["xz"] = xz_bits_per_byte(layout.rows)
    print(json.dumps({key: round(value, 3) for key, value in figures.items()}))


if __name__ == "__main__":
    main()
