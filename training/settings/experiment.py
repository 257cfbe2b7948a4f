"""A whole experiment: every section of settings together."""

from typing import Any, Self

from pydantic import field_validator, model_validator

from .cost import CostSettings
from .credentials import refuse_credentials_in
from .data import DataSettings, TokenizerSettings
from .editions import former_defaults
from .evaluation import EvaluateSettings, GateSettings, GenerateSettings
from .export import ExportSettings
from .finish import FinishSettings
from .hardware import HardwareSettings
from .model import ModelSettings
from .push import PushSettings
from .rounds import RoundSettings
from .section import Section, setting
from .tracking import TrackingSettings
from .train import (
    CheckpointSettings,
    RepairSettings,
    TrainSettings,
    ValidationSettings,
    WindowSettings,
)


class Experiment(Section):
    """Only `model` and `data` must be given."""

    model: ModelSettings = setting(..., "The model to start from.")
    data: DataSettings = setting(..., "What it learns from.")
    tokenizer: TokenizerSettings = setting(TokenizerSettings(), "How text becomes tokens.")
    train: TrainSettings = setting(TrainSettings(), "Length, batch, optimizer and schedule.")
    validation: ValidationSettings = setting(ValidationSettings(), "Validation during training.")
    checkpoint: CheckpointSettings = setting(CheckpointSettings(), "Saves during training.")
    repair: RepairSettings = setting(RepairSettings(), "Rollback after a spike or NaN.")
    window: WindowSettings = setting(WindowSettings(), "Pause after a time or a number of passes.")
    hardware: HardwareSettings = setting(HardwareSettings(), "Devices, parallelism and memory.")
    cost: CostSettings = setting(CostSettings(), "The hourly price and the spending cap.")
    tracking: TrackingSettings = setting(TrackingSettings(), "Dashboards and alerts.")
    evaluate: EvaluateSettings = setting(EvaluateSettings(), "Held-out loss and benchmarks.")
    generate: GenerateSettings = setting(GenerateSettings(), "Generation tests.")
    export: ExportSettings = setting(ExportSettings(), "Files for llama.cpp and Ollama.")
    gates: GateSettings = setting(GateSettings(), "What a model must reach to be published.")
    push: PushSettings = setting(PushSettings(), "Where it is published.")
    rounds: RoundSettings | None = setting(None, "Rejection sampling.")
    finish: FinishSettings = setting(FinishSettings(), "Notices, and a last command.")
    storage: str | None = setting(
        None,
        "An s3:// location that keeps data, outputs and checkpoints.",
        pattern=r"^s3://[^/\s]+",
    )

    @field_validator("storage", mode="before")
    @classmethod
    def _holds_no_key(cls, url: Any) -> Any:
        refuse_credentials_in(str(url), "storage")  # pydantic's own error would quote the URL
        return url

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.train.dollars and not self.cost.per_hour:
            raise ValueError("train.dollars needs a price: set cost.per_hour")
        if self.train.schedule == "plateau" and self.validation.every == "never":
            raise ValueError("train.schedule: plateau needs validation: set validation.every")
        if self.tokenizer.vocab_size and not self.model.from_scratch:
            raise ValueError(
                "a new tokenizer does not fit pretrained weights: drop tokenizer.vocab_size, or "
                "set model.weights: random"
            )
        self.gates.refuse_unmeasured(self.evaluate, self.train.rewards)
        return self

    @model_validator(mode="after")
    def _read_data_for_the_objective(self) -> Self:
        needs = self.train.algorithm.learns_from if self.train.selects_algorithm else None
        if needs and self.data.learn_from not in (None, needs):
            raise ValueError(
                f"data.learn_from is {self.data.learn_from}, and the objective learns from "
                f"{needs}: drop data.learn_from"
            )
        if needs:  # both are frozen, and the value must not count as one that the user gave
            data = self.data.model_copy()
            vars(data)["learn_from"] = needs
            vars(self)["data"] = data
        return self

    def with_max_length(self, tokens: int) -> Self:
        """The settings as the stages after tokenize see them. No identity changes."""
        return self.model_copy(update={"data": self.data.with_max_length(tokens)})

    def under(self, edition: int) -> Self:
        sections = {}
        for name, section in self._sections().items():
            defaults = former_defaults(edition, name)
            unset = {key: defaults[key] for key in defaults.keys() - section.model_fields_set}
            sections[name] = section.model_copy(update=unset).under(edition)
        return super().under(edition).model_copy(update=sections)

    def identity(self, stage: str) -> dict[str, Any]:
        """A default is left out as the run's edition has it, so no release changes an identity."""
        chosen = {}
        for name, section in self._sections().items():
            chosen[name] = values = section.identity(stage)
            for key, default in former_defaults(self.edition, name).items():
                if getattr(section, key) == default:
                    values.pop(key, None)
                elif stage in section.stages_of(key):
                    values |= section.model_dump(mode="json", include={key})
        return {name: values for name, values in chosen.items() if values}

    def _sections(self) -> dict[str, Section]:
        return {name: value for name, value in self if isinstance(value, Section)}
