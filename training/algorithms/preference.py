"""Learning from pairs (DPO, IPO, SimPO, ORPO) and from answers labelled good or bad (KTO)."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..sample import Preference, Sample
from ..settings.section import Section, setting
from .base import Loss, Objective, Scores, post_training_lr

if TYPE_CHECKING:
    from torch import Tensor

    from ..settings.model import ModelSettings

_NEARLY_CERTAIN = -1e-7  # a certain answer's odds are infinite


class PreferenceKeys(Section):
    beta: float | None = setting(
        None,
        "The scale of a preference objective's reward. By default 0.1, or 2.5 for simpo.",
        gt=0,
    )
    gamma: float | None = setting(None, "The margin that simpo asks for. By default 1.375.", ge=0)
    sft_weight: float | None = setting(
        None,
        "Add this much of the chosen answers' cross-entropy to a preference objective. By default "
        "0, or 1 for orpo.",
        ge=0,
    )
    label_smoothing: float = setting(
        0.0, "The share of preferences that are taken to be wrong.", ge=0, lt=0.5
    )
    bad_weight: float = setting(
        1.0, "In kto, the weight of a bad answer relative to a good one.", gt=0
    )


class AnswerScores(NamedTuple):
    """One value for each answer, summed over its targets."""

    log_prob: Tensor
    reference: Tensor
    length: Tensor

    @classmethod
    def of(cls, scores: Scores, reference: Sequence[float]) -> AnswerScores:
        return cls(scores.sums(), scores.tensor(reference), scores.tensor(scores.counts))

    def at(self, indices: slice | Tensor) -> AnswerScores:
        return AnswerScores(*(values[indices] for values in self))


class PreferenceObjective(Objective):
    """A step's loss is the mean over its examples."""

    train_keys = ("beta", "sft_weight", "label_smoothing")
    needs_reference = True
    reference_passes = 1
    fixed_lr_reason = "a preference loss keeps falling at rates that spoil the model's answers"

    def settings_error(self) -> str | None:
        noisy = f"neftune would add noise to the margins of {self.name}: drop it"
        return noisy if self.train.neftune else None

    def defaults(self, model: ModelSettings | None) -> dict[str, Any]:
        own = {"lr": post_training_lr(model), "beta": 0.1, "sft_weight": 0.0}
        return super().defaults(model) | own

    @property
    def beta(self) -> float:
        return self.train.beta or 0.0

    def reward(self, answers: AnswerScores) -> Tensor:
        """The implicit reward of each answer."""
        return self.beta * (answers.log_prob - answers.reference)

    def smoothed(self, as_labelled: Tensor, if_flipped: Tensor) -> Tensor:
        return as_labelled.lerp(if_flipped, self.train.label_smoothing).sum()

    def sft_term(self, good: AnswerScores, scores: Scores) -> Tensor:
        """Over a whole step, this comes to the mean cross-entropy of the good answers' targets."""
        weight = self.train.sft_weight or 0.0
        return -weight * good.log_prob.sum() / (scores.examples[0].good_targets or 1)

    def figures(self, **sides: AnswerScores) -> dict[str, Tensor]:
        rewards = {f"{side}_reward": self.reward(answers) for side, answers in sides.items()}
        return rewards | {f"{side}_log_prob": answers.log_prob for side, answers in sides.items()}


class PairObjective(PreferenceObjective):
    learns_from = "pairs"
    length_bias_remedy = ("train.objective", "simpo")

    @abstractmethod
    def pair_loss(self, chosen: AnswerScores, rejected: AnswerScores) -> Tensor: ...

    def flipped_loss(self, chosen: AnswerScores, rejected: AnswerScores) -> Tensor:
        """If the preference is wrong."""
        return self.pair_loss(rejected, chosen)

    def rewards_of(self, log_probs: Tensor, reference: Tensor, lengths: Tensor) -> Tensor:
        return self.reward(AnswerScores(log_probs, reference, lengths))

    def margin(self, chosen: AnswerScores, rejected: AnswerScores) -> Tensor:
        return self.reward(chosen) - self.reward(rejected)

    def loss(self, scores: Scores) -> Loss:
        answers = AnswerScores.of(
            scores, [side for pair in scores.examples for side in pair.reference]
        )
        chosen, rejected = answers.at(slice(0, None, 2)), answers.at(slice(1, None, 2))
        summed = self.smoothed(
            self.pair_loss(chosen, rejected), self.flipped_loss(chosen, rejected)
        )
        margin, shorter_by = self.margin(chosen, rejected), rejected.length - chosen.length
        figures = {
            "accuracy": wins(margin),
            "margin": margin,
            "shorter_wins": wins(shorter_by),
            "prefers_shorter": wins(margin * shorter_by),
        }
        figures |= self.figures(chosen=chosen, rejected=rejected)
        return Loss(summed + self.sft_term(chosen, scores), figures)


