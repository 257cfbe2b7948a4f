"""A small CNN learns which way the stripes in a noisy picture run, by SGD with momentum."""

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fournee.training import Trainer

DIRECTIONS = 4


def stripes(count: int) -> TensorDataset:
    direction = torch.randint(DIRECTIONS, (count,))
    angle = (direction * torch.pi / DIRECTIONS).view(-1, 1, 1, 1)
    y, x = torch.meshgrid(torch.arange(16), torch.arange(16), indexing="ij")
    waves = torch.sin(x * angle.cos() + y * angle.sin() + 2 * torch.pi * torch.rand_like(angle))
    return TensorDataset(waves + torch.randn_like(waves), direction)


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
        nn.MaxPool2d(2),
    )


def loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    pictures, direction = batch
    return nn.functional.cross_entropy(model(pictures), direction)


torch.manual_seed(0)
model = nn.Sequential(block(1, 8), block(8, 16), nn.Flatten(), nn.Linear(256, DIRECTIONS))
held_out = stripes(256)
# The rate is 0.1 x batch / 256 and falls along a cosine, unless it is given.
Trainer(
    model,
    stripes(2048),
    held_out,
    loss=loss,
    optimizer="sgd",
    passes=3,
    batch_size=64,
    weight_decay=1e-4,
).train()

pictures, direction = held_out.tensors
print(f"Held-out accuracy: {model.cpu()(pictures).argmax(1).eq(direction).float().mean():.3f}")
