"""What the sampler is asked for, and how a token is chosen."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor


@dataclass
class Request:
    """One answer to one prompt, and as much of it as is written."""

    prompt: list[int]
    draws: np.ndarray
    """A number in [0, 1) for each token that there is room for."""
    stops: list[int]
    ids: list[int] = field(default_factory=list)
    """With the stop token, once it has come."""
    entropy: float = 0.0
    """Summed over `ids`, in nats. A greedy answer has none."""

    @property
    def stopped(self) -> bool:
        return bool(self.ids) and self.ids[-1] in self.stops

    @property
    def done(self) -> bool:
        return self.stopped or len(self.ids) == len(self.draws)

    @property
    def most_tokens(self) -> int:
        return len(self.prompt) + len(self.draws)


def extend(requests: list[Request], logits: Tensor, temperature: float) -> None:
    """Give each request its next token, from its row of `logits` and its own random numbers."""
    if not temperature:
        tokens, entropies = logits.argmax(-1).tolist(), [0.0] * len(requests)
    else:
        log_chances = (logits.float() / temperature).log_softmax(-1).clamp_(min=-1e4)
        chances = log_chances.exp()
        cumulative = chances.cumsum(-1)
        draws = chances.new_tensor([[request.draws[len(request.ids)]] for request in requests])
        picked = torch.searchsorted(cumulative, draws * cumulative[:, -1:])
        tokens = picked[:, 0].clamp_(max=logits.shape[-1] - 1).tolist()
        entropies = log_chances.mul_(chances).sum(-1).neg_().tolist()
    for request, token, entropy in zip(requests, tokens, entropies, strict=True):
        request.ids.append(token)
        request.entropy += entropy
