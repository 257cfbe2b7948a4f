"""Holds one step of the engine against the model's own computation, one sample at a time."""

import pytest
import torch

from fournee.training import Trainer
from tests.engines import Gradients, reference_loss
from tests.tiny import tiny_model


def lively(family="llama", **changes):
    """Weights large enough that attention to a wrong token would show in the loss."""
    model = tiny_model(family, **changes)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.15)
    return model.eval()


def assert_matches_reference(model, store, hardware=None, tolerance=2e-5, callbacks=(), **settings):
    expected = reference_loss(model, store)
    expected.backward()
    wanted = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    seen = Gradients()
    summary = Trainer(
        model,
        store,
        steps=1,
        batch_size=12,
        clip=0,
        hardware=hardware,
        callbacks=[*callbacks, seen],
        **settings,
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
