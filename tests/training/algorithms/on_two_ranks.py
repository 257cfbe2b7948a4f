"""Run under torchrun by test_preferences.py: trains each case, and saves its history."""

import sys
from pathlib import Path

from fournee.training import Trainer
from fournee.training.data.store import TokenStore
from tests.tiny import tiny_model

CASES = {"dpo": "ddp", "kto": "full"}


def train(root, objective, name, **hardware):
    data = TokenStore(root / "pairs")
    trainer = Trainer(
        tiny_model(),
        data,
        data,
        objective=objective,
        folder=root / name,
        sft_weight=0.5,
        steps=4,
        batch_size=5,
        lr=1e-2,
        eps=1e-4,
        hardware={"device": "cpu", "timeout_seconds": 180, **hardware},
    )
    trainer.train()
    if trainer.leads:
        trainer.history.write(root / name / "history.json")
    return trainer.history


if __name__ == "__main__":
    for objective, strategy in CASES.items():  # one rank needs a filler
        train(Path(sys.argv[1]), objective, objective, strategy=strategy, micro_batch_size=2)
