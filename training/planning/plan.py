"""plan.json: what a run is expected to take."""

from typing import Any

from pydantic import model_validator

from ..disk.stored import Record, StoredRecord
from ..records import Inference, LrTrial, Method


class Footprint(Record):
    """What a stage takes of the host at its peak."""

    host_memory_bytes: int
    disk_bytes: int  # with all that earlier stages left, the base model included


class Plan(StoredRecord):
    """The first four fields are the train stage's, as in train.json. The totals are the bill."""

    seconds: float
    peak_memory_bytes: int  # on one device
    disk_bytes: int
    dollars: float
    seconds_range: tuple[float, float]
    dollars_range: tuple[float, float]
    total_seconds: float = 0.0  # the sum of `stages`
    total_dollars: float = 0.0
    total_seconds_range: tuple[float, float] = (0.0, 0.0)
    stages: dict[str, float] = {}  # the remaining seconds of each
    steps: int
    passes: float | None  # None on paper, when the size of the data is not known
    tokens: int
    tokens_per_second: float
    mfu: float | None
    training_seconds: float
    validation_seconds: float
    saving_seconds: float
    overhead_seconds: float  # loading the model, logging, and the export
    validations: int
    saves: int
    method: Method
    lr_reason: str = ""  # where `method.lr` comes from
    lr_trials: list[LrTrial] = []
    lr_search_seconds: float = 0.0  # part of the dry run
    inference: Inference | None = None
    export_bytes: int = 0
    host_memory_bytes: int | None = None  # of a machine with GPUs, at its peak
    footprints: dict[str, Footprint] = {}  # by stage
    warnings: list[str] = []
    measured: bool = True  # False for a plan on paper
    assumptions: list[str] = []
    fits: bool = True
    remedies: list[str] = []  # each of these alone makes it fit

    @model_validator(mode="before")
    @classmethod
    def _default_totals(cls, fields: Any) -> Any:
        """The totals are those of training alone until the later stages are added."""
        totals = {
            f"total_{key}": fields.get(key) for key in ("seconds", "dollars", "seconds_range")
        }
        return totals | fields

    @property
    def later_seconds(self) -> float:
        """The time of the stages after training."""
        stages = list(self.stages)
        later = stages[stages.index("train") + 1 :] if "train" in stages else stages
        return sum(self.stages[stage] for stage in later)
