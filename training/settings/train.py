"""The length of a run, its batch, its optimizer and its schedule."""

from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator

from ..algorithms import registry
from ..algorithms.base import Algorithm
from ..disk.files import expand_home
from ..user_code import user_file
from .evaluation import MetricName
from .interval import Every
from .model import ModelSettings
from .section import Section, setting

LENGTHS = ("steps", "passes", "tokens", "tokens_per_parameter", "hours", "dollars")
SCHEDULE = ("lr", "schedule", "warmup", "final_lr", "horizon", "power", "decay_share", "patience")

EXTENDABLE = frozenset(
    {"validation.every", *(f"train.{key}" for key in (*LENGTHS, *SCHEDULE, "export"))}
)
"""What an extension may change, of the settings that decide the weights."""


class GrowthSettings(Section):
    """Double the batch during training. The learning rate is unchanged."""

    max_batch_size: int = setting(..., "The batch never grows past this many samples.", ge=1)
    patience: int = setting(4000, "The minimum number of steps between doublings.", ge=1)
    on_plateau: bool = setting(False, "Double only when the loss has stopped falling.")
    window: int = setting(100, "Steps over which the loss is averaged.", ge=1)
    lookback: int = setting(20, "Compare with the window this many windows earlier.", ge=1)
    min_gain: float = setting(0.02, "A relative fall in loss below this is a plateau.", ge=0)


class MuonSettings(Section):
    """AdamW's learning rates beside Muon, at width 768; they scale with 1 / sqrt(width)."""

    momentum: float = setting(0.95, "Muon's momentum.", ge=0, lt=1)
    embedding_lr: float | None = setting(
        None,
        "The embeddings' learning rate. By default 0.3 with `model.depth`, else `head_lr`.",
        ge=0,
    )
    head_lr: float = setting(
        0.004, "The learning rate of the head, the norms and the biases.", ge=0
    )


class AfterSettings(Section):
    """The end of the finished run that this one extends. `fournee extend` fills it in."""

    run: str = setting(..., "That run's fingerprint.", pattern=r"^[0-9a-f]{12}$")
    step: int = setting(..., "Its last step.", ge=1)
    passes: float = setting(..., "Its position in the data.", gt=0)


class _ObjectiveKey(Section):
    """A base of its own, so that it is listed before the algorithms' keys."""

    objective: str | None = setting(
        None,
        f"What is minimised: {', '.join(registry.BUILT_IN)}, or your own as `file.py:Class`. By "
        "default grpo with `rewards`, distill with `teacher`, dpo for pairs, kto for good and bad "
        "labels, and otherwise sft.",
    )


