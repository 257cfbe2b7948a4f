"""Samples and scores the answers that an on-policy algorithm learns from."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from ..algorithms.base import Loss, Objective, Scores
from ..algorithms.on_policy import OnPolicy, Rollout, Rollouts, as_groups, metrics_of
from ..batching.examples import Examples, Groups, Prompts, answered
from ..batching.loader import Loader, Prepare, StepBatch
from ..batching.micro_batches import MicroBatchLimits
from ..data.row import Row
from ..distributed.wrapping import Unwrapped
from ..errors import Stopped, UserError
from ..forward.cpu.products import matmul_backend
from ..forward.language_model import LanguageModelWithLoss
from ..optim.precision import Precision
from ..planning.memory_estimate import ANSWERS_AT_ONCE
from ..records import Event, OnEvent, ShownAnswer
from ..sample import Group, Sample
from ..sampling.requests import Request
from ..sampling.sampler import answer_of, check_sampler, complete, requests_for
from ..scoring.built_in import Fields
from ..scoring.reader import read_response
from ..scoring.rewards import Rewards
from .setup import Setup

_SHOWN_STEPS = 10  # of a run, whose answers its history keeps
_SHOWN_CHARACTERS = 600


class RolloutSampler:
    """Each device answers its share of the prompts, and all of them then have every answer."""

    stop: Stopped | None = None
    """The reason to save and stop after this step, once there is one."""

    def __init__(
        self, module: LanguageModelWithLoss, setup: Setup, parallel: Unwrapped, precision: Precision
    ) -> None:
        assert isinstance(setup.algorithm, OnPolicy) and isinstance(setup.examples, Prompts)
        self.algorithm, self.prompts, self.recipe = setup.algorithm, setup.examples, setup.recipe
        self.module, self.parallel, self.precision = module, parallel, precision
        self.world, self.tokenizer = parallel.world, setup.tokenizer
        self.rewards = Rewards(self.recipe.reward_weights, self.recipe.reward_seconds)
        self._batch_size = ANSWERS_AT_ONCE[self.world.device.type]
        model = parallel.gathered().model
        with self._decoding():
            self._trial = check_sampler(model)
        module.fallbacks += self._trial.fallbacks

    def draw(self, step: int, last: int, indices: np.ndarray, on_event: OnEvent) -> Prepare:
        """Sample the step's answers once, and let the algorithm make its batch of them."""
        sampling = self.recipe.sampling
        self.rewards.begin_step(step, last)
        rollouts = self.sample(
            self.prompts, indices, step, sampling.group_size or 1, sampling.temperature
        )
        self._report_failures(rollouts, step, on_event)
        groups = self.algorithm.batch(rollouts)
        first_prompt = self.prompts.store.row(indices[0]).prompt or ""
        is_shown = step in (1, last) or step % math.ceil(last / _SHOWN_STEPS) == 0
        totals = {
            "samples": len(indices),
            "tokens": sum(group.size for group in as_groups(rollouts)),
            "figures": metrics_of(rollouts),
            "answers": _best_and_worst(first_prompt, rollouts[0]) if is_shown else [],
        }
        return lambda limits: replace(self._prepare(groups, rollouts, limits), **totals)

    def longest_batch(self, indices: np.ndarray, limits: MicroBatchLimits) -> StepBatch:
        """Each prompt with an answer of the greatest length, as the algorithm would batch it."""
        rollouts = [
            [Rollout(self.prompts.get(int(index)), "", True, 0.0, reward) for reward in (1.0, 0.0)]
            for index in indices
        ]
        batch = self.algorithm.batch(rollouts)
        return self._prepare([Group(g.samples[:1], g.weight) for g in batch], rollouts, limits)

    def sample(
        self, prompts: Examples, indices: np.ndarray, step: int, group_size: int, temperature: float
    ) -> Rollouts:
        """An answer follows from the weights, the seed, the step and its index in the step."""
        assert isinstance(prompts, Prompts)
        world, recipe, store = self.world, self.recipe, prompts.store
        model = self.parallel.gathered().model
        asked = [ids for index in indices for ids in group_size * [store.prompt(index).tolist()]]
        length, seed = recipe.sampling.max_new_tokens, (recipe.seed, step)
        requests = requests_for(model, self.tokenizer, asked, length, seed)
        own = {
            number: requests[number * group_size :][:group_size]
            for number in range(world.rank, len(indices), world.size)
        }
        self.module.zero_grad()  # the last step's have been applied, and the cache needs the room
        with self._decoding():
            flat = [request for group in own.values() for request in group]
            complete(model, flat, temperature, self._batch_size, trial=self._trial)

        scored = {n: self._scored(group, store.row(indices[n])) for n, group in own.items()}
        everyone = {n: group for part in world.gather(scored) for n, group in part.items()}
        return [everyone[number] for number in range(len(indices))]

    def _prepare(
        self, groups: list[Group], rollouts: Rollouts, limits: MicroBatchLimits
    ) -> StepBatch:
        algorithm = self.algorithm
        if not (groups := [group for group in groups if group.samples]):
            ids = rollouts[0][0].sample.ids
            groups, algorithm = [Group([answered(ids[:1], ids[1:2])])], _NothingToLearn()
        examples = Groups(groups, limits.tokens)
        loader = Loader(examples, self.module, self.world, algorithm)
        return loader.prepare(np.arange(len(examples)), limits)

    def _scored(self, requests: list[Request], row: Row) -> list[Rollout]:
        texts = [answer_of(request, self.tokenizer).text for request in requests]
        answers = list(zip(requests, texts, strict=True))
        group = [Rollout(answered(r.prompt, r.ids), t, r.stopped, r.entropy) for r, t in answers]
        if not self.rewards.weights:
            return group
        responses = [read_response(text, self.tokenizer, r.prompt, r.ids) for r, text in answers]
        scores = self.rewards.score(responses, _reward_fields(row), row.where)
        return [
            rollout._replace(reward=score.total, rewards=score.parts, failure=score.failure)
            for rollout, score in zip(group, scores, strict=True)
        ]

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        precision = self.precision
        with (
            self.module.weights_cast(precision.dtype),
            matmul_backend(precision.device),
            precision.autocast(),
        ):
            yield

    def _report_failures(self, rollouts: Rollouts, step: int, on_event: OnEvent) -> None:
        """A step continues without the answers that a reward failed on. With none left, the run
        saves and stops, since it would be paying for nothing."""
        if not (failures := failures_in(rollouts)):
            return
        answers = sum(map(len, rollouts))
        count = f"A reward failed on {len(failures)} of the {answers} answers of step {step}"
        if len(failures) == answers and step == 1:
            raise UserError(f"{count}. {failures[0]}")
        on_event(Event(step=step, kind="reward_failed", message=f"{count}. {failures[0]}"))
        if len(failures) == answers:
            self.stop = Stopped(f"{count}, so the run is saved there. {failures[0]}")


