"""What the sampler is asked for, and how a token is drawn."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor


@dataclass
class Request:
    """One answer to one prompt, and the tokens generated so far."""

    prompt: list[int]
    draws: np.ndarray
    """A number in [0, 1) for each token that it may generate."""
    stops: list[int]
    """The same for all requests that are sampled together."""
    ids: list[int] = field(default_factory=list)
    """With the stop token, once it has come."""
    entropy: float = 0.0
    """Summed over `ids`, in nats. A greedy answer has none."""

    @property
    def stopped(self) -> bool:
        return bool(self.ids) and self.ids[-1] in self.stops

    @property
    def done(self) -> bool:
        return self.stopped or not self.remaining

    @property
    def remaining(self) -> int:
        return len(self.draws) - len(self.ids)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.ids)

    @property
    def max_length(self) -> int:
        return len(self.prompt) + len(self.draws)


def draw(logits_BV: Tensor, draws_B: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Each row's token and entropy, by inverse transform sampling. It uses no random generator
    and never waits for the device, so a CUDA graph can hold it."""
    if not temperature:
        return logits_BV.argmax(-1), torch.zeros_like(draws_B)
    logprobs = (logits_BV.float() / temperature).log_softmax(-1).clamp_(min=-1e4)
    probabilities = logprobs.exp()
    cumulative = probabilities.cumsum(-1)
    tokens = torch.searchsorted(cumulative, draws_B[:, None] * cumulative[:, -1:])[:, 0]
    return tokens.clamp_(max=logits_BV.shape[-1] - 1), logprobs.mul_(probabilities).sum(-1).neg_()


def extend(requests: list[Request], logits_BV: Tensor, temperature: float) -> None:
    """Give each request its next token, from its row of the logits and its own random numbers."""
    draws_B = torch.tensor([r.draws[len(r.ids)] for r in requests], dtype=torch.float32)
    tokens, entropies = draw(logits_BV, draws_B.to(logits_BV.device), temperature)
    for request, token, entropy in zip(requests, tokens.tolist(), entropies.tolist(), strict=True):
        request.ids.append(token)
        request.entropy += entropy
