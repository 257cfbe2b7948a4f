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
    """Keeps what each hook was last given."""

    def __init__(self, die_at=None):
        self.steps, self.given, self.die_at = [], {}, die_at

    def on_train_start(self, run):
        self.given["run"] = run

    def on_step_end(self, record):
        self.steps.append(record.step)
        self.given["step"] = record

    def on_validation(self, record):
        self.given["validation"] = record

    def on_event(self, event):
        self.given["event"] = event

    def on_checkpoint(self, step, folder):
        if step == self.die_at:
            os._exit(0)


def fine_tune(root, witness, folder="run"):
    """Trains `root`/model on `root`/chats.jsonl. Returns all that the library handed out."""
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
    summary = trainer.train()
    trainer.save(root / f"{folder}-tuned", tokenizer)
    return witness.given | {
        "summary": summary,
        "history": trainer.history,
        "tokens": tokens,
        "data": tokens.summary,
    }


def measure(root):
    from fournee.training import ModelShape, detect_devices, estimate_memory

    shape = ModelShape.of(load(str(root / "model"))[0])
    return {"shape": shape, "memory": estimate_memory(shape, 64), "devices": detect_devices("cpu")}
