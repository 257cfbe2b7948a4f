"""A GRU sequence-to-sequence model learns to reverse digits, with teacher forcing that fades."""

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fournee.training import Callback, Trainer

START, STEPS = 10, 250


class Reverser(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.embedding = nn.Embedding(START + 1, width)
        self.encoder = nn.GRU(width, width, batch_first=True)
        self.decoder = nn.GRUCell(width, width)
        self.head = nn.Linear(width, START)
        self.forcing = 1.0  # the chance that the decoder is fed the right digit, not its own

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        state = self.encoder(self.embedding(source))[1][0]
        previous, logits = torch.full_like(source[:, 0], START), []
        for right in target.unbind(1):
            state = self.decoder(self.embedding(previous), state)
            logits.append(self.head(state))
            forced = self.training and torch.rand(()) < self.forcing
            previous = right if forced else logits[-1].argmax(-1)
        return torch.stack(logits, dim=-1)


class FadingTeacher(Callback):
    def on_step_start(self, step: int) -> None:
        model.forcing = 1 - step / STEPS


def reversals(count: int) -> TensorDataset:
    digits = torch.randint(START, (count, 4))
    return TensorDataset(digits, digits.flip(1))


def loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    source, target = batch
    return nn.functional.cross_entropy(model(source, target), target)


torch.manual_seed(0)
model, held_out = Reverser(), reversals(256)
Trainer(
    model,
    reversals(8192),
    held_out,
    loss=loss,
    callbacks=[FadingTeacher()],
    steps=STEPS,
    batch_size=32,
    lr=1e-3,
    weight_decay=0.01,
    clip=5,
    schedule="plateau",
    validation={"every": 50},
).train()

source, target = held_out.tensors
print(f"Held-out accuracy: {model.cpu()(source, target).argmax(1).eq(target).float().mean():.3f}")
