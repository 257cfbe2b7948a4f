"""A preview on the terminal, or as JSON lines."""

import json
from collections import Counter

import numpy as np
from rich.text import Text

from ..training.data.preview import Piece, Preview, Shown
from ..training.data.summary import Lengths, columns_named, reasons
from ..training.display.terminal import printable
from ..training.sample import Sample
from .printing import console, say

_EDGE = 300  # characters shown at each end of a long piece
_BAD_ROWS_SHOWN = 5
_LABELS_SHOWN = 12
_BAR = 30


def print_json_lines(preview: Preview) -> None:
    def shown(sample: Sample) -> dict[str, object]:
        pieces = preview.pieces(sample)
        supervised = [piece.text for piece in pieces if piece.is_supervised]
        return {"text": "".join(piece.text for piece in pieces), "supervised": supervised}

    for row, samples in preview.rows():
        preview.refuse_bad_rows()
        if row.rejected:
            print(json.dumps(shown(samples[0]) | {"rejected": shown(samples[1])}))
            continue
        for sample in samples:
            print(json.dumps(shown(sample) | ({} if row.label is None else {"label": row.label})))
    preview.refuse_bad_rows()
    for label, text in _changes(preview):
        say(f"{label}: {text}")


def print_summary(preview: Preview, shown: int) -> None:
    kept = 0
    for kept, row in enumerate(preview.rows(), 1):
        for title, sample in zip(_titles(row), row.samples, strict=True) if kept <= shown else ():
            _line(f"{title}, {len(sample.ids):,} tokens", "bold")
            console.print(Text.assemble(*map(_styled, preview.pieces(sample))), soft_wrap=True)
            _line("")
    share = preview.supervised / max(1, preview.tokens)
    marked = "green" if console.color_system and not console.no_color else "between ⟦ and ⟧"
    sampled = " (the first of more; --json goes through all)" * preview.is_partial
    facts = [
        *(("Shape", f"{shape} in {source}") for source, shape in preview.shapes.items()),
        ("Rows", f"{kept:,} kept of {preview.records:,}{sampled}"),
        *_changes(preview),
        *_labels(preview.labels(), preview.is_partial),
        ("Tokens", f"{preview.tokens:,}, of which {share:.0%} are supervised (shown {marked})"),
        *_images(list(preview.images.values())),
        ("Overhead", _overhead(preview)),
        *_lengths(np.array(preview.lengths)),
    ]
    for label, text in facts:
        _line(f"{label:<11}{text}")


def _titles(shown: Shown) -> list[str]:
    row, count = shown.row, len(shown.samples)
    if row.rejected:
        return [f"{row.where}, chosen", f"{row.where}, rejected"]
    title = row.where + {None: "", True: ", labelled good", False: ", labelled bad"}[row.label]
    return [title + f", sample {number} of {count}" * (count > 1) for number in range(1, count + 1)]


def _changes(preview: Preview) -> list[tuple[str, str]]:
    cut = f"{preview.truncated:,} at {preview.settings.max_length:,} tokens (data.max_length)"
    return [
        *(
            ("Left out", f"{columns_named(columns)} of {source}")
            for source, columns in preview.left_out.items()
            if columns
        ),
        *([("Dropped", reasons(preview.dropped))] if preview.dropped else []),
        *(("Bad row", f"{bad.where}: {bad.reason}") for bad in preview.bad[:_BAD_ROWS_SHOWN]),
        *([("Truncated", cut)] if preview.truncated else []),
        *([("Adapted", reasons(preview.notes))] if preview.notes else []),
    ]


def _labels(counts: Counter[str], is_partial: bool) -> list[tuple[str, str]]:
    """Of many, the commonest and the rarest."""
    if not counts:
        return []
    lines = [f"{count:>7,}  {label}" for label, count in counts.most_common()]
    if (more := len(lines) - _LABELS_SHOWN) > 1:
        lines[_LABELS_SHOWN // 2 : -_LABELS_SHOWN // 2] = [f"{'...':>7}  {more:,} more"]
    found = f"{len(counts):,}{' in these first rows' * is_partial}, so this is a classifier"
    return [("Labels", found), *(("", line) for line in lines)]


def _images(tokens: list[int]) -> list[tuple[str, str]]:
    if not tokens:
        return []
    each = " to ".join(f"{count:,}" for count in sorted({min(tokens), max(tokens)}))
    return [("Images", f"{len(tokens):,}, of {each} tokens each (see data.max_image_size)")]


def _overhead(preview: Preview) -> str:
    tokens, length = preview.encoder.overhead(), preview.settings.max_length
    if preview.kind == "chat":
        return f"the template adds {tokens:,} tokens to a question and its answer"
    return f"{tokens} for each document; they are joined into blocks of {length:,} tokens"


def _lengths(lengths: np.ndarray) -> list[tuple[str, str]]:
    if not len(lengths):
        return []
    of = Lengths.of(lengths)
    spread = f"median {of.median:,}, 90% up to {of.p90:,}, 99% up to {of.p99:,}"
    powers = np.ceil(np.log2(lengths)).astype(int)
    counts = np.bincount(powers)
    return [
        ("Length", f"{spread}, longest {of.longest:,}"),
        *(
            (
                "",
                f"up to {2**power:>9,}  {count:>7,}  {'█' * -(-_BAR * count // counts.max())}",
            )
            for power, count in enumerate(counts.tolist())
            if power >= powers.min()
        ),
    ]


def _styled(piece: Piece) -> tuple[str, str]:
    text = piece.text
    if len(text) > 3 * _EDGE:
        text = f"{text[:_EDGE]} [... {len(text) - 2 * _EDGE:,} characters ...] {text[-_EDGE:]}"
    text = printable(text)
    if not piece.is_supervised:
        return text, "dim"
    return (text, "green") if console.color_system and not console.no_color else (f"⟦{text}⟧", "")


def _line(text: str, style: str = "") -> None:
    console.print(Text(printable(text).rstrip(), style), soft_wrap=True)
