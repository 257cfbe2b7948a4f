"""Chooses the template, and writes into it all that must hold wherever the model is used."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from ...disk.files import expand_home
from ...errors import UserError
from ...settings.data import DataSettings

log = logging.getLogger(__name__)

CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n"
    "{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Ends each turn with the token that a base model already stops on. A new token would start
# untrained, and stay so under LoRA.
_PLAIN = (
    "{% for message in messages %}<|{{ message['role'] }}|>\n"
    "{{ message['content'] }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
_CLOCK = "{% macro strftime_now(format) %}"
_DIRECTIVES = [f"%{letter}" for letter in "YymdeBbAajFDHIMSTpZz"] + ["%-d", "%-m"]


def choose(own: str | None, settings: DataSettings, starts_with_bos: bool) -> str:
    """The template's source, given the model's `own`."""
    if own and not settings.template:
        return own
    if not settings.template:
        log.info("The model has no chat template, so it gets the plain one.")
    if built_in := {"chatml": _CHATML, "plain": _PLAIN}.get(settings.template or "plain"):
        return "{{ bos_token }}" * starts_with_bos + built_in
    path = Path(expand_home(settings.template or ""))
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"data.template: {path} cannot be read as UTF-8 text. "
            "Name a Jinja file, chatml or plain."
        ) from error


def with_date_and_options(source: str, settings: DataSettings) -> str:
    """Options become defaults, so that whoever uses the export may still pass others."""
    lines = []
    if writes_date(source):
        source = re.sub(rf"(?m)^{re.escape(_CLOCK)}.*\n", "", source)  # an earlier training's
        values = {code: settings.date.strftime(code) for code in _DIRECTIVES}
        filters = "".join(f"|replace('{code}', '{value}')" for code, value in values.items())
        lines.append(f"{_CLOCK}{{{{ format{filters} }}}}{{% endmacro %}}")
    for name, value in settings.template_options.items():
        if not re.search(rf"\b{name}\b", source):
            log.warning("data.template_options: this template never reads %s.", name)
        lines.append(f"{{% if {name} is not defined %}}{_assign(name, value)}{{% endif %}}")
    return _preceded(source, *lines)


def writes_date(source: str) -> bool:
    return "strftime_now" in source


def with_system_prompt(source: str, prompt: str) -> str:
    turn = _literal([{"role": "system", "content": prompt}])
    condition = "{% if messages[0]['role'] != 'system' %}"
    return _preceded(source, f"{condition}{{% set messages = {turn} + messages %}}{{% endif %}}")


def split_after_system_prompt(source: str) -> tuple[str, str]:
    """Through the line that `with_system_prompt` wrote, if there is one, and the rest."""
    opening = with_system_prompt("", "").partition('""')[0]
    line = re.search(rf"(?m)^{re.escape(opening)}.*\n", source)
    cut = line.end() if line else 0
    return source[:cut], source[cut:]


def with_system_in_user_turn(source: str) -> str:
    """For a template that takes no system turn."""
    system, user = "messages[0]['content']", "messages[1]['content']"
    joined = f"{system} ~ ('\\n\\n' if {system} else '') ~ {user}"

    def replacing(turns: int, content: str) -> str:
        turn = f"{{'role': 'user', 'content': {content} }}"
        return f"{{% set messages = [{turn}] + messages[{turns}:] %}}"

    return _preceded(
        source,
        "{% if messages[0]['role'] == 'system' %}"
        "{% if messages | length > 1 and messages[1]['role'] == 'user' %}"
        f"{replacing(2, joined)}{{% else %}}{replacing(1, system)}{{% endif %}}{{% endif %}}",
    )


def with_text_as_parts(source: str) -> str:
    """For a processor's template that takes only lists of parts."""
    as_parts = "{'role': turn['role'], 'content': [{'type': 'text', 'text': turn['content']}] }"
    return _preceded(
        source,
        "{% set listed = namespace(turns=[]) %}{% for turn in messages %}"
        f"{{% set listed.turns = listed.turns + [{as_parts} "
        "if turn['content'] is string else turn] %}"
        "{% endfor %}{% set messages = listed.turns %}",
    )


def with_final_stop(source: str) -> str:
    """For a template that writes nothing after the last answer, so that a model would not stop."""
    ended = "messages[-1]['role'] == 'assistant' and not add_generation_prompt"
    return source.removesuffix("\n") + f"{{{{ eos_token if {ended} else '' }}}}"


def with_eos(source: str, token: str) -> str:
    """Keeps what the template writes when the tokenizer's `eos_token` is changed."""
    return _preceded(source, _assign("eos_token", token)) if "eos_token" in source else source


def _preceded(source: str, *lines: str) -> str:
    return "".join(f"{line}\n" for line in lines) + source  # Jinja drops a newline after a tag


def _assign(name: str, value: Any) -> str:
    return f"{{% set {name} = {_literal(value)} %}}"


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(k)}: {_literal(v)}" for k, v in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False, default=str)
