"""Supervised fine-tuning and pretraining: the mean cross-entropy of a step's targets."""

from typing import final

from .protocol import Loss, Objective, Scores


@final
class SFT(Objective):
    """Every target has the same slope, so the head can work out its gradients going forward."""

    name = "sft"

    def loss(self, scores: Scores) -> Loss:
        return Loss(-scores.log_probs.sum())
