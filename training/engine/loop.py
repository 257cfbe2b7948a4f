"""The training loop."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..checkpoints.state import RunState
from ..errors import Paused, Stopped
from . import spikes
from .assembly import Engine
from .batches import Batches
from .checkpointer import Checkpointer
from .pace import Pace
from .recorder import Recorder
from .schedule import batch_should_double, rate_factor
from .validator import Validator

StopCheck = Callable[["Run"], Stopped | None]
"""Asked after each step but the last: the reason to save and stop, if any."""


@dataclass
class Run:
    """Every device goes through the same loop, with the same state."""

    engine: Engine
    state: RunState
    pace: Pace
    batches: Batches
    recorder: Recorder
    validator: Validator
    checkpointer: Checkpointer

    @property
    def total_steps(self) -> int:
        return self.pace.total_steps

    def train(
        self, should_stop: StopCheck, *, until: int | None = None, resume: Path | None = None
    ) -> None:
        """Go on from the last checkpoint to the end, or to step `until`, which is not saved."""
        state = self.state
        news = self.checkpointer.resume(resume)
        self.pace.reprice(self.recorder.earlier_seconds)
        with self.recorder.training(self.pace), self.checkpointer.saving():
            self.recorder.record(*news)
            if self.validator.active and not state.history.validations:
                self.validator.validate()
            while state.step < (until or self.total_steps):
                self._keep_to_budget()
                self._step(state.step + 1)
                if spikes.has_diverged(state, self.engine.settings.repair, self.total_steps):
                    self.checkpointer.roll_back()
                else:
                    last = state.step == self.total_steps
                    self._validate_and_save(last, None if last else should_stop(self))

    def _keep_to_budget(self) -> None:
        pace, world = self.pace, self.engine.world
        if pace.budget and (resize := world.follow(pace.refit(self.recorder.seconds))):
            self.recorder.record(pace.resize(resize))

    def _step(self, step: int) -> None:
        engine, state, recipe = self.engine, self.state, self.engine.settings.recipe
        self.recorder.begin_step(step, self.batches.order)
        position = self.pace.position(step)
        factor = rate_factor(recipe, position, self.pace.planned, state.history.validations)
        work = None if step in state.skipped else self.batches.gradients(step)
        if work and work.gradients.finite:
            engine.update(work.gradients, factor)
        self.recorder.end_step(factor, work)
        if work:
            spikes.judge_last_step(state, engine.settings.repair)
        state.step = step
        if batch_should_double(recipe.growth, state, self.batches.order.batch_size_at(step + 1)):
            state.doublings.append(step)

    def _validate_and_save(self, last: bool, stop: Stopped | None) -> None:
        world, validator, checkpointer = self.engine.world, self.validator, self.checkpointer
        # Clocks and signals differ between devices, so whatever one of them wants is done by all.
        wanted = [last or validator.due(), checkpointer.due(), stop is not None]
        validate, save, stopping = map(bool, world.max(wanted))
        is_best = validate and validator.active and validator.keep_if_best(validator.validate())
        # The last step's weights are saved for an export that may be cut short, unless told not to.
        essential = checkpointer.active if last else is_best or stopping
        if save or essential:
            checkpointer.save(essential)
        if stopping:
            reason = next(reason for reason in world.gather(stop) if reason)
            if isinstance(reason, Paused) and validator.active and not validate:
                validator.report_at_pause()
            raise reason
