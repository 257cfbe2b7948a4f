"""The answers that a step sampled: what there is to learn from them, and what they measure."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from ..objectives.grpo import GRPO
from ..objectives.sampled import Group
from ..records import ShownAnswer
from ..sampling.requests import Request
from ..scoring.rewards import RewardResult

_SHOWN_CHARACTERS = 600


class Rollout(NamedTuple):
    request: Request
    text: str
    verdict: RewardResult = RewardResult(None)


Rollouts = Sequence[Sequence[Rollout]]
"""By prompt."""


def groups_to_imitate(rollouts: Rollouts) -> list[Group]:
    return [
        _group(own, [0.0] * len(own), fmean(len(r.request.ids) for r in own)) for own in rollouts
    ]


def groups_to_reinforce(rollouts: Rollouts, grpo: GRPO) -> list[Group]:
    """Answers with no advantage have no gradient, unless there is a KL term. They are left out,
    and those that stay carry their share of the divisor."""
    settings, tokens, kept = grpo.recipe.grpo, 0, []
    for own in rollouts:
        scored = [(each, each.verdict.total) for each in own if each.verdict.total is not None]
        advantages = grpo.advantages([total for _, total in scored])
        learnt = [
            (each, advantage)
            for (each, _), advantage in zip(scored, advantages, strict=True)
            if each.request.stopped or settings.cut_off == "keep"
        ]
        tokens += sum(len(each.request.ids) for each, _ in learnt)
        if useful := [pair for pair in learnt if pair[1] or settings.kl_weight]:
            kept.append(useful)
    if not kept:  # one token that counts for nothing keeps the step like any other, on every device
        first = rollouts[0][0].request
        return [Group(first.prompt[:1], [first.ids[:1]], [0.0], math.inf)]
    if settings.loss == "dr_grpo":
        tokens = sum(map(len, rollouts)) * grpo.recipe.sampling.max_new_tokens
    weight = tokens / sum(map(len, kept))
    return [_group([each for each, _ in own], [a for _, a in own], weight) for own in kept]


def figures_of(rollouts: Rollouts) -> dict[str, float]:
    requests = [each.request for own in rollouts for each in own]
    tokens = sum(len(request.ids) for request in requests)
    figures = _reward_figures(rollouts) | {
        "answer_tokens": tokens / len(requests),
        "cut_off_share": fmean(not request.stopped for request in requests),
    }
    if entropy := sum(request.entropy for request in requests):  # greedy answers have none
        figures["entropy"] = entropy / tokens
    return figures


def failures_in(rollouts: Rollouts) -> list[str]:
    return [each.verdict.failure for own in rollouts for each in own if each.verdict.failure]


def shown(prompt: str, own: Sequence[Rollout]) -> list[ShownAnswer]:
    """A group's best answer, and its worst."""
    ranked = sorted(own, key=lambda each: (each.verdict.total is None, -(each.verdict.total or 0)))
    return [
        ShownAnswer(
            prompt=prompt[-_SHOWN_CHARACTERS:],
            text=each.text[:_SHOWN_CHARACTERS],
            reward=each.verdict.total,
        )
        for each in (ranked[:1] + ranked[1:][-1:])
    ]


def _reward_figures(rollouts: Rollouts) -> dict[str, float]:
    verdicts = [each.verdict for own in rollouts for each in own]
    if not (scored := [verdict for verdict in verdicts if verdict.total is not None]):
        return {}
    figures = {"reward": fmean(verdict.total or 0 for verdict in scored)}
    if len(names := dict.fromkeys(name for verdict in scored for name in verdict.parts)) > 1:
        for name in names:  # without its folders, which tell of the machine
            parts = (verdict.parts[name] for verdict in scored if name in verdict.parts)
            figures[f"reward {name.rpartition('/')[2]}"] = fmean(parts)
    if len(rollouts[0]) > 1:
        totals = ({each.verdict.total for each in own} - {None} for own in rollouts)
        figures["flat_group_share"] = fmean(len(distinct) < 2 for distinct in totals)
    if len(scored) < len(verdicts):
        figures["failed_reward_share"] = 1 - len(scored) / len(verdicts)
    return figures


def _group(own: Sequence[Rollout], advantages: list[float], weight: float) -> Group:
    return Group(own[0].request.prompt, [each.request.ids for each in own], advantages, weight)
