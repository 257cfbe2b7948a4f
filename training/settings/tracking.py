"""What is sent to a dashboard during training. None of it changes a result."""

from typing import Literal, Self

from pydantic import model_validator

from .section import Section, setting

AlertMetric = Literal[
    "loss",
    "validation_loss",
    "lr",
    "grad_norm",
    "tokens_per_second",
    "mfu",
    "memory_gib",
    "data_wait",
    "dollars",
]


class AlertSettings(Section):
    """Raise an alert each time that a metric crosses a threshold."""

    metric: AlertMetric = setting(
        ..., "The metric to watch. mfu and data_wait are shares from 0 to 1."
    )
    above: float | None = setting(None, "Alert when it rises above this.")
    below: float | None = setting(None, "Alert when it falls below this.")

    @model_validator(mode="after")
    def _has_a_threshold(self) -> Self:
        if self.above is None and self.below is None:
            raise ValueError("give above, below or both")
        return self


class TrackingSettings(Section):
    """Trackio, on this machine by default, and Weights & Biases."""

    every: int = setting(10, "Steps between points on a chart; each is their mean.", ge=1)
    project: str = setting(
        "fournee", "The dashboard's project.", pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$"
    )
    trackio: bool = setting(True, "Log to Trackio.")
    space: str | None = setting(
        None,
        "A private Hugging Face Space (`user/name`) for Trackio's dashboard. It needs a paid plan.",
        pattern=r"^[\w.-]+/[\w.-]+$",
    )
    wandb: Literal["off", "online", "offline"] = setting(
        "off", "Log to Weights & Biases too (extra `wandb`)."
    )
    system: bool = setting(True, "Log the use of the CPU, memory, disk and GPUs.")
    prompts: list[str] = setting([], "Log a table of the answers to these at each validation.")
    answer_tokens: int = setting(48, "The longest answer in that table.", ge=1)
    histograms: int | None = setting(
        None, "Steps between histograms of weights and gradients. By default, none.", ge=1
    )
    artifacts: bool = setting(False, "Log each checkpoint as an artifact, which copies it.")
    alerts: list[AlertSettings] = setting([], "Thresholds, such as `{metric: loss, above: 4}`.")

    @model_validator(mode="after")
    def _space_has_trackio(self) -> Self:
        if self.space and not self.trackio:
            raise ValueError("space needs trackio: true")
        return self
