"""A run's account of itself: its state, the history in it, and the checkpoints that keep it."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from ..callbacks import Callback
from ..checkpoints import folder as disk
from ..checkpoints.saver import Saver
from ..checkpoints.state import STATE_FILE, RunState
from ..checkpoints.tensors import load_weights
from ..errors import UserError
from ..parallel.wrapping import named_tensors
from ..records import Event, History, StepRecord, ValidationRecord
from . import guard
from .assembly import Engine
from .journal import Entry, add_to_history, append_to_journal, read_journal, restart_journal
from .observers import Observers

_HOOKS = {StepRecord: "on_step_end", ValidationRecord: "on_validation", Event: "on_event"}


class Ledger:
    """Every device keeps one, with the same state. Only the leader's writes and tells.

    `origin` names what decides the weights: a checkpoint with another is refused.
    `rebuild` gives the starting model again, for a rollback to before the first checkpoint.
    """

    def __init__(
        self,
        engine: Engine,
        folder: Path,
        origin: dict[str, Any],
        callbacks: Sequence[Callback] = (),
        rebuild: Callable[[], nn.Module] | None = None,
    ) -> None:
        self.engine, self.folder, self.rebuild = engine, folder, rebuild
        self.leads = engine.world.leads
        self.state = RunState(origin=origin)
        self.observers = Observers(callbacks if self.leads else [])
        self.saver = Saver(
            folder,
            engine.model,
            engine.optimizers.members,
            engine.settings.checkpoint,
            engine.world,
            gather=engine.settings.hardware.checkpoint_layout == "full",
        )
        self.saver.on_saved = self._saved
        self.started = time.monotonic()
        self.earlier_seconds = 0.0

    @property
    def seconds(self) -> float:
        return self.earlier_seconds + time.monotonic() - self.started

    def record(self, *entries: Entry) -> None:
        for entry in entries:
            add_to_history(self.state.history, entry)
            if self.leads:
                append_to_journal(self.folder, entry)
            self.observers.tell(_HOOKS[type(entry)], entry)

    def save(self, essential: bool) -> None:
        began = time.monotonic()
        self.state.seconds = self.seconds
        self.record(*self.saver.save(self.state, essential))
        self.state.saving_seconds += time.monotonic() - began

    def finish_saving(self) -> None:
        began = time.monotonic()
        self.record(*self.saver.wait())
        self.state.saving_seconds += time.monotonic() - began

    def resume(self, named: Path | None = None) -> list[Event]:
        """Go on from the `named` checkpoint, or the newest intact one, or the start."""
        before = self._adopt(named) + 1 if named else math.inf
        path, events = self.saver.newest_intact(before)
        # What happened after the last save is undone, but the user should still hear of it.
        heard = read_journal(self.folder).events
        if path:
            self._refuse_other_origin(path)
            self.state = self.saver.load(path)
            self.earlier_seconds = self.state.seconds
            message = f"Going on from step {self.state.step}."
            events.append(
                Event(step=self.state.step, kind="resumed", message=message, level="info")
            )
        self.state.history.events.extend([e for e in heard if e not in self.state.history.events])
        self._restart_journal()
        return events

    def roll_back(self) -> None:
        now = self.state
        offending = guard.offending_steps(now, self.engine.settings.repair)
        self.finish_saving()
        kept = [disk.step_of(path) for path in disk.list_checkpoints(self.folder)]
        can_go_back = self.rebuild is not None or min(kept, default=now.step) < offending.start
        if not self.engine.world.follow(can_go_back):
            raise guard.divergence(now, "no checkpoint from before that is left")
        path, damaged = self.saver.newest_intact(before=offending.start)
        then = self.saver.load(path) if path else self._start_over()

        now.step, now.best_step, now.best_loss = then.step, then.best_step, then.best_loss
        now.doublings, now.loss_scale, now.bad_steps = then.doublings, then.loss_scale, 0
        now.history.steps[:] = then.history.steps
        now.history.validations[:] = then.history.validations
        now.skipped = sorted({*now.skipped, *offending})
        now.rollbacks += 1
        self._restart_journal()
        message = (
            f"The loss went bad for several steps. Back to step {then.step}; steps "
            f"{offending.start} to {offending[-1]} will be skipped."
        )
        self.record(*damaged, Event(step=offending[-1], kind="rollback", message=message))

    def restore_best(self) -> int:
        """Put the weights to export into the model, and return their step."""
        last, best = self.state.step, self.state.best_step
        if best is None or best == last:
            return last
        for validation in sorted(self.state.history.validations, key=_loss_or_worst):
            path = disk.checkpoint_path(self.folder, validation.step)
            if validation.step == last or not self.saver.damage_of(path):
                if validation.step != last:
                    load_weights(path, self.engine.model)
                last = validation.step
                break
        if last != best:
            message = f"The best checkpoint, step {best}, is damaged. Step {last} is the next best."
            self.record(Event(step=best, kind="damaged_checkpoint", message=message))
        return last

    def _adopt(self, named: Path) -> int:
        """Bring a checkpoint into the run's folder, with the best one that it refers to."""
        if damage := self.saver.damage_of(named):
            raise UserError(f"{named} is not a usable checkpoint: {damage}. Name another step-N.")
        self._refuse_other_origin(named)
        manifest = disk.Manifest.read(named / disk.MANIFEST)
        best = named.with_name(f"step-{manifest.best_step}")
        if self.leads and named.resolve().parent != self.folder.resolve():
            for source in {named, best} if best.is_dir() else {named}:
                disk.copy_in(source, self.folder)
        self.engine.world.follow()
        return manifest.step

    def _refuse_other_origin(self, path: Path) -> None:
        theirs, ours = RunState.read(path / STATE_FILE).origin, self.state.origin
        for key in sorted(theirs.keys() | ours.keys()):
            if theirs.get(key) != ours.get(key):
                was, now = (side.get(key, "its default") for side in (theirs, ours))
                raise UserError(
                    f"{path} belongs to another run: {key} was {was}, and is now {now}. Put it "
                    "back to go on from this checkpoint, or start a new run without it."
                )

    def _start_over(self) -> RunState:
        if self.rebuild is None:
            raise guard.divergence(self.state, "no checkpoint from before that is intact")
        weights = (
            dict(named_tensors(nn.ModuleDict({"model": self.rebuild()}))) if self.leads else {}
        )
        self.engine.parallel.copy_from_leader(weights)
        self.engine.optimizers.forget()
        return RunState(history=History(validations=self.state.history.validations[:1]))

    def _restart_journal(self) -> None:
        self.engine.world.follow()  # every device has read the old one
        if self.leads:
            restart_journal(self.folder, self.state.history)

    def _saved(self, step: int, folder: Path, held_bytes: int) -> None:
        self.state.peak_disk_bytes = max(self.state.peak_disk_bytes, held_bytes)
        self.observers.tell("on_checkpoint", step, folder)


def _loss_or_worst(validation: ValidationRecord) -> float:
    return math.inf if math.isnan(validation.loss) else validation.loss
