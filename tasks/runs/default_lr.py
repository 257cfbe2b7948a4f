"""The dry run's choice of a learning rate: the one that the run began with, or a search's."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ...training.errors import Stopped
from ...training.loop.lr_trials import LrTrials
from ...training.planning.lr_search import LrSearch, plan_search
from ...training.records import LrTrial, Method
from ..stopping import deferring_stop
from .training import OpenRun


def search_of(opened: OpenRun, method: Method, steps: int) -> LrSearch | None:
    """None if the lr is given, or is the algorithm's own."""
    if not opened.searches_lr:
        return None
    rows, mean_size = opened.setup.held_out, opened.setup.examples.mean_size
    held_out = (len(rows), float(rows.sizes.sum())) if rows else (0, 0)
    model = opened.job.settings.model
    search = plan_search(opened.recipe, model, method, steps, mean_size, held_out)
    return replace(search, pinned=opened.chosen_lr)


def run_trials(
    opened: OpenRun,
    search: LrSearch,
    done: list[LrTrial],
    scratch: Path,
    keep: Callable[[list[LrTrial]], None],
) -> list[LrTrial]:
    """Continue from the trials that are `done`. `keep` is given all of them after each new one."""
    trials, world, began = list(done), opened.world, time.monotonic()
    # A budget's length can change between attempts, and only trials of one length compare.
    steps = done[0].steps if done else search.trial_steps
    runner = LrTrials(opened.engine(steps), steps, scratch)
    with deferring_stop() as stop:

        def stop_if_asked() -> None:
            if world.max([stop.requested])[0]:
                raise Stopped("The learning-rate search was stopped. The same command resumes.")

        while lr := search.next_lr(trials):
            trial = runner.run(lr, stop_if_asked)
            ended = time.monotonic()  # so the first trial's time includes loading the model
            trials.append(world.broadcast(trial.model_copy(update={"seconds": ended - began})))
            began = ended
            keep(trials)
            stop_if_asked()
    return trials
