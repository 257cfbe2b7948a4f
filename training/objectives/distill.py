"""Distillation (arXiv 2306.13649): at each token of an answer, predict as the teacher does."""

import math

import torch
from torch import Tensor

from .protocol import Loss, Scores
from .sampled import GuidedObjective


class Distill(GuidedObjective):
    name = "distill"
    needs_guide = True

    def score(self, log_chances: Tensor, guide: Tensor | None, targets: Tensor) -> Tensor:
        assert guide is not None
        student, teacher, share = log_chances, guide, self.recipe.distill.reverse
        if share in (0, 1):
            return -(_kl(student, teacher) if share else _kl(teacher, student))
        mixture = torch.logaddexp(student + math.log1p(-share), teacher + math.log(share))
        return -share * _kl(teacher, mixture) - (1 - share) * _kl(student, mixture)

    def loss(self, scores: Scores) -> Loss:
        return Loss(-scores.log_probs.sum())


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)
