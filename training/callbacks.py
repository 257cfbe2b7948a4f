"""Observers of a run. They are called on the first device only, and cannot steer training."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from .records import Event, History, Method, StepRecord, ValidationRecord

if TYPE_CHECKING:
    from torch import nn


@dataclass
class RunView:
    """A run as training starts or resumes."""

    model: "nn.Module"  # its parameters are DTensors when sharded
    method: Method
    total_steps: int  # live: a budget can change it
    history: History  # live: it grows as training goes on, and shrinks at a rollback
    earlier_seconds: float  # spent on this run before this process
    seconds_left: float | None = None  # live, as of the step's start; only the pipeline knows it


class Callback:
    """Override any of these. An exception in one is logged, and training goes on."""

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
