"""Estimate the size of a data set from its first rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, BinaryIO, NamedTuple

from pyarrow import parquet

from ..data.row import Row
from ..data.shapes.cleaning import Kept, clean_rows
from ..data.sources.locations import DataFile, is_image, list_files, remote_errors
from ..data.splits.classes import classes_of
from ..data.splits.reading import Forms
from ..data.store import Kind
from ..data.tokens.encoding import Encoded, Encoder
from ..data.tokens.tokenizer import fit_tokenizer
from ..data.tokens.truncation import LengthStats, within_context
from ..errors import UserError
from ..settings.data import DataSettings, Source
from .data_size import DataSize

_BYTES_READ = 16 * 2**20  # of each source
_ROWS_TOKENIZED = 500
_CHARACTERS_TOKENIZED = 100_000  # of each document
_CHARACTERS_PER_TOKEN = 4.0


@dataclass(frozen=True)
class _FirstRows:
    rows: list[Row]
    total_rows: float  # in the whole source
    shape: str


class _MeanRow(NamedTuple):
    tokens: float
    samples: float
    longest_chat: int = 0


def sampled_size(
    data: DataSettings,
    tokenizer: Any | None,
    context: int | None = None,
    has_narrow_form: Callable[[list[Row]], bool] = lambda rows: False,
) -> DataSize:
    """With no `tokenizer`, characters are counted. `context` is the model's, if it has one."""
    can_chat = bool(tokenizer and tokenizer.chat_template)  # before it is given a template
    heads = [_read_first_rows(source) for split, source in data.sources() if split == "train"]
    forms = Forms()
    for row in (row for head in heads for row in head.rows):
        forms.add(row, data)
    is_text, learn_from = forms.kind == "text", forms.learn_from(data)
    data = within_context(data, forms.kind or "chat", context)
    means = [_mean_row(head.rows, data, tokenizer, is_text) for head in heads]
    counts = [head.total_rows for head in heads]
    rows, length = sum(counts), fmean([mean.tokens for mean in means], counts)
    samples = 1 if learn_from == "pairs" else fmean([mean.samples for mean in means], counts)
    counted = "by its tokenizer" if tokenizer else f"at {_CHARACTERS_PER_TOKEN:g} characters each"
    origin = (
        f"The data has about {rows * length:,.0f} tokens in {rows:,.0f} row(s), counted {counted} "
        f"from the first {sum(len(head.rows) for head in heads):,}."
    )
    sampled, shapes = [row for head in heads for row in head.rows], [head.shape for head in heads]
    classes = classes_of(sampled, shapes, data) if learn_from == "answers" and not is_text else None
    labels = len(classes.labels) if classes else 0
    size = DataSize.of_rows(data, rows, length, is_text, origin, learn_from, samples, labels)
    fit = LengthStats(longest_kept=max(mean.longest_chat for mean in means))
    is_general = can_chat and not (is_text or labels or has_narrow_form(sampled))
    return replace(
        size,
        max_length=fit.max_length(data),
        has_images=any(row.images for row in sampled),
        trains_an_assistant=is_general,
    )


def _read_first_rows(source: Source) -> _FirstRows:
    files, rows, shape, bytes_read, share = list_files(source), [], "", 0, 0.0
    for file, weight in zip(files, _weights(files), strict=True):
        with remote_errors(source), file.open() as (stored, size):
            position = 0
            for seen, outcome in enumerate(clean_rows(stored, file, source)):
                # Readers buffer, so the old offset is only known to be consumed once it moves.
                used, position = position, stored.tell()
                if bytes_read > _BYTES_READ and position != used:
                    read = share + weight * _share_read(stored, used / max(size, 1), seen)
                    total = len(rows) / read
                    return _FirstRows(rows, min(total, source.limit.rows or total), shape)
                if isinstance(outcome, Kept):
                    rows.append(outcome.row)
                    shape, bytes_read = outcome.shape.name, bytes_read + outcome.cost
        share += weight
        if rows and bytes_read > _BYTES_READ and is_image(file.name):
            return _FirstRows(rows, min(len(files), source.limit.rows or len(files)), shape)
    if not rows:
        raise UserError(f"{source.location} has no usable row. `fournee preview` shows why.")
    return _FirstRows(rows, min(len(rows), source.limit.rows or len(rows)), shape)


def _share_read(stored: BinaryIO, by_offset: float, records: int) -> float:
    """Parquet is read column by column, so the offset in the file says nothing."""
    stored.seek(0)
    is_parquet = stored.read(4) == b"PAR1"
    return records / parquet.read_metadata(stored).num_rows if is_parquet else by_offset


def _weights(files: list[DataFile]) -> list[float]:
    """Each file's share of the source. Remote shards are assumed equal, to save requests."""
    sizes = [1 if file.filesystem else Path(file.path).stat().st_size for file in files]
    return [size / max(1, sum(sizes)) for size in sizes]


def _mean_row(rows: list[Row], data: DataSettings, tokenizer: Any, is_text: bool) -> _MeanRow:
    characters = fmean(row.characters for row in rows)
    if tokenizer is None:
        sides = fmean(2 if row.rejected else 1 for row in rows)
        longest = (
            0 if is_text else round(max(row.characters for row in rows) / _CHARACTERS_PER_TOKEN)
        )
        return _MeanRow(max(2.0, sides * characters / _CHARACTERS_PER_TOKEN), sides, longest)
    kind: Kind = "text" if is_text else "chat"
    fit_tokenizer(tokenizer, data, kind, images=[key for row in rows for key in row.images])
    chosen = rows[:: 1 + len(rows) // _ROWS_TOKENIZED]
    if is_text:
        chosen = [Row(row.where, text=row.text[:_CHARACTERS_TOKENIZED]) for row in chosen]
    (outcomes,) = Encoder(tokenizer, kind).encode([chosen], data)
    encoded = (outcome.samples for outcome in outcomes if isinstance(outcome, Encoded))
    lengths = [[len(sample.ids) for sample in samples] for samples in encoded]
    if not lengths:
        raise UserError("No sampled row can be tokenized. `fournee preview` shows why.")
    if is_text:
        return _MeanRow(characters * sum(map(sum, lengths)) / sum(r.characters for r in chosen), 1)
    tokens = fmean(sum(min(length, data.max_length) for length in row) for row in lengths)
    return _MeanRow(tokens, fmean(map(len, lengths)), max(map(max, lengths)))
