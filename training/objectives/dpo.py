"""Direct preference optimisation (arXiv 2305.18290). Its first loss is ln 2."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from .preference import Answers, PairObjective


class DPO(PairObjective):
    name = "dpo"

    def pair_loss(self, chosen: Answers, rejected: Answers) -> Tensor:
        return -logsigmoid(self.margin(chosen, rejected))
