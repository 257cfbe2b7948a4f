"""Short training runs that differ only in their learning rate."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..checkpoints.folder import checkpoint_path
from ..checkpoints.origin import Origin
from ..checkpoints.saver import Saver
from ..checkpoints.state import RunState
from ..errors import DivergedError
from ..planning.lr_search import VALIDATED_SHARE
from ..records import LrTrial
from ..settings.train import LENGTHS, CheckpointSettings, RepairSettings, ValidationSettings
from .engine import Engine
from .progress import ProgressLogger
from .run import Run
from .setup import Setup

log = logging.getLogger(__name__)

_WARMUP_SHARE = 0.2


class LrTrials:
    """Each trial takes the run's first `steps` batches, from the engine's present weights.

    Those weights wait in `folder`, so that a trial needs no more memory than the run. The engine
    is not fit for the run afterwards. Every device must call this together.
    """

    def __init__(self, engine: Engine, steps: int, folder: Path) -> None:
        self._engine, self._steps, self._folder = engine, steps, folder
        self._setup = _shortened(engine.setup, steps)
        saving = CheckpointSettings(background="off")
        self._start = Saver(
            folder / "start", engine.model, [], saving, engine.world, False, lambda *_: None
        )
        self._start.world.barrier()  # the folder exists
        self._start.save(RunState(), essential=True)

    def run(self, lr: float, after_step: Callable[[], None] = lambda: None) -> LrTrial:
        """`after_step` may raise to abandon the trial."""
        engine, began = self._engine, time.monotonic()
        engine.restart(self._setup.with_recipe(lr=lr), self._steps)
        self._start.load(checkpoint_path(self._start.folder, 0))
        run = Run(engine, self._folder / "trial", Origin({}), [ProgressLogger(f"Trying lr {lr:g}")])
        try:
            run.train(lambda _: after_step())
            loss = run.validator.validate().loss
        except DivergedError:
            loss = math.nan
        if engine.world.is_main:
            log.info("lr %g: validation loss %.4f after %d steps.", lr, loss, self._steps)
        return LrTrial(lr=lr, steps=self._steps, loss=loss, seconds=time.monotonic() - began)


def _shortened(setup: Setup, steps: int) -> Setup:
    """A trial holds its peak rate to the end, as a decay would hide a rate that is too high."""
    tokens = math.ceil(VALIDATED_SHARE * steps * setup.recipe.batch_size * setup.examples.mean_size)
    settings = replace(
        setup.settings,
        validation=ValidationSettings(every="never", tokens=tokens),
        checkpoint=CheckpointSettings(every="never"),
        repair=RepairSettings(patience=steps + 1),  # a spike is a result, and is not rolled back
    )
    unset = dict.fromkeys((*LENGTHS, "after", "growth", "horizon"))
    schedule = {"schedule": "constant", "warmup": _WARMUP_SHARE, "warmup_from_zero": False}
    return replace(setup, settings=settings).with_recipe(**unset | schedule | {"steps": steps})
