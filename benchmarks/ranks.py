"""What the measurements on several ranks share: a small experiment, and a way to compare runs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from safetensors.numpy import load_file

from fournee.tasks.workspace.layout import Layout
from fournee.tasks.workspace.root import create_workspace
from fournee.training.loop.journal import read_journal
from fournee.training.network.telemetry import turn_telemetry_off
from fournee.training.records import History
from tests.saboteur import CALLBACK, DAWDLER
from tests.tiny import save_tiny_model, write_chats
from tests.workspaces import Workspace, merged

SMALL = {"train": {"steps": 20, "batch_size": 8, "lr": 1e-3, "callbacks": [CALLBACK]}}
SLOW_STEPS = 40
SLOW = {
    "train": {"steps": SLOW_STEPS, "callbacks": [CALLBACK, DAWDLER]},
    "validation": {"every": "never"},
}


def small_workspace(root: Path, **experiments: dict[str, Any]) -> Workspace:
    """`tiny` fine-tunes a Llama of two layers in one process. The others extend it."""
    turn_telemetry_off()
    root.mkdir(parents=True)
    create_workspace(root)
    save_tiny_model(root / "model")
    write_chats(root / "chats.jsonl", rows=400)
    workspace = Workspace(root.resolve(), {"OMP_NUM_THREADS": "1"})
    workspace.write_params(**experiments | {"tiny": merged(SMALL, experiments.get("tiny", {}))})
    return workspace


def steps_done(layout: Layout) -> int:
    return sum(len(read_journal(folder).steps) for folder in layout.checkpoints.glob("*/"))


@dataclass(frozen=True)
class Deviation:
    """The largest differences between two finished runs."""

    loss: float
    weight: float

    @classmethod
    def between(cls, workspace: Workspace, name: str, reference: str) -> Self:
        layouts = workspace.layout(name), workspace.layout(reference)
        steps = zip(*(History.read(layout.history).steps for layout in layouts), strict=True)
        ours, theirs = (load_file(layout.model / "model.safetensors") for layout in layouts)
        return cls(
            loss=max(abs(one.loss - other.loss) for one, other in steps),
            weight=max(float(abs(ours[key] - theirs[key]).max()) for key in theirs),
        )

    def __str__(self) -> str:
        return f"losses within {self.loss:.1e}, weights within {self.weight:.1e}"
