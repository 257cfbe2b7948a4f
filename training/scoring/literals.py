"""Values as templates write them in tool calls: JSON, Python, or a mixture of the two."""

import json
import re
from contextlib import suppress
from typing import Any

_CLOSING = {"{": "}", "(": ")", "[": "]"}
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_SCALAR = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?|(?i:true|false|null|none)")
_KEY = re.compile(r"""\s*("[^"\n]*"|'[^'\n]*'|[^\n:=,(){}\[\]]+?)\s*[:=]""")
_SPACE = re.compile(r"\s*")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)", re.DOTALL)
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", "'": "'", '"': '"'}


def guess_type(text: str) -> Any:
    """Parse `text` as a number, constant, list or object, or else return it as it is."""
    text = text.strip()
    with suppress(ValueError, RecursionError):
        value, end = Literals().value_at(text, 0)
        if end == len(text) and not isinstance(value, str):
            return value
    return text


def guess_types(arguments: Any) -> Any:
    """Parse a call's string arguments, so that 7 and "7" compare equal."""
    if not isinstance(arguments, dict):
        return arguments
    return {key: guess_type(v) if isinstance(v, str) else v for key, v in arguments.items()}


class Literals:
    """`quote` is a template's own delimiter of a string. With `escapes`, a backslash escapes."""

    def __init__(self, quote: str = '"', escapes: bool = True) -> None:
        self._quotes, self._escapes = (quote, '"', "'"), escapes

    def value_at(self, text: str, at: int, depth: int = 0) -> tuple[Any, int]:
        """The value and where it ends. Raises ValueError if there is none."""
        at = _after_space(text, at)
        if quote := next((mark for mark in self._quotes if text.startswith(mark, at)), None):
            return self._string(text, at + len(quote), quote, depth)
        if text[at : at + 1] in _CLOSING:
            return self._collection(text, at, depth + 1)
        if scalar := _SCALAR.match(text, at):
            word = scalar[0].lower()
            return _CONSTANTS[word] if word in _CONSTANTS else json.loads(word), scalar.end()
        raise ValueError(f"no value at {at}")

    def _collection(self, text: str, at: int, depth: int) -> tuple[Any, int]:
        is_list, closing = text[at] == "[", _CLOSING[text[at]]
        keys, values, at = [], [], _after_space(text, at + 1)
        while not text.startswith(closing, at):
            if not is_list:
                if not (key := _KEY.match(text, at)):
                    raise ValueError(f"no key at {at}")
                keys.append(key[1].replace(self._quotes[0], "").strip("\"'"))
                at = key.end()
            value, at = self.value_at(text, at, depth)
            values.append(value)
            at = _after_space(text, at)
            if text.startswith(",", at):
                at = _after_space(text, at + 1)
            elif not text.startswith(closing, at):
                raise ValueError(f"no comma at {at}")
        return values if is_list else dict(zip(keys, values, strict=True)), at + 1

    def _string(self, text: str, at: int, quote: str, depth: int) -> tuple[str, int]:
        mark = re.escape(quote)
        if len(quote) > 1:
            pattern = rf"(.*?){mark}"
        elif self._escapes or depth > 1:  # an inner value goes through repr or tojson
            found = re.compile(rf"((?:[^\\{mark}]|\\.)*){mark}", re.DOTALL).match(text, at)
            if found:
                return _unescaped(found[1]), found.end()
            raise ValueError(f"the string at {at} never ends")
        else:  # the string may hold its own quote, so only what follows shows its end
            pattern = rf"(.*?){mark}(?=\s*(?:,\s*[\w.-]+\s*[:=]|[)}}]\s*(?:[,\]<\n]|$)))"
        if not (found := re.compile(pattern, re.DOTALL).match(text, at)):
            raise ValueError(f"the string at {at} never ends")
        return found[1], found.end()


def _unescaped(text: str) -> str:
    def character(escape: re.Match[str]) -> str:
        code = escape[1]
        return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, escape[0])

    halves = _ESCAPE.sub(character, text).encode("utf-16", "surrogatepass")
    return halves.decode("utf-16", "replace")  # JSON writes an emoji as a surrogate pair


def _after_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at
