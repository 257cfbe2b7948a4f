"""Random token data, and the plain computation that the engine must agree with."""

import numpy as np
import torch

from fournee.training import Callback
from fournee.training.data.store import write_store
from fournee.training.sample import Sample
from tests.tiny import VOCABULARY

PREFIX = np.arange(10, 22)


def random_samples(rows=12, seed=0):
    """Long and short rows behind one prefix, with scattered targets and unsupervised tails."""
    draw = np.random.default_rng(seed)
    for _ in range(rows):
        ids = np.concatenate([PREFIX, draw.integers(3, VOCABULARY // 8, draw.integers(3, 40))])
        mask = draw.random(len(ids)) < 0.6
        mask[: len(PREFIX)], mask[len(PREFIX) + 1] = False, True
        yield Sample(ids, mask)


def random_pairs(rows=12, seed=0):
    """Each prompt with a chosen answer of low tokens, and then a rejected one of higher ones."""
    draw = np.random.default_rng(seed)
    for _ in range(rows):
        prompt = np.concatenate([PREFIX, draw.integers(3, 40, draw.integers(3, 20))])
        for lowest in (3, 20):
            ids = np.concatenate([prompt, draw.integers(lowest, lowest + 20, draw.integers(2, 12))])
            yield Sample(ids, np.arange(len(ids)) >= len(prompt))


def random_store(folder, rows=12, seed=0):
    return write_store(folder, random_samples(rows, seed), "chat", 64)


def target_log_probs(model, sample):
    """One sample through the model's own forward pass, with the softmax in fp64."""
    ids, mask = torch.tensor(sample.ids, device=model.device), torch.tensor(sample.mask[1:])
    logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1].double()
    return -torch.nn.functional.cross_entropy(logits[mask], ids[1:][mask], reduction="none")


def reference_loss(model, samples):
    return -torch.cat([target_log_probs(model, sample) for sample in samples]).mean()


def same_weights(one, other):
    return all(torch.equal(a, b) for a, b in zip(one.parameters(), other.parameters(), strict=True))


class Gradients(Callback):
    """Keeps the first step's gradients."""

    def on_train_start(self, run):
        self.model, self.by_name = run.model, None

    def on_step_end(self, record):
        trained = [(n, p) for n, p in self.model.named_parameters() if p.grad is not None]
        self.by_name = self.by_name or {name: p.grad.clone() for name, p in trained}


class Crash(Callback):
    """Ends training as Ctrl-C would, with no save."""

    def __init__(self, step):
        self.step = step

    def on_step_start(self, step):
        if step == self.step:
            raise KeyboardInterrupt


def cramped(model, room):
    """Runs out of memory on more than `room` tokens, or ten times that with recomputation."""
    layer = model.model.layers[0]

    def allocate(module, inputs):
        recomputing = "forward" in vars(layer)
        if torch.is_grad_enabled() and inputs[0].shape[1] > room * (10 if recomputing else 1):
            torch.empty(2**60, dtype=torch.uint8)

    model.model.norm.register_forward_pre_hook(allocate)
    return model