class _NothingToLearn(Objective):
    """A token with no weight keeps an empty step like any other, on every device."""

    def sequences(self, example: Group) -> Sequence[Sample]:
        return example.samples

    def weight(self, example: Any) -> float:
        return 0

    def loss(self, scores: Scores) -> Loss:
        return Loss(0 * scores.log_probs.sum())


def failures_in(rollouts: Rollouts) -> list[str]:
    return [each.failure for group in rollouts for each in group if each.failure]


def _reward_fields(row: Row) -> Fields:
    """The `row` that a reward function is given."""
    turns = row.messages[: len(row.messages) - (row.answer is not None)]
    fields = {"prompt": turns[0]["content"] if len(turns) == 1 else turns}
    fields |= {"messages": row.messages} | row.columns
    given = {"completion": row.answer, "tool_calls": row.messages[-1].get("tool_calls")}
    return fields | {key: value for key, value in given.items() if value is not None}


def _best_and_worst(prompt: str, group: Sequence[Rollout]) -> list[ShownAnswer]:
    ranked = sorted(group, key=lambda each: (each.reward is None, -(each.reward or 0)))
    prompt = prompt[-_SHOWN_CHARACTERS:]
    return [
        ShownAnswer(prompt=prompt, text=each.text[:_SHOWN_CHARACTERS], reward=each.reward)
        for each in (ranked[:1] + ranked[1:][-1:])
    ]
