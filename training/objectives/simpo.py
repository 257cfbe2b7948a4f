"""Simple preference optimisation (arXiv 2405.14734): mean log-probabilities, and no reference."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from .preference import Answers, PairObjective


class SimPO(PairObjective):
    name = "simpo"
    needs_reference = False

    def reward(self, answers: Answers) -> Tensor:
        return self.beta * answers.log_prob / answers.length

    def pair_loss(self, chosen: Answers, rejected: Answers) -> Tensor:
        return -logsigmoid(self.margin(chosen, rejected) - (self.recipe.gamma or 0.0))

    def flipped_loss(self, chosen: Answers, rejected: Answers) -> Tensor:
        return -logsigmoid((self.recipe.gamma or 0.0) - self.margin(chosen, rejected))
