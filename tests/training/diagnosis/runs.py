"""Real tiny runs, trained in this process."""

import numpy as np

from fournee.training.data.store import write_store
from fournee.training.sample import Sample
from fournee.training.trainer import Trainer
from tests.tiny import VOCABULARY, tiny_model
from tests.training.planning.profiles import experiment


def counting(folder, rows, seed, noise=0.2):
    """Rows that count up, with some tokens at random: a rule to learn, and noise to memorise."""
    draw = np.random.default_rng(seed)

    def sample():
        length = draw.integers(8, 24)
        ids = (draw.integers(40) + np.arange(length)) % 40 + 3
        ids = np.where(draw.random(length) < noise, draw.integers(3, VOCABULARY, length), ids)
        return Sample(ids, np.ones(length, bool))

    return write_store(folder, (sample() for _ in range(rows)), "chat", 32)


def trained(data, held_out, callbacks=(), **sections):
    """The history, summary and settings of a run."""
    usual = {"steps": 60, "batch_size": 8, "lr": 5e-3}
    train = usual | sections.pop("train", {})
    trainer = Trainer(tiny_model(), data, held_out, callbacks=callbacks, **sections, **train)
    summary = trainer.train()
    sections.pop("folder", None)
    return trainer.history, summary, experiment(train=train, **sections)
