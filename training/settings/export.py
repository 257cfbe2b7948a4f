"""The files that are made for other engines to serve."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, model_validator

from .section import Section, setting

Quantization = Literal["f16", "q8_0", "q4_k_m"]

_MARGINS = {"f16": 0.02, "q8_0": 0.05, "q4_k_m": 0.25}  # nats a token


def _listed_once(value: object) -> object:
    """llama.cpp itself writes these names in capitals."""
    names = value if isinstance(value, list) else [value]
    return list(dict.fromkeys(str(name).lower() for name in names))


class ExportSettings(Section):
    """Each file is tested in the engine that will serve it, and one that fails stops the push."""

    affects = ("export",)

    gguf: Annotated[list[Quantization], BeforeValidator(_listed_once)] = setting(
        [],
        "GGUF files for llama.cpp and Ollama. The Modelfile and `fournee serve` take the first.",
        affects=("export", "report", "push"),
    )
    modelfile: bool | None = setting(
        None,
        "Write a Modelfile for Ollama. By default, wherever Ollama can build training's prompts; "
        "true refuses a run in which it cannot.",
        affects=("export", "report", "push"),
    )
    tokens: int = setting(2048, "Held-out tokens on which each file meets the model.", ge=64)
    margin: float | None = setting(
        None,
        "How far a file's held-out loss may lie from the model's. By default, "
        + ", ".join(f"{margin} for {name}" for name, margin in _MARGINS.items())
        + ".",
        affects=("report", "push"),
        gt=0,
    )

    @model_validator(mode="after")
    def _has_files_to_test(self) -> Self:
        if not self.variants and self.model_dump(exclude_defaults=True):
            raise ValueError("margin, modelfile and tokens are for GGUF files: set export.gguf")
        return self

    @property
    def variants(self) -> list[str]:
        """One for each file that is asked for, in any format."""
        return [*self.gguf]

    def margin_of(self, variant: str) -> float:
        return self.margin or _MARGINS[variant]
