"""Holds one step of the engine against the model's own computation, one sample at a time."""

import numpy as np
import pytest
import torch

from fournee.training import Trainer
from fournee.training.sample import Sample
from tests.engines import Gradients, reference_loss
from tests.tiny import tiny_model


def lively(family="llama", **changes):
    """Weights large enough that attention to a wrong token would show in the loss."""
    model = tiny_model(family, **changes)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.15)
    return model.eval()


def tree_samples():
    """Twelve that branch from each other early and late, with a twin and a mere start."""
    draw = np.random.default_rng(0)
    rows = [draw.integers(3, 40, 30), draw.integers(3, 40, 20)]
    for parent, fork, more in [(0, 10, 25), (0, 25, 4), (1, 9, 30), (2, 30, 9), (4, 35, 2)] * 2:
        rows.append(np.concatenate([rows[parent][:fork], draw.integers(3, 40, more)]))
    rows[-2:] = rows[3], rows[2][:20]
    return [Sample(ids, (draw.random(len(ids)) < 0.6) | (ids == ids[-1])) for ids in rows]


def assert_matches_reference(model, store, hardware=None, tolerance=2e-5, callbacks=(), **settings):
    expected = reference_loss(model, store)
    expected.backward()
    wanted = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    seen = Gradients()
    summary = Trainer(
        model,
        store,
        steps=1,
        clip=0,
        hardware=hardware,
        callbacks=[*callbacks, seen],
        **{"batch_size": 12, **settings},
    ).train()
    assert summary.final_loss == pytest.approx(expected.item(), rel=tolerance)
    assert seen.by_name.keys() == wanted.keys()
    largest = max(gradient.abs().max().item() for gradient in wanted.values())
    for name, gradient in wanted.items():
        found = seen.by_name[name].cpu()
        torch.testing.assert_close(
            found, gradient.cpu(), atol=tolerance * largest, rtol=0, msg=name
        )
    return summary.method
