"""Which model is trained, and which part of it."""

from typing import Any, Literal, Self

from pydantic import model_validator

from .section import Section, setting

_TOKENIZE_TOO = ("tokenize", "train")


class LoraSettings(Section):
    """Train a low-rank adapter and leave the model's own weights as they are."""

    rank: int = setting(16, "The adapter's rank.", ge=1)
    alpha: float = setting(32.0, "The update is scaled by alpha / rank.", gt=0)
    dropout: float = setting(0.0, "Dropout on the adapter's input.", ge=0, lt=1)
    targets: list[str] | None = setting(
        None,
        "Names of the layers to adapt. By default, the text model's linear layers and experts.",
    )
    dora: bool = setting(False, "DoRA: learn each weight row's length apart from its direction.")
    rslora: bool = setting(False, "rsLoRA: scale the update by alpha / sqrt(rank).")
    export: Literal["merged", "adapter"] = setting(
        "merged", "Export a whole model with the adapter merged in, or the adapter alone."
    )
    quantize: bool = setting(False, "QLoRA: hold the frozen weights in 4 bits (extra `quantize`).")


class ModelSettings(Section):
    """The starting point: one of `name`, `experiment`, `depth` and `family`."""

    affects = ("train",)

    name: str | None = setting(None, "A Hub id or a folder.", affects=_TOKENIZE_TOO)
    revision: str | None = setting(
        None,
        "A Hub branch, tag or commit. By default, main as of the first run.",
        affects=_TOKENIZE_TOO,
    )
    experiment: str | None = setting(
        None, "Start from this experiment's export.", affects=_TOKENIZE_TOO
    )
    weights: Literal["pretrained", "random"] = setting(
        "pretrained", "`random` takes only the architecture and the tokenizer from `name`."
    )
    depth: int | None = setting(None, "Layers of a new model in nanochat's design.", ge=1)
    aspect_ratio: int = setting(
        64, "With `depth`: the width is depth times this, rounded up to a multiple of 128.", ge=1
    )
    family: str | None = setting(
        None, "The transformers model type of a new model, such as `llama`, `mistral` or `opt`."
    )
    config: dict[str, Any] = setting(
        {}, "Values for the transformers config, such as `hidden_size` or `num_hidden_layers`."
    )
    dropout: float | None = setting(
        None, "Sets every dropout rate that the family has. By default, the config's.", ge=0, lt=1
    )
    lora: LoraSettings | None = setting(None, "Train a LoRA adapter; `{}` takes the defaults.")
    train_tower: bool = setting(
        False, "Train the vision tower and its projector too. Each step then encodes its images."
    )

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        given = [key for key in ("name", "experiment", "depth", "family") if getattr(self, key)]
        if len(given) != 1:
            found = f"found {' and '.join(given)}" if given else "found none"
            raise ValueError(f"give one of name, experiment, depth and family ({found})")
        if self.aspect_ratio != 64 and not self.depth:
            raise ValueError("aspect_ratio needs depth")
        if self.revision and not self.name:
            raise ValueError("revision needs name")
        if self.lora and self.train_tower:
            raise ValueError("train_tower is for full fine-tuning: remove it, or remove lora")
        if self.lora and self.from_scratch:
            raise ValueError("lora needs pretrained weights: set name or experiment")
        return self

    @property
    def quantized(self) -> bool:
        return bool(self.lora and self.lora.quantize)

    @property
    def from_scratch(self) -> bool:
        return bool(self.depth or self.family or self.weights == "random")
