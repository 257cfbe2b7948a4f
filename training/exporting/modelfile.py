"""Ollama's Modelfile. Ollama takes Go templates, so the Jinja one is worked out from its output."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

from jinja2 import TemplateError

from .exporter import Source

log = logging.getLogger(__name__)

_ROLES = {"S": "system", "U": "user", "A": "assistant"}
_WORDS = "Zq{}qZ"  # stands for a turn's content, and is in no template
_GO_TEMPLATE = """\
{{- if .System }}<before_system>{{ .System }}<after_system>
{{- else }}<start>{{ end }}
{{- range $place, $turn := .Messages }}
{{- $last := eq (len (slice $.Messages $place)) 1 }}
{{- if eq .Role "user" }}{{ .Content }}
{{- if $last }}<after_last_question>{{ else }}<after_question>{{ end }}
{{- else if eq .Role "assistant" }}{{ .Content }}
{{- if not $last }}<after_answer>{{ end }}
{{- end }}
{{- end }}"""


@dataclass(frozen=True)
class _Frame:
    """The text that a chat template writes around the turns."""

    start: str
    """Up to the first question, with the default system prompt if there is one."""
    before_system: str
    after_system: str
    after_question: str
    after_answer: str
    after_last_question: str

    def as_go_template(self) -> str:
        return re.sub(r"<(\w+)>", lambda slot: _literal(getattr(self, slot[1])), _GO_TEMPLATE)


def modelfile(weights: str, source: Source, stops: Sequence[str], temperature: float) -> str | None:
    """None if no Go template of ours writes chats as training did."""
    template = "{{ .Prompt }}"
    if source.kind == "chat":
        if not (frame := _frame(source)):
            log.warning("No Modelfile is written: this chat template has no form for Ollama.")
            return None
        template = frame.as_go_template()
    lines = (
        f"FROM {weights}",
        f'TEMPLATE """{template}"""',
        # A Modelfile cannot quote these characters. Ollama stops on the model's own end token too.
        *(f'PARAMETER stop "{stop}"' for stop in stops if not re.search('["\n\r]', stop)),
        f"PARAMETER temperature {temperature:g}",
        "PARAMETER repeat_penalty 1",  # as in the tests; Ollama's own is 1.1
    )
    return "\n".join(lines) + "\n"


def _frame(source: Source) -> _Frame | None:
    """Read off a chat of two questions, and held to a longer one and to one with a system turn."""
    match _between_turns(source, "UAU"):
        case [start, "0", question, "1", answer, "2", last]:
            later = [question, "2", answer, "3", last]
        case _:
            return None
    longer = [start, "0", question, "1", answer, "2", question, "3", answer, "4", last]
    if _between_turns(source, "UAUAU") != longer:
        return None
    match _between_turns(source, "SUAU"):
        case [before, "0", after, "1", *rest] if rest == later:
            return _Frame(start, before, after, question, answer, last)
        case pieces if "0" not in pieces:  # then training writes it into the first question
            return _Frame(start, start, "\n\n", question, answer, last)
    return None


def _between_turns(source: Source, roles: str) -> list[str]:
    """The template's own text, and the number of each turn at the place where it is written."""
    turns = [{"role": _ROLES[role], "content": _WORDS.format(n)} for n, role in enumerate(roles)]
    try:
        return re.split(_WORDS.format(r"(\d)"), source.text_of(turns))
    except (TemplateError, ValueError):  # it refuses these turns, or there is no template
        return []


def _literal(text: str) -> str:
    """A Go string, so that neither the template nor the Modelfile acts on anything in `text`."""
    plain = (c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in text)
    return '{{ "' + "".join(plain).replace("\\U0000000a", "\\n") + '" }}'
