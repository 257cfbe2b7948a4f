"""Callbacks for `train.callbacks` that watch and disturb a run from within.

The saboteur reports how the model is held, and strikes once for each order that `sabotage` leaves.
"""

import json
import os
import signal
import time
from pathlib import Path

import psutil

from fournee.training.callbacks import Callback

CALLBACK = f"{__file__}:Saboteur"
DAWDLER = f"{__file__}:Dawdler"


def sabotage(root, step, victim, how):
    """`victim` is "launcher" or a rank's number, and `how` is a signal's name."""
    (root / "sabotage.json").write_text(json.dumps([step, victim, how]))


def holding(root):
    """Of the last training: its strategy, devices, process ids, and the first rank's share."""
    return json.loads((root / "holding.json").read_text())


class Saboteur(Callback):
    def on_train_start(self, run):
        parameters = list(run.model.parameters())
        held = sum((p.to_local() if hasattr(p, "to_local") else p).numel() for p in parameters)
        facts = {
            "strategy": run.method.placement.strategy,
            "devices": run.method.placement.devices,
            "share": held / sum(p.numel() for p in parameters),
            "first_step": len(run.history.steps) + 1,
            "ranks": [process.pid for process in _ranks().values()],
        }
        Path("holding.json").write_text(json.dumps(facts))

    def on_step_end(self, record):
        path = Path("sabotage.json")
        step, victim, how = json.loads(path.read_text()) if path.exists() else (None, None, None)
        if step == record.step:
            path.unlink()
            os.kill(
                os.getppid() if victim == "launcher" else _ranks()[victim].pid, signal.Signals[how]
            )


class Dawdler(Callback):
    """Makes a tiny run last long enough for something outside to happen to it."""

    def on_step_end(self, record):
        time.sleep(0.4)


def _ranks():
    if "RANK" not in os.environ:
        return {0: psutil.Process()}
    run = os.environ["TORCHELASTIC_RUN_ID"]
    siblings = [p for p in psutil.Process().parent().children() if p.status() != "zombie"]
    ours = [p for p in siblings if p.environ().get("TORCHELASTIC_RUN_ID") == run]
    return {int(process.environ()["RANK"]): process for process in ours}
