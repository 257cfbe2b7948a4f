"""All that the engine, the settings, the planner and the doctor may ask of a training method."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

from ..sample import Group, Preference, Sample

if TYPE_CHECKING:
    from torch import Tensor

    from ..data.store import LearnFrom
    from ..settings.model import ModelSettings
    from ..settings.train import TrainSettings
    from .on_policy import Rollouts


class Scores(NamedTuple):
    """The model's output for one micro-batch. Tensors hold one entry a target, in order."""

    examples: Sequence[Any]
    log_probs: Tensor  # fp32; with `needs_distributions`, what `per_token` returned
    counts: list[int]  # the targets of each sequence
    ref_log_probs: Tensor | None = None  # of the frozen reference model, if the run holds one
    values: Mapping[str, Tensor] = {}  # the samples' arrays by token
    prepass: Mapping[str, float] = {}  # the figures of the prepass, over the whole step

    def by_sequence(self) -> tuple[Tensor, ...]:
        return self.log_probs.split(self.counts)

    def sums(self) -> Tensor:
        import torch

        return torch.stack([part.sum() for part in self.by_sequence()])

    def tensor(self, numbers: Sequence[float]) -> Tensor:
        """On the model's device, in fp32. The copy does not wait for that device."""
        import torch

        on_host = torch.tensor(numbers, dtype=torch.float32)
        return on_host.to(self.log_probs.device, non_blocking=True)


class Loss(NamedTuple):
    summed: Tensor  # over the micro-batch; the engine divides by the weight of the whole step
    figures: Mapping[str, Tensor] = {}  # metrics, each reported as its mean over the step


class MeanLoss(NamedTuple):
    """Over a whole step or validation, on all devices."""

    loss: float
    weight: float
    figures: dict[str, float]


class HeldOut(Protocol):
    """The examples of one validation, with the current weights."""

    def mean_loss(self, groups: Sequence[Group] | None = None) -> MeanLoss:
        """On those examples, or on `groups` in their place."""
        ...

    def rollouts(self, temperature: float) -> Rollouts:
        """One answer to each prompt, from the same random numbers every time."""
        ...


class Algorithm(ABC):
    """A training method. `Objective` learns from stored data, and `OnPolicy` from sampled answers.

    Keep each example's loss independent of the others in its micro-batch. A step's loss is then
    the same however it is cut, and on any number of devices.
    """

    # Settings

    name = "custom"
    train: TrainSettings
    train_keys: tuple[str, ...] = ()
    """The method-specific keys of `train` that it reads. The others are refused."""
    implied_by: str | None = None
    """A key of `train` that selects it when `train.objective` is unset."""
    default_for: LearnFrom | None = None
    """The kind of data that selects it when no setting does."""

    @classmethod
    def of(cls, train: TrainSettings) -> Algorithm:
        return cls().configure(train)

    def configure(self, train: TrainSettings) -> Self:
        self.train, self.logit_temperature = train, train.sampling.temperature
        return self

    def settings_error(self) -> str | None:
        """What is wrong with its settings, starting with the key."""
        return None

    def defaults(self, model: ModelSettings | None) -> dict[str, Any]:
        """For settings that are unset. `lr` is AdamW's, where no search replaces it. `model` is
        None for a program's own."""
        new, lora = model and model.from_scratch, model and model.lora
        return {"batch_size": 16, "lr": 1e-3 if new else 2e-4 if lora else 2e-5}

    fixed_lr_reason: str | None = "its validation loss is not known to rank learning rates"
    """Why it keeps its default lr. With None, short trials choose one by the loss of `validate`."""
    useful_epochs = 1
    """How often small data is worth repeating, when no length is given."""

    # Data

    learns_from: LearnFrom | None = None
    """With "pairs" or "labels", an example is a `Preference`. None takes any data's answers."""
    needs_reference = False
    """Whether the loss compares with a frozen model: `train.teacher`, or the starting model."""

    @property
    def samples_answers(self) -> bool:
        return self.learns_from == "prompts"

    @property
    def precomputes_reference(self) -> bool:
        """Preferences are scored once, before training, into `Preference.reference`."""
        return self.needs_reference and self.learns_from in ("pairs", "labels")

    @property
    def holds_reference(self) -> bool:
        """For any other data, the frozen model stays in memory and runs on each micro-batch."""
        return self.needs_reference and not self.precomputes_reference

    @property
    def keeps_dropout(self) -> bool:
        """Dropout would add noise to what the loss compares."""
        return self.learns_from in (None, "answers") and not self.needs_reference

    @abstractmethod
    def sequences(self, example: Any) -> Sequence[Sample]:
        """The samples of an example that pass through the model."""

    def weight(self, example: Any) -> float:
        """What the example adds to the step's divisor."""
        return sum(sample.target_count for sample in self.sequences(example))

    # Loss

    logit_temperature = 1.0
    prepass: Algorithm | None = None
    """Run over the whole step first, without gradients, for a statistic that spans it."""
    needs_distributions = False
    """Whether the loss needs more than each target's log-probability. See `per_token`."""
    is_cross_entropy = False
    """Then every target has the same gradient, which the head computes in its forward pass."""

    def per_token(self, log_probs: Tensor, ref_log_probs: Tensor | None, targets: Tensor) -> Tensor:
        """Reduce a chunk of [targets, vocabulary] log-probabilities to what `loss` is given."""
        raise NotImplementedError

    @abstractmethod
    def loss(self, scores: Scores) -> Loss: ...

    def validate(self, held_out: HeldOut) -> MeanLoss:
        """The step with the lowest loss is the best."""
        return held_out.mean_loss()

    # Cost, in forward passes over an example

    reference_passes = 0  # before training
    validation_passes = 1

    # What the doctor and the report may assume

    imitates_answers = False
    """It can teach answers that the model never writes. Others only rank what it can write."""
    loss_shows_progress = True
    first_loss: float | None = None
    """The loss before any update, if theory gives it."""
    length_bias_remedy: tuple[str, Any] | None = None
    """The setting to change when the model learns to judge answers by their length."""


class Objective(Algorithm):
    """An algorithm that learns from the data as it is stored."""

    def sequences(self, example: Any) -> Sequence[Sample]:
        if isinstance(example, Preference):
            return example.samples if self.learns_from == "pairs" else example.samples[:1]
        return [example] if isinstance(example, Sample) else example

    def weight(self, example: Any) -> float:
        """By default its targets, or 1 for a pair or a labelled answer."""
        return 1 if isinstance(example, Preference) else super().weight(example)


class CrossEntropy(Objective):
    """The language model's own loss, which trials and evaluation measure too."""

    is_cross_entropy = True

    def loss(self, scores: Scores) -> Loss:
        return Loss(-scores.log_probs.sum())


def post_training_lr(model: ModelSettings | None) -> float:
    """For methods that only adjust a model that is fine-tuned already."""
    return 1e-5 if model and model.lora else 1e-6
