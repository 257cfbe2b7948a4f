"""Group relative policy optimisation (arXiv 2402.03300): answers that beat their group gain.

Each batch makes one update, so the ratio to the model that sampled it is 1 and is never clipped.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..recipe import Recipe
from .preference import beside
from .protocol import Loss, Scores
from .sampled import GuidedObjective

_LEAST_DEVIATION = 1e-4


class GRPO(GuidedObjective):
    name = "grpo"

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.needs_guide = recipe.grpo.kl_weight > 0

    def advantages(self, rewards: Sequence[float]) -> list[float]:
        """Exactly 0 where all rewards are equal, however their mean rounds."""
        if len(set(rewards)) < 2:
            return [0.0] * len(rewards)
        leads = np.array(rewards) - np.mean(rewards)
        if self.recipe.grpo.loss == "dapo":
            leads /= leads.std(ddof=1) + _LEAST_DEVIATION
        return leads.tolist()

    def score(self, log_chances: Tensor, guide: Tensor | None, targets: Tensor) -> Tensor:
        models = [log_chances] if guide is None else [log_chances, guide]
        return torch.cat([each.gather(-1, targets[:, None]) for each in models], -1)

    def loss(self, scores: Scores) -> Loss:
        own = scores.log_probs[:, 0]
        advantages = [each for group in scores.examples for each in group.advantages]
        losses, figures = -beside(own, np.repeat(advantages, scores.counts)), {}
        if self.needs_guide:
            gap = scores.log_probs[:, 1] - own
            figures["kl"] = gap.expm1() - gap
            losses = losses + self.recipe.grpo.kl_weight * figures["kl"]
        return Loss(((own - own.detach()).exp() * losses).sum(), figures)
