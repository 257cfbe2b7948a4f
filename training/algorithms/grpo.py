"""Group relative policy optimisation (arXiv 2402.03300): reinforce answers that beat their group.

Each batch makes one update, so the importance ratio is 1 and is never clipped. Validation is the
mean reward of greedy answers.
"""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any, Literal

from ..sample import Group
from ..settings.section import Section, setting
from .base import Loss, Scores
from .on_policy import OnPolicy, Rollouts

if TYPE_CHECKING:
    from ..settings.model import ModelSettings

_STD_EPSILON = 1e-4


class GrpoSettings(Section):
    """The variants of GRPO's loss."""

    loss: Literal["dapo", "dr_grpo"] = setting(
        "dapo",
        "dapo divides by the step's answer tokens. dr_grpo divides by the most that there could "
        "be, and does not divide advantages by their standard deviation.",
    )
    kl_weight: float = setting(
        0.0, "Add this much of the KL divergence from the starting model.", ge=0
    )
    cut_off: Literal["keep", "ignore"] = setting(
        "keep",
        "An answer that is cut off is scored as it stands and counts in its group's mean. keep "
        "also learns from it, and ignore leaves it out of the loss.",
    )


class GrpoKeys(Section):
    grpo: GrpoSettings = setting(GrpoSettings(), "More settings for `objective: grpo`.")


class GRPO(OnPolicy):
    name = "grpo"
    train_keys = (*OnPolicy.train_keys, "grpo")
    implied_by = "rewards"
    validation_passes = 0
    loss_shows_progress = False  # advantages sum to 0, so it stays near 0

    def settings_error(self) -> str | None:
        if not self.train.rewards:
            return 'rewards is empty, and grpo needs one, as in [final_number, "reward.py:reward"]'
        if self.train.sampling.group_size == 1:
            return "sampling.group_size is 1, and grpo compares the answers of a group: raise it"
        return super().settings_error()

    def defaults(self, model: ModelSettings | None) -> dict[str, Any]:
        return super().defaults(model) | {"batch_size": 8}

    @property
    def needs_reference(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.train.grpo.kl_weight > 0

    def batch(self, rollouts: Rollouts) -> list[Group]:
        """An answer with no advantage has no gradient, unless there is a KL term. Such answers are
        dropped, and the others carry their share of the divisor."""
        settings, divisor, groups = self.train.grpo, 0, []
        for group in rollouts:
            scored, kept = [each for each in group if each.reward is not None], []
            advantages = self.advantages([each.reward or 0.0 for each in scored])
            for rollout, advantage in zip(scored, advantages, strict=True):
                if rollout.stopped or settings.cut_off == "keep":
                    divisor += rollout.sample.target_count
                    if advantage or settings.kl_weight:
                        kept.append(rollout.sample.with_values(advantage=advantage))
            if kept:
                groups.append(kept)
        if settings.loss == "dr_grpo":
            divisor = sum(map(len, rollouts)) * self.train.sampling.max_new_tokens
        answers = sum(map(len, groups))
        return [Group(samples, weight=divisor / answers) for samples in groups]

    def advantages(self, rewards: Sequence[float]) -> list[float]:
        """Exactly 0 where all rewards are equal, however their mean rounds."""
        if len(set(rewards)) < 2:
            return [0.0] * len(rewards)
        mean = fmean(rewards)
        scale = stdev(rewards) + _STD_EPSILON if self.train.grpo.loss == "dapo" else 1.0
        return [(reward - mean) / scale for reward in rewards]

    def loss(self, scores: Scores) -> Loss:
        log_probs, losses, figures = scores.log_probs, -scores.values["advantage"], {}
        if scores.ref_log_probs is not None:
            log_ratio = scores.ref_log_probs - log_probs
            figures["kl"] = log_ratio.expm1() - log_ratio  # the k3 estimator
            losses = losses + self.train.grpo.kl_weight * figures["kl"]
        ratio = (log_probs - log_probs.detach()).exp()  # 1, with the policy gradient
        return Loss((ratio * losses).sum(), figures)
