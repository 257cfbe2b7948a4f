"""The engines of grpo and distill: one holds a guide, and one also samples each step's batch."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ..data.tokens.tokenizer import load_tokenizer
from ..errors import Stopped, UserError
from ..models.compiling import Compiled
from ..objectives.grpo import GRPO
from ..objectives.sampled import Group
from ..planning.memory_estimate import ANSWERS_AT_ONCE
from ..records import Event
from ..sampling.requests import Request
from ..sampling.sampler import answer_of, compile_sampler, requests_for, write
from ..scoring.built_in import Fields
from ..scoring.reader import read_response
from ..scoring.rewards import Rewards
from .assembly import Engine
from .cutting import Limits
from .examples import Examples
from .guided import GuidedModelWithLoss
from .guides import frozen_copy, load_teacher
from .language import LanguageModelWithLoss
from .loader import Loader, StepBatch
from .path_choice import choose_path
from .prompts import Prompts
from .rollouts import (
    Rollout,
    Rollouts,
    failures_in,
    figures_of,
    groups_to_imitate,
    groups_to_reinforce,
    shown,
)
from .stepper import Means
from .trial import failure
from .validation import mean_loss

log = logging.getLogger(__name__)

_SHOWINGS = 10  # steps of a run whose answers its history keeps


class GuidedEngine(Engine):
    """`untrained` says whether the model still has the weights that the run started from."""

    def __init__(
        self, module: GuidedModelWithLoss, *parts: Any, untrained: bool, **more: Any
    ) -> None:
        super().__init__(module, *parts, **more)
        recipe = self.settings.recipe
        if teacher := recipe.teacher_model:
            guide = load_teacher(teacher, self.tokenizer, self.precision.dtype)
        elif not recipe.grpo.kl_weight:
            return
        elif untrained:
            guide = frozen_copy(self.whole_model_here())
        else:
            raise UserError(
                "grpo.kl_weight needs the model that the run started from, and this one has been "
                "trained since. Load it again."
            )
        guiding = LanguageModelWithLoss(guide.to(self.world.device), module.objective)
        packed = self.settings.hardware.fast_path
        choose_path(guiding, [self.examples.get(0)], self.precision, packed=packed, gradients=False)
        module.follow(guiding)

    @cached_property
    def tokenizer(self) -> Any:
        examples: Any = self.examples
        return load_tokenizer(examples.store.folder.parent / "tokenizer")

    def whole_model_here(self) -> Any:
        """The model itself, unless it is sharded. Every device must call this together."""
        return self.parallel.gathered().model


class SamplingEngine(GuidedEngine):
    """Each device answers its share of the prompts, and all of them then have every answer."""

    stop: Stopped | None = None
    """The reason to save and stop after this step, once there is one."""

    def __init__(self, module: GuidedModelWithLoss, *parts: Any, **more: Any) -> None:
        super().__init__(module, *parts, **more)
        recipe = self.settings.recipe
        self.objective, self._rows = module.objective, ANSWERS_AT_ONCE[self.world.device.type]
        self.rewards = Rewards(recipe.reward_weights, recipe.reward_seconds)
        self._sampler = self._compile_sampler() if module.compiled else None

    def draw(
        self, step: int, last: int, indices: np.ndarray, tell: Callable[[Event], None]
    ) -> Callable[[Limits], StepBatch]:
        """Sample the step's answers, once. They may be cut into micro-batches several times."""
        prompts, sampling = self.examples, self.settings.recipe.sampling
        assert isinstance(prompts, Prompts) and sampling.group_size
        self.rewards.begin_step(step, last)
        rollouts = self._answer(prompts, indices, step, sampling.group_size, sampling.temperature)
        self._report_failures(rollouts, step, tell)
        if isinstance(self.objective, GRPO):
            groups = groups_to_reinforce(rollouts, self.objective)
        else:
            groups = groups_to_imitate(rollouts)
        first = prompts.store.row(indices[0]).prompt or ""
        is_shown = step in (1, last) or step % math.ceil(last / _SHOWINGS) == 0
        totals = {
            "samples": len(indices),
            "tokens": sum(group.size for group in groups_to_imitate(rollouts)),
            "figures": figures_of(rollouts),
            "answers": shown(first, rollouts[0]) if is_shown else [],
        }

        def prepare(limits: Limits) -> StepBatch:
            parts = _Groups(groups, limits)
            loader = Loader(parts, self.module.collate, self.world)
            return replace(loader.prepare(np.arange(len(parts)), limits), **totals)

        return prepare

    def validate(self, indices: np.ndarray) -> Means:
        """For grpo the loss is minus the mean reward of greedy answers. For distill it is the
        divergence on answers that are sampled with the same random numbers every time."""
        assert isinstance(self.held_out, Prompts)
        temperature = 0 if self.rewards.weights else self.settings.recipe.sampling.temperature
        rollouts = self._answer(self.held_out, indices, 0, 1, temperature)
        figures, groups = figures_of(rollouts), groups_to_imitate(rollouts)
        if self.rewards.weights:
            if (failures := failures_in(rollouts)) and self.world.leads:
                log.warning("Validation leaves out %d answer(s). %s", len(failures), failures[0])
            tokens = sum(group.weight for group in groups)
            return Means(0.0 - figures.get("reward", math.nan), tokens, figures)
        limits = self.fitting.limits.model_copy(update={"passes": 1})
        parts = _Groups(groups, limits)
        every = np.arange(len(parts))
        means = mean_loss(self.module, parts, every, limits, self.precision, self.world)
        self.parallel.rest()
        return means._replace(figures=figures)

    def _answer(
        self, prompts: Prompts, indices: np.ndarray, step: int, each: int, temperature: float
    ) -> Rollouts:
        world, recipe, model = self.world, self.settings.recipe, self.whole_model_here()
        asked = [ids for index in indices for ids in each * [prompts.ids(index)]]
        length, seed = recipe.sampling.max_new_tokens, (recipe.seed, step)
        requests = requests_for(model, self.tokenizer, asked, length, seed)
        places = range(world.rank, len(indices), world.size)
        mine = {place: requests[place * each :][:each] for place in places}
        self._write(model, [request for group in mine.values() for request in group], temperature)

        found = {}
        for place, group in mine.items():
            found[place] = [Rollout(r, answer_of(r, self.tokenizer).text) for r in group]
            if self.rewards.weights:
                found[place] = self._scored(found[place], *prompts.row(indices[place]))
        everyone = {place: group for part in world.gather(found) for place, group in part.items()}
        return [everyone[place] for place in range(len(indices))]

    def _scored(self, group: list[Rollout], row: Fields, where: str) -> list[Rollout]:
        responses = [
            read_response(r.text, self.tokenizer, r.request.prompt, r.request.ids) for r in group
        ]
        verdicts = self.rewards.score(responses, row, where)
        return [r._replace(verdict=verdict) for r, verdict in zip(group, verdicts, strict=True)]

    def _write(self, model: Any, requests: list[Request], temperature: float) -> None:
        self.module.zero_grad()  # the last step's have been applied, and the cache needs the room
        with self._sampling():
            write(model, requests, temperature, self._rows, compiled=self._sampler)

    def _compile_sampler(self) -> Compiled | None:
        recipe, model = self.settings.recipe, self.whole_model_here()
        answers = recipe.batch_size * (recipe.sampling.group_size or 1) // self.world.size
        try:
            with self._sampling():
                return compile_sampler(
                    model, min(self._rows, answers), math.ceil(self.examples.mean_size)
                )
        except RuntimeError as error:
            fallback = f"Sampling is not compiled, which is slower: {failure(error)}."
        self.module.fallbacks.append(fallback)
        log.warning("%s", fallback)
        return None

    @contextmanager
    def _sampling(self) -> Iterator[None]:
        precision = self.precision
        with self.module.weights_cast(precision.dtype), precision.products(), precision.autocast():
            yield

    def _report_failures(
        self, rollouts: Rollouts, step: int, tell: Callable[[Event], None]
    ) -> None:
        """A step goes on without the answers that a reward failed on. With none left, the run
        saves and stops, since it would be paying for nothing."""
        if not (failures := failures_in(rollouts)):
            return
        answers = sum(map(len, rollouts))
        count = f"A reward failed on {len(failures)} of the {answers} answers of step {step}"
        if len(failures) == answers and step == 1:
            raise UserError(f"{count}. {failures[0]}")
        tell(Event(step=step, kind="reward_failed", message=f"{count}. {failures[0]}"))
        if len(failures) == answers:
            self.stop = Stopped(f"{count}, so the run is saved there. {failures[0]}")


class _Groups(Examples):
    """Groups in parts that fit a micro-batch."""

    def __init__(self, groups: list[Group], limits: Limits) -> None:
        self.parts = [part for group in groups for part in group.parts(limits.tokens)]
        self.sizes = np.array([part.size for part in self.parts])

    def get(self, index: int, pass_number: int = 0) -> Group:
        return self.parts[index]