class DPO(PairObjective):
    """Direct preference optimisation (arXiv 2305.18290)."""

    name = "dpo"
    default_for = "pairs"

    def pair_loss(self, chosen: AnswerScores, rejected: AnswerScores) -> Tensor:
        return -_logsigmoid(self.margin(chosen, rejected))

    @property
    def first_loss(self) -> float | None:  # pyright: ignore[reportIncompatibleVariableOverride]
        """The model starts equal to its reference, so every margin is 0."""
        return None if self.train.sft_weight else math.log(2)


class IPO(PairObjective):
    """Identity preference optimisation (arXiv 2310.12036): the margin has a finite target."""

    name = "ipo"

    def reward(self, answers: AnswerScores) -> Tensor:
        return super().reward(answers) / answers.length

    def pair_loss(self, chosen: AnswerScores, rejected: AnswerScores) -> Tensor:
        return ((self.margin(chosen, rejected) - 0.5) / self.beta).square()


class _ReferenceFree(PairObjective):
    """The reward is an answer's mean log-probability."""

    needs_reference = False
    reference_passes = 0

    def reward(self, answers: AnswerScores) -> Tensor:
        return self.beta * answers.log_prob / answers.length


class SimPO(_ReferenceFree):
    """Simple preference optimisation (arXiv 2405.14734)."""

    name = "simpo"
    train_keys = (*PairObjective.train_keys, "gamma")
    length_bias_remedy = ("train.sft_weight", 1.0)

    def defaults(self, model: ModelSettings | None) -> dict[str, Any]:
        return super().defaults(model) | {"beta": 2.5, "gamma": 1.375}

    def pair_loss(self, chosen: AnswerScores, rejected: AnswerScores) -> Tensor:
        return -_logsigmoid(self.margin(chosen, rejected) - (self.train.gamma or 0.0))

    def flipped_loss(self, chosen: AnswerScores, rejected: AnswerScores) -> Tensor:
        return -_logsigmoid((self.train.gamma or 0.0) - self.margin(chosen, rejected))


class ORPO(_ReferenceFree):
    """Odds ratio preference optimisation (arXiv 2403.07691). The SFT term is its other half."""

    name = "orpo"

    def defaults(self, model: ModelSettings | None) -> dict[str, Any]:
        return super().defaults(model) | {"sft_weight": 1.0}

    def pair_loss(self, chosen: AnswerScores, rejected: AnswerScores) -> Tensor:
        return -self.beta * _logsigmoid(_log_odds(chosen) - _log_odds(rejected))


class _KLEstimate(Objective):
    """KTO's baseline: the log-ratio to the reference, on answers that belong to other prompts."""

    def sequences(self, example: Preference) -> Sequence[Sample]:
        return example.samples[1:]

    def loss(self, scores: Scores) -> Loss:
        log_ratios = scores.sums() - scores.tensor([each.reference[1] for each in scores.examples])
        return Loss(log_ratios.sum(), {"kl": log_ratios})


class KTO(PreferenceObjective):
    """Kahneman-Tversky optimisation (arXiv 2402.01306): each answer is labelled good or bad."""

    name = "kto"
    train_keys = (*PreferenceObjective.train_keys, "bad_weight")
    learns_from = default_for = "labels"
    prepass = _KLEstimate()
    reference_passes = 2

    def loss(self, scores: Scores) -> Loss:
        labels = [example.good for example in scores.examples]
        answers = AnswerScores.of(scores, [example.reference[0] for example in scores.examples])
        baseline = self.beta * max(scores.prepass["kl"], 0.0)
        signs = scores.tensor([1 if good else -1 for good in labels])
        margin = signs * (self.reward(answers) - baseline)
        weights = scores.tensor([1 if good else self.train.bad_weight for good in labels])
        summed = self.smoothed(weights * (-margin).sigmoid(), weights * margin.sigmoid())

        good, bad = (
            answers.at(scores.tensor([n for n, label in enumerate(labels) if label == side]).long())
            for side in (True, False)
        )
        figures = {"accuracy": wins(margin), "baseline": margin.new_full([1], baseline)}
        figures |= self.figures(chosen=good, rejected=bad)
        return Loss(summed + self.sft_term(good, scores), figures)


def wins(margin: Tensor) -> Tensor:
    """1 for a positive margin, 0 for a negative one, and a half for a tie."""
    return (margin.detach().sign() + 1) / 2


def _logsigmoid(x: Tensor) -> Tensor:
    return -(-x).logaddexp(x.new_zeros(()))


def _log_odds(answers: AnswerScores) -> Tensor:
    mean = (answers.log_prob / answers.length).clamp(max=_NEARLY_CERTAIN)
    return mean - (-mean.expm1()).log()
