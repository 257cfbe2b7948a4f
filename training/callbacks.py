"""Observers of a run. They are called on the main process only, and cannot steer training."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from .records import Event, History, Method, StepRecord, ValidationRecord
from .user_code import instance_of

if TYPE_CHECKING:
    from torch import nn


@dataclass
class RunView:
    """A run as training starts or resumes."""

    model: "nn.Module"  # its parameters are DTensors when sharded
    method: Method
    total_steps: int  # live: a budget can change it
    history: History  # live: it grows with each step, and shrinks at a rollback
    earlier_seconds: float  # spent on this run before this process
    seconds_left: float | None = None  # live, as of the step's start; only the pipeline knows it


class Callback:
    """Override any of these. An exception in one is logged, and training continues."""

    def on_train_start(self, run: RunView) -> None: ...

    def on_pass_start(self, number: int) -> None: ...

    def on_step_start(self, step: int) -> None: ...

    def on_step_end(self, record: StepRecord) -> None:
        """The step's gradients are still on the model's parameters."""

    def on_pass_end(self, number: int) -> None: ...

    def on_validation(self, record: ValidationRecord) -> None: ...

    def on_checkpoint(self, step: int, folder: Path) -> None:
        """`folder` is complete and older ones are pruned. May be called from another thread."""

    def on_event(self, event: Event) -> None: ...

    def on_train_end(self, run: RunView) -> None:
        """Called however training ends: finished, paused, stopped or failed."""


def as_callback(given: Callback | str) -> Callback:
    return instance_of(given, Callback, "train.callbacks") if isinstance(given, str) else given
