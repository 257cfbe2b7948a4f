"""plan.json: what the train stage is expected to take."""

from ..records import Method
from ..stored import StoredRecord


class Plan(StoredRecord):
    """The first four fields are those of train.json, so that the two can be compared."""

    seconds: float
    peak_memory_bytes: int  # on one device
    disk_bytes: int
    dollars: float
    seconds_range: tuple[float, float]
    dollars_range: tuple[float, float]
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
    warnings: list[str] = []
    measured: bool = True  # False for a plan on paper
    assumptions: list[str] = []
    fits: bool = True
    remedies: list[str] = []  # each of these alone makes it fit
