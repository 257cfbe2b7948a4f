"""What a training run measures and leaves behind. Reading these needs no torch."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, Self

from .algorithms import registry
from .disk.stored import Record, StoredRecord

Strategy = Literal["single", "ddp", "hybrid", "full"]


class Placement(Record):
    """Where a run trains, and why there."""

    device: str = "cpu"  # "cpu", "cuda" or "cuda:N"
    device_name: str = "cpu"
    devices: int = 1  # over all machines
    nodes: int = 1
    strategy: Strategy = "single"
    shard_size: int = 1  # devices that share one copy of the model
    offload: bool = False
    bucket_mb: int = 25
    reason: str = ""

    @property
    def sharded(self) -> bool:
        return self.strategy in ("hybrid", "full")


class ShownAnswer(Record):
    """An answer that the model sampled in training."""

    prompt: str
    text: str
    reward: float | None


class StepRecord(Record):
    """One optimizer step, summed over all devices. Steps count from 1."""

    step: int
    passes: float
    loss: float
    lr: float
    grad_norm: float
    applied: bool  # False when the update was not finite, or was skipped after a rollback
    samples: int
    tokens: int
    flops: float
    seconds: float  # includes wait_seconds
    wait_seconds: float
    memory_bytes: int  # the peak so far on one device
    figures: dict[str, float] = {}  # the algorithm's metrics
    answers: list[ShownAnswer] = []  # for a few of the steps that sample


class ValidationRecord(Record):
    """The loss on validation data after `step`; step 0 is the untrained model."""

    step: int
    loss: float
    tokens: int
    seconds: float
    figures: dict[str, float] = {}


class Event(Record):
    """Something that the user should hear about: a repair, a resume, a passed threshold."""

    step: int
    kind: str  # out_of_memory, non_finite, rollback, damaged_checkpoint, save_failed, resumed, ...
    message: str
    level: Literal["info", "warning", "error"] = "warning"


OnEvent = Callable[[Event], None]


class History(StoredRecord):
    """A run so far, with one value a step however often it was resumed."""

    steps: list[StepRecord] = []
    validations: list[ValidationRecord] = []
    events: list[Event] = []


class Method(Record):
    """The choices that the engine made for this model and machine."""

    placement: Placement
    objective: str = registry.DEFAULT
    # These three are the recipe's, defaults included. Earlier releases did not record them.
    lr: float | None = None
    batch_size: int | None = None
    passes: float | None = None  # None for a length in other units
    replay: float = 0.0  # the recipe's too, as is the next
    word_dropout: float = 0.0
    precision: str
    fast_path: bool
    padded_because: str | None = None
    attention: str
    compiled: bool = False
    fallbacks: list[str] = []  # each a sentence: what was rejected, and why
    micro_batch_tokens: int
    parameters: int
    trainable_parameters: int
    peak_flops: float | None  # of all devices together; None when the device is unknown


class RunSummary(StoredRecord):
    """train.json: the run as measured, summed over the dry run's steps and every resume."""

    seconds: float
    peak_memory_bytes: int
    disk_bytes: int
    dollars: float
    steps: int
    tokens_per_second: float
    mfu: float | None
    tokens: int
    passes: float
    training_seconds: float
    validation_seconds: float
    saving_seconds: float
    exported_step: int
    final_loss: float
    best_validation_loss: float | None
    method: Method


class Inference(Record):
    """The speed of the exported model on one device."""

    import_seconds: float = 0.0  # for a stage to start
    load_seconds: float
    read_seconds: float  # for each token of a batch
    step_seconds: float  # to write a token, however many answers are written together
    token_seconds: float  # and more for each of those answers


class LrTrial(Record):
    """A short run at one learning rate."""

    lr: float
    steps: int
    loss: float  # on validation data; NaN if it diverged
    seconds: float


class Profile(StoredRecord):
    """What the dry run measured on the real model, data and machine."""

    method: Method
    conditions: str = ""  # a digest of what was measured on; a change calls for a new profile
    steps: list[StepRecord]  # timed steps, with the warm-up left out
    between_seconds: float = 0.0  # from one step to the next: logs and callbacks
    startup_seconds: float  # loading the model and a checkpoint, the warm-up, and caching images
    validation_seconds: float  # one whole validation
    save_seconds: float  # how long one save holds training up
    export_seconds: float
    reference_seconds: float = 0.0  # to score what is left of one pass with the starting model
    inference: Inference | None = None
    peak_memory_bytes: int  # with the longest batch, a validation and a save
    host_memory_bytes: int | None = None  # of a machine with GPUs, at its peak
    checkpoint_bytes: int
    export_bytes: int
    samples: int  # in one pass over the training data
    tokens: int  # in one pass
    flops: float  # in one pass, counted as in `steps`
    lr_trials: list[LrTrial] = []  # these outlast a change of `conditions`

    @classmethod
    def cached(cls, path: Path) -> Self | None:
        """None if it is missing or damaged: it can be measured again."""
        try:
            return cls.read(path)
        except (FileNotFoundError, ValueError):
            return None


class Answer(Record):
    text: str  # special tokens are spelled out, apart from the one that ended it
    ids: list[int]
    stopped: bool  # the model ended it, before it ran out of tokens
