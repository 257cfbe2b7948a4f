"""The seam for an objective that trains on what it makes, such as the model's own answers."""

from typing import Any, Protocol, runtime_checkable

from torch import nn


@runtime_checkable
class BatchSource(Protocol):
    def examples(self, step: int, drawn: list[Any], model: nn.Module) -> list[Any]:
        """The examples of `step`, made once from those `drawn` for it and the weights before it.

        Every device is asked, and must give the same. So must a resumed run: keep no state, and
        take random numbers from the step.
        """
        ...
