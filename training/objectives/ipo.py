"""Identity preference optimisation (arXiv 2310.12036): the margin has a target, and stops there."""

from torch import Tensor

from .preference import Answers, PairObjective


class IPO(PairObjective):
    name = "ipo"

    def reward(self, answers: Answers) -> Tensor:
        return super().reward(answers) / answers.length

    def pair_loss(self, chosen: Answers, rejected: Answers) -> Tensor:
        return ((self.margin(chosen, rejected) - 0.5) / self.beta).square()
