"""A user's own code, written against the release."""

import os

from fournee.training import Callback, Trainer, load, load_tokens

# Lies in the stored workspaces as watch.py.
WATCHER = """\
import os
import time

from fournee.training import Callback


class Watcher(Callback):
    def on_step_end(self, record):
        with open("steps.txt", "a") as steps:
            print(record.step, file=steps)
        if os.environ.get("HANG_AT") == str(record.step):
            time.sleep(600)
"""


class Witness(Callback):
    """Records the steps that were trained, and can die at a checkpoint."""

    def __init__(self, die_at=None):
        self.steps, self.die_at = [], die_at

    def on_step_end(self, record):
        self.steps.append(record.step)

    def on_checkpoint(self, step, folder):
        if step == self.die_at:
            os._exit(0)


def fine_tune(root, witness, folder="run"):
    """Trains `root`/model on `root`/chats.jsonl."""
    model, tokenizer = load(str(root / "model"))
    tokens = load_tokens(root / "chats.jsonl", tokenizer, cache=root / "cache", max_length=64)
    trainer = Trainer(
        model,
        tokens.train,
        tokens.validation,
        steps=8,
        batch_size=4,
        lr=1e-2,
        folder=root / folder,
        checkpoint={"every": 4},
        callbacks=[witness],
    )
    trainer.train()
    trainer.save(root / f"{folder}-tuned", tokenizer)
