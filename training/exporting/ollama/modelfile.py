"""Ollama's Modelfile for a GGUF file."""

import json
import re
from dataclasses import dataclass
from typing import Self

from ..exporter import ExportSource
from .go_template import NoModelfile, go_template

_DEFAULT_CONTEXT = 4096  # Ollama's own, at which it silently cuts a prompt
# `ollama create` gives these a renderer that is written in Go, and ignores TEMPLATE.
_OWN_RENDERERS = ("gemma4", "laguna", "nemotron_h")


@dataclass(frozen=True)
class Modelfile:
    template: str
    stops: list[str]
    temperature: float
    context: int

    @classmethod
    def of(cls, source: ExportSource, tokens: int) -> Self:
        """`tokens` hold the longest prompt and its answer. Raises NoModelfile."""
        config = json.loads((source.folder / "config.json").read_bytes())
        if source.kind == "chat" and config["model_type"].startswith(_OWN_RENDERERS):
            raise NoModelfile(f"Ollama puts its own template on every {config['model_type']} model")
        limit = (config.get("text_config") or config).get("max_position_embeddings") or tokens
        return cls(
            template=go_template(source) if source.kind == "chat" else "{{ .Prompt }}",
            stops=_stops(source),
            temperature=source.temperature,
            context=min(limit, max(tokens, _DEFAULT_CONTEXT)),
        )

    def text(self, weights: str) -> str:
        parameters = {
            "num_ctx": self.context,
            "temperature": f"{self.temperature:g}",
            # Ollama's OpenAI API takes a temperature of 1 in place of the Modelfile's.
            "top_k": 0 if self.temperature else 1,
            "top_p": 1,
            "repeat_penalty": 1,
        }
        lines = (
            f"FROM {weights}",
            *(f"PARAMETER {name} {value}" for name, value in parameters.items()),
            *(f'PARAMETER stop "{stop}"' for stop in self.stops),
            f'TEMPLATE """{self.template}"""',
        )
        return "\n".join(lines) + "\n"


def _stops(source: ExportSource) -> list[str]:
    """Those that a Modelfile can quote. Ollama also stops on the GGUF file's own."""
    file = source.folder / "generation_config.json"
    declared = json.loads(file.read_bytes()).get("eos_token_id", []) if file.exists() else []
    ids = [source.tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
    stops = source.tokenizer.convert_ids_to_tokens(list(dict.fromkeys(ids)))
    return [stop for stop in stops if stop and not re.search('["\n\r]', stop)]