class TrainSettings(registry.AlgorithmKeys, _ObjectiveKey):
    """Give at most one length. With none, fine-tuning makes one pass (an epoch) over large data
    and at least 100 steps on small data, and a new model sees 20 tokens a parameter."""

    affects = ("train",)

    steps: int | None = setting(None, "Length in optimizer steps.", ge=1)
    passes: float | None = setting(None, "Length in passes over the training data.", gt=0)
    tokens: int | None = setting(None, "Length in tokens.", ge=1)
    tokens_per_parameter: float | None = setting(None, "Length in tokens a parameter.", gt=0)
    hours: float | None = setting(None, "The longest run that ends within this time.", gt=0)
    dollars: float | None = setting(
        None, "The longest run that costs no more than this at `cost.per_hour`.", gt=0
    )
    after: AfterSettings | None = setting(
        None, "The finished run that this one extends. The length counts that run too."
    )

    batch_size: int | None = setting(
        None,
        "Samples in one optimizer step, over all devices. By default 16, or 8 prompts for grpo, "
        "and fewer in a fine-tune on under 800 examples.",
        ge=1,
    )
    batch_tokens: int | None = setting(None, "The batch in tokens, in place of `batch_size`.", ge=1)
    short_last_batch: bool = setting(
        False,
        "End each pass with a short batch, as transformers does. By default the next fills it.",
    )
    growth: GrowthSettings | None = setting(None, "Let the batch grow.")

    optimizer: Literal["adamw", "adamw-8bit", "muon", "sgd"] | None = setting(
        None, "By default, muon with `model.depth` and adamw otherwise. sgd has Nesterov momentum."
    )
    lr: float | None = setting(
        None,
        "The peak learning rate. By default the dry run chooses it, from the model's size and "
        "short trials. Preferences and methods that sample take 1e-6, or 1e-5 with LoRA.",
        ge=0,
    )
    betas: tuple[float, float] | None = setting(
        None,
        "AdamW's betas; the first is also sgd's momentum. By default (0.9, 0.999), or "
        "(0.8, 0.95) beside muon.",
    )
    eps: float = setting(1e-8, "AdamW's epsilon.", gt=0)
    weight_decay: float = setting(0.01, "Weight decay. It skips biases and norms.", ge=0)
    clip: float = setting(1.0, "Gradient clipping: the largest norm, or 0 for none.", ge=0)
    muon: MuonSettings = setting(MuonSettings(), "More settings for `optimizer: muon`.")

    schedule: (
        Literal["cosine", "linear", "constant", "polynomial", "flat-decay", "plateau"] | None
    ) = setting(
        None,
        "The LR schedule. By default, flat-decay with muon and cosine otherwise. plateau halves "
        "it when validation stops improving.",
    )
    warmup: float = setting(
        0.03, "Warm-up: a share of the schedule if below 1, and otherwise steps.", ge=0
    )
    warmup_from_zero: bool = setting(
        False,
        "Warm up as transformers does: the first step's rate is 0, and a share is rounded up.",
    )
    final_lr: float = setting(0.0, "The learning rate at the end of the schedule.", ge=0)
    horizon: int | None = setting(
        None, "The schedule's length in steps, where it differs from the run's.", ge=1
    )
    power: float = setting(2.0, "The exponent of the polynomial schedule.", gt=0)
    decay_share: float = setting(0.5, "The share of flat-decay (WSD) that decays.", gt=0, le=1)
    patience: int = setting(2, "Validations with no gain before plateau halves the rate.", ge=1)

    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16", "pure-bf16"] = setting(
        "auto",
        "The arithmetic. auto is bf16 on a GPU that has it, fp16 with a scaler on an older one, "
        "and fp32 on a CPU. Trained weights stay in fp32, except with pure-bf16, which halves the "
        "memory of weights, gradients and optimizer state and rounds stochastically.",
    )
    neftune: float = setting(0.0, "NEFTune's alpha: noise on the embeddings in training.", ge=0)
    replay: float | None = setting(
        None,
        "The share of samples that are the base model's own answers to general prompts. It holds "
        "drift down. By default up to 0.25 for a general assistant with no `lr`, and otherwise 0.",
        ge=0,
        le=0.9,
    )
    word_dropout: float | None = setting(
        None,
        "For a classifier of texts, the share of a row's words that is left out, anew in each "
        "epoch after the first. By default 0.2 in a fine-tune.",
        ge=0,
        le=0.5,
    )
    seed: int = setting(42, "Seeds new weights, the order of samples and dropout.", ge=0, lt=2**64)
    export: Literal["best", "last"] = setting(
        "best",
        "Export the weights with the lowest validation loss (for a classifier, the best accuracy), "
        "or the last ones.",
    )
    best_by: MetricName | None = setting(
        None,
        "Export the weights that score highest on this metric, over up to 128 validation rows. It "
        "takes any name that `evaluate.metrics` takes.",
    )
    callbacks: list[str] = setting(
        [], "Callbacks, each as `module:Class` or `file.py:Class`.", affects=()
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        given = [key for key in LENGTHS if getattr(self, key) is not None]
        if len(given) > 1:
            raise ValueError(f"give one length, not {' and '.join(given)}")
        if self.batch_size and self.batch_tokens:
            raise ValueError("give batch_size or batch_tokens, not both")
        if self.growth and self.short_last_batch:
            raise ValueError("give growth or short_last_batch, not both")
        if self.growth and (self.hours or self.dollars):
            raise ValueError("growth needs a length in steps, passes or tokens, not a budget")
        if self.growth and self.growth.on_plateau and not self.steps:
            raise ValueError("growth.on_plateau needs a length in steps")
        if self.lr is not None and self.final_lr > self.lr:
            raise ValueError(f"final_lr ({self.final_lr:g}) is above lr ({self.lr:g}); lower it")
        if self.betas and not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError("each of betas must be at least 0 and below 1")
        if self.best_by and self.export == "last":
            raise ValueError("best_by chooses the weights to export, so it needs export: best")
        for key, schedule in _SCHEDULE_OF.items():
            changed = getattr(self, key) != type(self).model_fields[key].default
            if changed and self.schedule != schedule:
                raise ValueError(f"{key} needs schedule: {schedule}")
        if self.objective is not None and (error := registry.name_error(self.objective)):
            raise ValueError(error.rstrip("."))
        if self.teacher_revision and not self.teacher:
            raise ValueError("teacher_revision needs a teacher: name one, or drop it")
        if self.selects_algorithm and (error := registry.settings_error(self.algorithm)):
            raise ValueError(error)
        return self

    @property
    def has_length(self) -> bool:
        return any(getattr(self, key) is not None for key in LENGTHS)

    @property
    def selects_algorithm(self) -> bool:
        """Whether these settings select the algorithm. If not, the kind of data does."""
        return registry.requested_name(self) is not None

    @property
    def algorithm(self) -> Algorithm:
        """The algorithm that these settings select, or else the one for plain answers."""
        return registry.algorithm_of(self)

    @property
    def samples_answers(self) -> bool:
        """Whether the model writes the answers that it learns from, so that prompts are enough."""
        return self.algorithm.samples_answers

    @property
    def teacher_model(self) -> ModelSettings | None:
        if not self.teacher:
            return None
        return ModelSettings(name=self.teacher, revision=self.teacher_revision)

    def local_files(self) -> dict[str, list[str]]:
        named = self.objective, self.best_by, *self.rewards
        files = [file for name in named if (file := user_file(name or ""))]
        if self.teacher and Path(expand_home(self.teacher)).is_dir():
            files.append(self.teacher)
        return {"train": files} if files else {}


_SCHEDULE_OF = {"power": "polynomial", "decay_share": "flat-decay", "patience": "plateau"}


class ValidationSettings(Section):
    """The loss on the validation split, measured during training."""

    affects = ("train",)

    every: Every = setting(
        "auto",
        'How often: steps, "1 pass", "30 minutes", "20%" of the run, or "never". auto is five '
        "times, or up to 25 in a long run of many passes.",
    )
    tokens: int | None = setting(
        None,
        "Use at most this many tokens each time. By default 4% of the run's tokens (two batches "
        "with a budget), and between 1,024 and a million.",
        ge=1,
    )


class CheckpointSettings(Section):
    """Saves that training can resume from. A stop or the last step always saves."""

    affects = ("dry_run",)

    every: Every = setting(
        "10 minutes", 'How often: steps, "1 pass", "30 minutes", "20%" of the run, or "never".'
    )
    keep: int = setting(2, "Keep this many of the newest, and the best beside them.", ge=1)
    background: Literal["auto", "on", "off"] = setting(
        "auto", "Write while training continues. auto does so where memory holds a copy."
    )


class RepairSettings(Section):
    """What training does when the loss spikes or stops being finite."""

    affects = ("train",)

    spike: float = setting(
        2.0, "A loss this many times the recent median, and 1 above it, is a spike.", gt=1
    )
    patience: int = setting(5, "Bad steps in a row that cause a rollback.", ge=1)
    rollbacks: int = setting(3, "Rollbacks allowed before training stops.", ge=0)


class WindowSettings(Section):
    """Train for a while, then save and pause. The next run resumes."""

    hours: float | None = setting(None, "Pause after this long.", gt=0)
    passes: float | None = setting(None, "Pause after this many more passes.", gt=0)
