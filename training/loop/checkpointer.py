"""When a run saves, and how it loads a checkpoint: at a resume, a rollback or the export."""

import math
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager
from pathlib import Path

from torch import nn

from ..checkpoints import folder as disk
from ..checkpoints.origin import Origin
from ..checkpoints.saver import Saver
from ..checkpoints.state import RunState
from ..checkpoints.tensors import load_weights
from ..distributed.wrapping import named_tensors
from ..errors import UserError
from ..records import Event, History, ValidationRecord
from ..settings.interval import Interval
from . import spikes
from .engine import Engine
from .journal import read_journal, seconds_spent
from .recorder import Recorder


class Checkpointer:
    """`rebuild` gives the starting model again, for a rollback to before the first checkpoint."""

    def __init__(
        self,
        engine: Engine,
        state: RunState,
        folder: Path,
        every: Interval,
        origin: Origin,
        recorder: Recorder,
        rebuild: Callable[[], nn.Module] | None,
    ) -> None:
        settings = engine.setup.settings
        self.engine, self.state, self.folder = engine, state, folder
        self.recorder, self.every, self.rebuild = recorder, every, rebuild
        self.origin, self.active = origin, every != Interval()
        self.start = engine.setup.recipe.start
        self.saver = Saver(
            self.folder,
            engine.model,
            engine.optimizers.members,
            settings.checkpoint,
            engine.world,
            gather=settings.hardware.checkpoint_layout == "full",
            on_saved=recorder.checkpoint_written,
        )
        self._saved_at = time.monotonic()

    def due(self) -> bool:
        waited = time.monotonic() - self._saved_at
        return self.every.due(self.state.step, waited) and not self.state.bad_steps

    def save(self, essential: bool) -> None:
        began, self.state.seconds = time.monotonic(), self.recorder.seconds
        self.recorder.record(*self.saver.save(self.state, essential))
        self._saved_at = time.monotonic()
        self.state.saving_seconds += self._saved_at - began

    @contextmanager
    def saving(self) -> Generator[None]:
        """However the block ends, the save in flight ends first."""
        try:
            yield
        finally:
            self._finish_saving()

    def _finish_saving(self) -> None:
        began = time.monotonic()
        self.recorder.record(*self.saver.wait())
        self.state.saving_seconds += time.monotonic() - began

    def resume(self, named: Path | None = None) -> list[Event]:
        """Resume from the `named` checkpoint, or the newest intact one, or the start."""
        notices = self._adopt(named) if named else []
        path, damaged = self.saver.newest_intact()
        notices += damaged
        # What happened after the last save is undone, but the user should still hear of it.
        journal = read_journal(self.folder)
        if path:
            notices += self.origin.check(path)
            vars(self.state).update(self.saver.load(path))  # in place, as others hold it
            self.state.origin = self.origin.facts  # an extension's first is another run's
            self.state.trainable = self.origin.trainable
            step, first = self.state.step, self.state.ends_dry_run and not named
            self.state.ends_dry_run = False
            if not first or len(journal.steps) > len(self.state.history.steps):
                message = f"Resuming from step {step}."
                notices.append(Event(step=step, kind="resumed", message=message, level="info"))
        if self.state.step < self.start:
            raise UserError(
                f"This run extends step {self.start} of another, and has no intact checkpoint "
                "from there on. Give its `fournee extend` command again."
            )
        spent = 0.0 if named else seconds_spent(self.folder)
        self.recorder.earlier_seconds = max(self.state.seconds, spent)
        events = self.state.history.events
        events.extend([event for event in journal.events if event not in events])
        self.recorder.restart_journal()
        return notices

    def roll_back(self) -> None:
        now = self.state
        offending = spikes.offending_steps(now, self.engine.setup.settings.repair)
        offending = range(max(offending.start, self.start + 1), offending.stop)
        self._finish_saving()
        kept = [disk.step_of(path) for path in disk.list_checkpoints(self.folder)]
        can_go_back = self.rebuild is not None or min(kept, default=now.step) < offending.start
        if not self.engine.world.broadcast(can_go_back):
            raise spikes.divergence(now, "no checkpoint from before that is left")
        path, damaged = self.saver.newest_intact(before=offending.start)
        then = self.saver.load(path) if path else self._start_over()
        if then.step < self.start:
            raise spikes.divergence(now, "no checkpoint from before that is left")
        for later in disk.list_checkpoints(self.folder) if self.engine.world.is_main else []:
            if disk.step_of(later) >= offending.start:
                disk.discard(later)

        now.step, now.best_step, now.best_loss = then.step, then.best_step, then.best_loss
        now.doublings, now.loss_scale, now.bad_steps = then.doublings, then.loss_scale, 0
        now.resizes = then.resizes
        now.history.steps[:] = then.history.steps
        now.history.validations[:] = then.history.validations
        now.skipped = sorted({*now.skipped, *offending})
        now.rollbacks += 1
        self.recorder.restart_journal()
        message = (
            f"The loss went bad for several steps. Back to step {then.step}; steps "
            f"{offending.start} to {offending[-1]} will be skipped."
        )
        self.recorder.record(*damaged, Event(step=offending[-1], kind="rollback", message=message))

    def restore_best(self) -> int:
        """Put the weights to export into the model, and return their step."""
        last, best = self.state.step, self.state.best_step
        if best is None or best == last:
            return last
        by_loss = sorted(self.state.history.validations, key=_loss_or_worst)
        for validation in sorted(by_loss, key=lambda v: v.step != best):  # a metric may have chosen
            path = disk.checkpoint_path(self.folder, validation.step)
            if validation.step == last or not self.saver.damage_of(path):
                if validation.step != last:
                    load_weights(path, self.engine.model)
                last = validation.step
                break
        if last != best:
            message = f"The best checkpoint, step {best}, is damaged. Step {last} is the next best."
            self.recorder.record(Event(step=best, kind="damaged_checkpoint", message=message))
        return last

    def _adopt(self, named: Path) -> list[Event]:
        """Make a checkpoint the run's newest, with the best one that it refers to."""
        if damage := self.saver.damage_of(named):
            raise UserError(f"{named} is not a usable checkpoint: {damage}. Name another step-N.")
        self.origin.check(named)
        manifest, aside = disk.Manifest.of(named), []
        self.saver.world.barrier()  # every device has read it
        if self.engine.world.is_main:
            best = named.with_name(f"step-{manifest.best_step}")
            foreign = named.resolve().parent != self.folder.resolve()
            sources = {path for path in (named, best) if foreign and path.is_dir()}
            replaced = {disk.Manifest.of(path).step for path in sources}
            for path in disk.list_checkpoints(self.folder):
                if disk.step_of(path) > manifest.step or disk.step_of(path) in replaced:
                    aside.append(disk.put_aside(path))
            for source in sources:
                disk.copy_in(source, self.folder)
        if not (aside := self.saver.world.broadcast(aside)):
            return []
        names = ", ".join(path.name for path in aside)
        message = (
            f"To resume from {named}, other checkpoints were moved to {aside[0].parent}: {names}."
        )
        return [Event(step=manifest.step, kind="set_aside", message=message)]

    def _start_over(self) -> RunState:
        if self.rebuild is None:
            raise spikes.divergence(self.state, "no checkpoint from before that is intact")
        start = nn.ModuleDict({"model": self.rebuild()} if self.engine.world.is_main else {})
        self.engine.parallel.broadcast_weights(dict(named_tensors(start)))
        self.engine.optimizers.reset()
        return RunState(history=History(validations=self.state.history.validations[:1]))


def _loss_or_worst(validation: ValidationRecord) -> float:
    return math.inf if math.isnan(validation.loss) else validation.loss
