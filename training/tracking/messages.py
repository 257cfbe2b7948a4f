"""The messages that training sends through a pipe to any tracker."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from ..disk.digests import text_digest
from ..disk.stored import Record
from ..settings.tracking import TrackingSettings


class Destination(Record):
    """The first message: which run this is, and where it goes."""

    service: str  # a key of TRACKERS
    tracking: TrackingSettings
    experiment: str
    fingerprint: str
    config: dict[str, Any]
    folder: Path

    @property
    def run(self) -> str:
        """Changed settings make a new run under the same experiment."""
        return f"{self.experiment}.{self.fingerprint[:6]}"

    @property
    def id(self) -> str:
        """The same on every machine, so that a resume finds its run."""
        return text_digest(f"{self.tracking.project}/{self.experiment}/{self.fingerprint}", 16)


class Histogram(Record):
    counts: list[int]
    edges: list[float]


class Point(Record):
    """Everything logged for one step. It is sent whole, so a step is logged once or not at all."""

    kind: Literal["point"] = "point"
    step: int
    values: dict[str, float] = {}
    answers: list[tuple[str, str]] = []  # (prompt, answer)
    histograms: dict[str, Histogram] = {}


class EvaluationScores(Record):
    """Held-out scores of a run that ended at `step`. Each evaluation adds a point after it."""

    kind: Literal["scores"] = "scores"
    step: int
    values: dict[str, float]


class Alert(Record):
    kind: Literal["alert"] = "alert"
    step: int
    title: str
    text: str
    level: Literal["info", "warning", "error"]


class CheckpointSaved(Record):
    kind: Literal["saved"] = "saved"
    step: int
    folder: Path


Message = Annotated[Point | EvaluationScores | Alert | CheckpointSaved, Field(discriminator="kind")]
