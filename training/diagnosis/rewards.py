"""Diagnoses of RL on rewards. Its loss is near 0 by construction, so these read its metrics."""

import math
from statistics import fmean, stdev
from typing import NamedTuple

from .past_run import Diagnosis, PastRun

_MIN_STEPS = 8
_NEARLY_ALL = 0.9
_LOW_ENTROPY = 0.05  # nats a token: the answers of a group are then mostly the same


class _Trend(NamedTuple):
    """A metric's mean over the first quarter of a run, and over the last."""

    start: float
    end: float
    noise: float  # two standard errors of their difference

    @property
    def rises(self) -> bool:
        return self.end - self.start > self.noise


def flat_rewards(run: PastRun) -> Diagnosis | None:
    """A task that has been learnt also ends with equal rewards, so the start must be flat too."""
    flat, reward = _trend(run, "flat_group_share"), _trend(run, "reward")
    if not (flat and reward) or reward.rises:
        return None
    if min(flat.start, flat.end) < _NEARLY_ALL:
        return None
    size = 2 * (run.train.sampling.group_size or 1)
    return Diagnosis(
        kind="flat_rewards",
        problem="The rewards are flat: nearly every group's answers score the same",
        evidence=f"{flat.end:.0%} of the last groups taught nothing, at a mean reward of "
        f"{reward.end:.3g}. The task is too hard or too easy, or the reward misreads answers.",
        remedy="Read the answers in the report, and give partial credit. Failing that, sample "
        f"{size} answers a prompt.",
        command=run.command("train.sampling.group_size", size),
    )


def collapsing_entropy(run: PastRun) -> Diagnosis | None:
    """Low entropy is not a fault if the held-out reward has risen with it."""
    entropy = _trend(run, "entropy")
    if not entropy or run.algorithm.imitates_answers or _held_out_rises(run):
        return None
    if entropy.end > min(_LOW_ENTROPY, entropy.start / 5):
        return None
    rate = f"{max(run.train.lr / 3, run.train.final_lr):.1g}"
    return Diagnosis(
        kind="collapsing_entropy",
        problem="Entropy has collapsed: the model no longer tries other answers",
        evidence=f"It fell from {entropy.start:.2g} to {entropy.end:.2g} nats a token.",
        remedy=f"Lower the rate to {rate}.",
        command=run.command("train.lr", rate),
    )


def growing_length(run: PastRun) -> Diagnosis | None:
    length, cut_off = _trend(run, "answer_tokens"), _trend(run, "cut_off_share")
    if not (length and cut_off and length.rises) or run.algorithm.imitates_answers:
        return None
    if length.end < 1.5 * length.start or cut_off.end < max(0.25, 2 * cut_off.start):
        return None
    longest = 2 * run.train.sampling.max_new_tokens
    return Diagnosis(
        kind="growing_length",
        problem="The answers grow until they are cut off",
        evidence=f"They went from {length.start:.0f} to {length.end:.0f} tokens, and "
        f"{cut_off.end:.0%} of the last ones were cut off.",
        remedy="If the report's answers ramble, add a reward for brevity. If they need the room, "
        f"allow {longest} tokens.",
        command=run.command("train.sampling.max_new_tokens", longest),
    )


def reward_hacking(run: PastRun) -> Diagnosis | None:
    reward = _trend(run, "reward")
    if not (reward and reward.rises and run.metrics and run.metrics.tasks):
        return None
    name, task = next(iter(run.metrics.tasks.items()))  # the one that matters most comes first
    if task.value > task.base:
        return None
    weight = 2 * run.train.grpo.kl_weight or 0.04
    return Diagnosis(
        kind="reward_hacking",
        problem="The reward rises, and the held-out metric does not",
        evidence=f"The reward went from {reward.start:.3g} to {reward.end:.3g}, while "
        f"{name.rpartition('/')[2]} on held-out prompts went from {task.base:.3g} to "
        f"{task.value:.3g}. The model may have found a gap in the reward.",
        remedy="Read the answers in the report, and close the gap. Failing that, keep the model "
        "nearer its start.",
        command=run.command("train.grpo.kl_weight", weight),
    )


CHECKS = (flat_rewards, collapsing_entropy, growing_length, reward_hacking)


def _trend(run: PastRun, metric: str) -> _Trend | None:
    values = [step.figures[metric] for step in run.history.steps if metric in step.figures]
    if len(values) < _MIN_STEPS:
        return None
    width = len(values) // 4
    first, last = values[:width], values[-width:]
    noise = 2 * math.hypot(stdev(first), stdev(last)) / math.sqrt(width)
    return _Trend(fmean(first), fmean(last), noise)


def _held_out_rises(run: PastRun) -> bool:
    rewards = [v.figures["reward"] for v in run.history.validations if "reward" in v.figures]
    return len(rewards) > 1 and rewards[-1] > rewards[0]
