"""Everything about a run, other than tensors, that a checkpoint must hold."""

from typing import Any

from pydantic import ConfigDict

from ..disk.stored import Record, StoredRecord
from ..models.trainable import Trainable
from ..records import History

STATE_FILE = "state.json"


class Resize(Record):
    """After `step`, a budget gave the run another length."""

    step: int
    total_steps: int


class RunState(StoredRecord):
    """There is no position in the data and no random state here: both follow from the step."""

    model_config = ConfigDict(frozen=False)

    origin: dict[str, Any] = {}  # the settings and data that decide the weights
    trainable: Trainable | None = None  # only the pipeline, which builds the model, records it
    step: int = 0
    history: History = History()
    best_step: int | None = None
    best_loss: float | None = None
    doublings: list[int] = []  # steps after which a plateau doubled the batch
    resizes: list[Resize] = []
    ends_dry_run: bool = False  # to start from this checkpoint is to start training, not to resume

    bad_steps: int = 0  # the latest steps that, in a row, spiked or were not finite
    skipped: list[int] = []
    rollbacks: int = 0
    loss_scale: float | None = None  # fp16 only

    seconds: float = 0.0
    saving_seconds: float = 0.0
    peak_disk_bytes: int = 0
    price: float | None = None  # per hour, in a run that is sized in dollars
    surcharge: float = 0.0  # what its earlier hours cost beyond that price
