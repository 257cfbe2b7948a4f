"""Odds ratio preference optimisation (arXiv 2403.07691). The SFT term is its other half."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from .preference import Answers, PairObjective

_NEARLY_CERTAIN = -1e-7  # a certain answer's odds are infinite


class ORPO(PairObjective):
    name = "orpo"
    needs_reference = False

    def reward(self, answers: Answers) -> Tensor:
        return self.beta * answers.log_prob / answers.length

    def pair_loss(self, chosen: Answers, rejected: Answers) -> Tensor:
        return -self.beta * logsigmoid(_log_odds(chosen) - _log_odds(rejected))


def _log_odds(answers: Answers) -> Tensor:
    mean = (answers.log_prob / answers.length).clamp(max=_NEARLY_CERTAIN)
    return mean - (-mean.expm1()).log()
