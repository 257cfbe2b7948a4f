"""Each step's batch, drawn from the stored data or made by a source, and its gradients."""

import math
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from ..objectives.protocol import Objective
from ..objectives.source import BatchSource
from ..order import SampleOrder
from ..recipe import order_of
from .cutting import Limits
from .examples import Listed
from .loader import Loader, StepBatch
from .recorder import Recorder, Work
from .sampling_engine import SamplingEngine

_FIRST_LOSS_SCALE = 2.0**16
_STEPS_TO_DOUBLE_SCALE = 1000


class Batches:
    def __init__(self, recorder: Recorder, total_steps: int) -> None:
        self.engine, self.state, self.tell = recorder.engine, recorder.state, recorder.record
        self.total_steps = total_steps

    @property
    def order(self) -> SampleOrder:
        planned = order_of(self.engine.settings.recipe, len(self.engine.examples))
        return planned.doubled_after(self.state.doublings)

    def gradients(self, step: int) -> Work:
        """In fp16, an overflow only means that the loss scale is too high: the step is redone."""
        prepare, waits = self._draw(step), []

        def fetch(limits: Limits) -> StepBatch:
            began, batch = time.perf_counter(), prepare(limits)
            waits.append(time.perf_counter() - began)
            return batch

        state, scaling = self.state, self.engine.precision.name == "fp16"
        scale = (state.loss_scale or _FIRST_LOSS_SCALE) if scaling else 1.0
        while True:
            batch, gradients = self.engine.gradients(step, fetch, scale, self.tell)
            if scaling and gradients.finite:
                state.loss_scale = scale * (2 if step % _STEPS_TO_DOUBLE_SCALE == 0 else 1)
            if gradients.finite or scale <= 1 or not math.isfinite(gradients.loss):
                return Work(batch, gradients, sum(waits))
            scale /= 4

    def _draw(self, step: int) -> Callable[[Limits], StepBatch]:
        """The step's examples are fixed here. They may be cut into micro-batches several times."""
        engine, source = self.engine, getattr(self.engine.module, "objective", None)
        if isinstance(engine, SamplingEngine):
            return engine.draw(step, self.total_steps, self.order.draws(step)[1], self.tell)
        if not (isinstance(source, Objective) and isinstance(source, BatchSource)):
            return partial(engine.loader.step, step, self.total_steps, self.order)
        draws = zip(*self.order.draws(step), strict=True)
        drawn = [engine.examples.get(int(index), int(number)) for number, index in draws]
        made = Listed(source.examples(step, drawn, engine.model), source.sequences)
        loader = Loader(made, engine.loader.collate, engine.world, divide=engine.loader.divide)
        return partial(loader.prepare, np.arange(len(made)))
