"""How a classifier's best step is chosen."""

from dataclasses import replace

import pytest
import torch

from fournee.training import Trainer
from fournee.training.batching.examples import answered
from fournee.training.checkpoints.state import RunState
from fournee.training.data.store import write_store
from fournee.training.loop.validator import LABEL_ACCURACY, Validator
from fournee.training.records import ValidationRecord
from fournee.training.settings.interval import Interval
from tests.engines import random_store
from tests.tiny import tiny_model


def validator_of(engine, is_classifier):
    engine.setup = replace(engine.setup, is_classifier=is_classifier)
    return Validator(engine, RunState(), Interval(steps=1))


def test_accuracy_counts_the_rows_that_greedy_decoding_would_write(tmp_path):
    model, samples = tiny_model(), []
    for row in range(4):
        ids = [5 + row, 9, 11]
        for _ in range(3):
            ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
        ids[-1] += row == 0  # one wrong token, in one row
        samples.append(answered(ids[:3], ids[3:]))
    rows = write_store(tmp_path / "rows", samples, "chat", 64)
    engine = Trainer(model, rows, rows).engine
    plain, scored = (validator_of(engine, flag).validate() for flag in (False, True))
    assert scored.loss == pytest.approx(plain.loss, rel=1e-5)
    assert scored.figures[LABEL_ACCURACY] == 0.75


@pytest.mark.parametrize(
    ("right", "best"),
    [([20, 29, 28, 27], 4), ([20, 29, 25, 24], 2), ([29, 27, 25, 23], 2), ([30, 20, 30, 30], 4)],
)
def test_a_later_step_wins_unless_it_is_clearly_less_accurate(store, tmp_path, right, best):
    held_out = random_store(tmp_path / "thirty", rows=30)
    engine = Trainer(tiny_model(), store, held_out, validation={"tokens": 10**6}).engine
    validator = validator_of(engine, is_classifier=True)
    for step, count in enumerate(right, 1):
        figures = {LABEL_ACCURACY: count / 30}
        record = ValidationRecord(step=step, loss=step, tokens=1, seconds=0, figures=figures)
        validator.keep_if_best(record)
    assert validator.state.best_step == best
