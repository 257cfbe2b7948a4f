"""What the methods share that learn from the model's own answers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from ..sample import Group, Sample
from ..settings.section import Section, setting
from .base import Algorithm, HeldOut, MeanLoss, post_training_lr

if TYPE_CHECKING:
    from ..settings.model import ModelSettings


class SamplingSettings(Section):
    """How the model answers the prompts of a step."""

    group_size: int | None = setting(
        None, "Answers to each prompt. By default 8 for grpo, and 1 for distill.", ge=1
    )
    max_new_tokens: int = setting(256, "An answer is cut off after this many tokens.", ge=1)
    temperature: float = setting(
        1.0, "Divides the logits, both in sampling and in the loss.", gt=0, le=10
    )


class RewardKeys(Section):
    rewards: list[str] | dict[str, float] = setting(
        [],
        "Reward functions for grpo: built-in metrics and `file.py:function`s. A list is summed, "
        "and a mapping gives each a weight.",
    )
    reward_seconds: float = setting(
        10.0, "A reward that takes longer on one answer has failed on it.", gt=0, affects=()
    )

    @property
    def reward_weights(self) -> dict[str, float]:
        return self.rewards if isinstance(self.rewards, dict) else dict.fromkeys(self.rewards, 1.0)


class SamplingKeys(Section):
    sampling: SamplingSettings = setting(SamplingSettings(), "How grpo and distill sample.")


class Rollout(NamedTuple):
    """One sampled answer."""

    sample: Sample  # the prompt, and then the answer's tokens as the targets, with the stop token
    text: str
    stopped: bool  # the model ended it before the token limit
    entropy: float  # summed over its tokens
    reward: float | None = None  # None without `train.rewards`, or if one of them failed
    rewards: Mapping[str, float] = {}  # by name, unweighted
    failure: str = ""


Rollouts = Sequence[Sequence[Rollout]]
"""By prompt."""


class OnPolicy(Algorithm):
    """Each step samples a group of answers to each prompt, scores them with `train.rewards`, and
    makes one update on what `batch` keeps of them."""

    learns_from = "prompts"
    train_keys = ("sampling", "rewards", "reward_seconds")
    fixed_lr_reason = "a few steps of sampled answers are too noisy to rank learning rates"

    def settings_error(self) -> str | None:
        train = self.train
        if train.neftune:
            return f"neftune would add noise to the logits that {self.name} compares: drop it"
        if train.tokens or train.tokens_per_parameter or train.batch_tokens:
            return "steps, passes and batch_size count prompts here, as tokens are not known ahead"
        return None

    def defaults(self, model: ModelSettings | None) -> dict[str, Any]:
        own = {"lr": post_training_lr(model), "sampling": {"group_size": 8}}
        return super().defaults(model) | own

    def batch(self, rollouts: Rollouts) -> list[Group]:
        """What the step learns from, which may be nothing. Every device must make the same."""
        return as_groups(rollouts)

    def sequences(self, example: Group) -> Sequence[Sample]:
        return example.samples

    def weight(self, example: Group) -> float:
        if example.weight is None:
            return super().weight(example)
        return example.weight * len(example.samples)

    def validate(self, held_out: HeldOut) -> MeanLoss:
        """Minus the mean reward of greedy answers. With no rewards, the loss on sampled ones."""
        if not self.train.rewards:
            rollouts = held_out.rollouts(self.train.sampling.temperature)
            return held_out.mean_loss(self.batch(rollouts))._replace(figures=metrics_of(rollouts))
        rollouts = held_out.rollouts(temperature=0)
        metrics = metrics_of(rollouts)
        tokens = sum(each.sample.target_count for group in rollouts for each in group)
        return MeanLoss(0.0 - metrics.get("reward", math.nan), tokens, metrics)


def as_groups(rollouts: Rollouts) -> list[Group]:
    return [Group([each.sample for each in group]) for group in rollouts]


def metrics_of(rollouts: Rollouts) -> dict[str, float]:
    answers = [each for group in rollouts for each in group]
    tokens = sum(each.sample.target_count for each in answers)
    metrics = _reward_metrics(rollouts) | {
        "answer_tokens": tokens / len(answers),
        "cut_off_share": fmean(not each.stopped for each in answers),
    }
    if entropy := sum(each.entropy for each in answers):  # greedy answers have none
        metrics["entropy"] = entropy / tokens
    return metrics


def _reward_metrics(rollouts: Rollouts) -> dict[str, float]:
    answers = [each for group in rollouts for each in group]
    if not (scored := [each for each in answers if each.reward is not None]):
        return {}
    metrics = {"reward": fmean(each.reward or 0 for each in scored)}
    if len(names := dict.fromkeys(name for each in scored for name in each.rewards)) > 1:
        for name in names:  # without its folders, which would reveal local paths
            values = (each.rewards[name] for each in scored if name in each.rewards)
            metrics[f"reward {name.rpartition('/')[2]}"] = fmean(values)
    if len(rollouts[0]) > 1:
        distinct = ({each.reward for each in group} - {None} for group in rollouts)
        metrics["flat_group_share"] = fmean(len(rewards) < 2 for rewards in distinct)
    if len(scored) < len(answers):
        metrics["failed_reward_share"] = 1 - len(scored) / len(answers)
    return metrics
