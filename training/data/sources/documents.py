"""Plain text files. Only their line ends are changed, to a line feed."""

from collections.abc import Iterator

from .records import RawRecord

_MAX_CHARACTERS = 2_000_000  # a tokenizer needs over 100 bytes for each character that it holds


def read_documents(parts: Iterator[str], name: str, unit: str) -> Iterator[RawRecord]:
    """A document over `_MAX_CHARACTERS` is split, at the start of a line."""
    held: list[str] = []
    size, first = 0, 1

    def document() -> Iterator[RawRecord]:
        text = "".join(held)
        if text.strip():
            text = text if unit == "file" else text.removesuffix("\n")
            yield RawRecord(f"{name} line {first}", {"text": text})

    for number, line in _lines(parts):
        is_break = unit == "paragraph" and not line.strip()
        if unit == "line" or is_break or size + len(line) > _MAX_CHARACTERS:
            yield from document()
            held, size, first = [], 0, number + is_break
        if not is_break:
            held.append(line)
            size += len(line)
    yield from document()


def _lines(parts: Iterator[str]) -> Iterator[tuple[int, str]]:
    number = 1
    for part in parts:
        line = part.rstrip("\r\n") + "\n" if part[-1] in "\r\n" else part
        for start in range(0, len(line), _MAX_CHARACTERS):
            yield number, line[start : start + _MAX_CHARACTERS]
        number += line.endswith("\n")
