"""Tokenizes the three splits into stores, and accounts for every row."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from ..errors import UserError
from ..progress import Progress
from ..settings.data import DataSettings
from .chat.pinning import writes_date
from .cleaning import refusal, saved
from .encoding import Encoded, Encoder
from .overlap import near_copies
from .reading.records import BadRow
from .rows import SKIPPED, Row, read_index, read_summary, rows_at
from .shards import ShardLog, append
from .store import Kind, Sample, StoredRow, TokenStore, append_rows, seal_store
from .summary import SPLITS, DataSummary, Overlap, RowsSummary, SplitSummary, reasons
from .tokenizer import save_tokenizer

log = logging.getLogger(__name__)

_BATCH_BYTES = 1 << 20
NOTHING_TO_LEARN = "no answer within data.max_length"


class Fate(NamedTuple):
    """What becomes of one row: it has a sample, or the reason why not."""

    sample: Sample | None
    dropped: str = ""
    is_truncated: bool = False


class _Tally(BaseModel):
    done: Counter[str] = Counter()
    """Rows, by split."""
    tokens: Counter[int] = Counter()
    """Training tokens, by source."""
    dropped: Counter[str] = Counter()
    notes: Counter[str] = Counter()
    truncated: int = 0


def fate_of(outcome: Encoded | BadRow, settings: DataSettings, kind: Kind) -> Fate:
    if isinstance(outcome, BadRow):
        if settings.on_bad_row == "stop":
            raise refusal(outcome)
        return Fate(None, "bad row")
    ids, mask = outcome.sample
    if kind == "text" or len(ids) <= settings.max_length:
        return Fate(outcome.sample)
    if settings.too_long == "stop":
        raise UserError(
            f"{outcome.row.where}: {len(ids):,} tokens, and data.max_length is "
            f"{settings.max_length:,}. Raise it, or set data.too_long to truncate or drop."
        )
    if settings.too_long == "drop":
        return Fate(None, "longer than data.max_length")
    if not mask[1 : settings.max_length].any():
        return Fate(None, NOTHING_TO_LEARN)
    return Fate(Sample(ids[: settings.max_length], mask[: settings.max_length]), is_truncated=True)


def row_batches(folder: Path, entries: np.ndarray) -> Iterator[list[Row]]:
    """Batches of about the same size in bytes, so that memory does not follow the rows' length."""
    batch_of = np.cumsum(entries["size"], dtype=np.int64) // _BATCH_BYTES
    edges = [0, *(np.flatnonzero(np.diff(batch_of)) + 1).tolist(), len(entries)]
    del batch_of
    return (list(rows_at(folder, entries[a:b])) for a, b in pairwise(edges) if a < b)


def nothing_left(dropped: Counter[str], settings: DataSettings, overhead: int) -> UserError:
    return UserError(
        f"No training row is left ({reasons(dropped)}). data.max_length is {settings.max_length}, "
        f"and the chat template alone takes {overhead} tokens. Raise data.max_length, or look at "
        "the rows with `fournee preview`."
    )


def tokenize_rows(rows: Path, tokenizer: Any, settings: DataSettings, folder: Path) -> DataSummary:
    """Fill `folder`, going on from the last finished shard if an earlier call was cut short."""
    given = read_summary(rows)
    encoder = Encoder(tokenizer, given.kind)
    shards = ShardLog(folder, _Tally())
    tally = shards.tally
    if shards.resumed:
        log.info(
            "Going on after the %s rows that were tokenized before.", f"{tally.done.total():,}"
        )
    append(folder / SKIPPED, b"")
    with Progress("Tokenizing", sum(given.rows.values()), done=tally.done.total()) as progress:
        for split in SPLITS:
            entries = read_index(rows, split)[tally.done[split] :]
            sources = iter(entries["source"])
            wanted = _until_limits(row_batches(rows, entries), split, given, tally)
            for batch in encoder.encode(wanted, settings):
                samples = []
                for outcome, source in zip(batch, sources, strict=False):
                    samples += _take(outcome, split, int(source), given, settings, tally, folder)
                append_rows(folder / split, [StoredRow([one], [True]) for one in samples])
                shards.note(5 * sum(len(sample.ids) for sample in samples))
                progress.advance(len(batch))
            if unread := given.rows[split] - tally.done[split]:
                tally.dropped["beyond data.limit.tokens"] += unread
                tally.done[split] += unread
    shards.end_shard()
    stores = {s: seal_store(folder / s, given.kind, settings.max_length) for s in SPLITS}
    if not len(stores["train"]):
        raise nothing_left(tally.dropped, settings, encoder.overhead())
    summary = _summarise(stores, given, tally, tokenizer, settings, encoder.overhead())
    save_tokenizer(tokenizer, folder / "tokenizer")
    summary.write(folder / "summary.json")
    shards.close()
    return summary


def _is_full(source: int, given: RowsSummary, tally: _Tally) -> bool:
    return tally.tokens[source] >= (given.sources[source].token_limit or math.inf)


def _until_limits(
    batches: Iterator[list[Row]], split: str, given: RowsSummary, tally: _Tally
) -> Iterator[list[Row]]:
    feeding = [number for number, source in enumerate(given.sources) if source.feeds == "train"]
    for batch in batches:
        if split == "train" and _is_full(feeding[-1], given, tally):
            return
        yield batch


def _take(
    outcome: Encoded | BadRow,
    split: str,
    source: int,
    given: RowsSummary,
    settings: DataSettings,
    tally: _Tally,
    folder: Path,
) -> list[Sample]:
    """Count a row, and give its sample as often as its source's weight asks."""
    position = tally.done[split]
    tally.done[split] += 1
    if split == "train" and _is_full(source, given, tally):
        tally.dropped["beyond data.limit.tokens"] += 1
        return []
    sample, reason, is_truncated = fate_of(outcome, settings, given.kind)
    if sample is None or isinstance(outcome, BadRow):
        tally.dropped[reason] += 1
        bad = outcome
        if isinstance(bad, Encoded):
            bad = BadRow(bad.row.where, reason, bad.row.content)
        append(folder / SKIPPED, saved(bad))
        return []
    tally.truncated += is_truncated
    tally.notes.update(outcome.notes)
    if split != "train":
        return [sample]
    tally.tokens[source] += len(sample.ids)
    repeats = given.sources[source].repeats
    return [sample] * (int((position + 1) * repeats) - int(position * repeats))


def _summarise(
    stores: dict[str, TokenStore],
    given: RowsSummary,
    tally: _Tally,
    tokenizer: Any,
    settings: DataSettings,
    overhead: int,
) -> DataSummary:
    for number, source in enumerate(given.sources):
        if source.token_limit and not _is_full(number, given, tally):
            log.warning(
                "%s gave %s training tokens, fewer than data.limit.tokens.",
                *(source.source, f"{tally.tokens[number]:,}"),
            )
    copies = near_copies(stores["train"], {split: stores[split] for split in SPLITS[1:]})
    has_date = given.kind == "chat" and writes_date(tokenizer.chat_template)
    return DataSummary(
        kind=given.kind,
        sources=given.sources,
        records=given.records,
        dropped=dict(sorted((Counter(given.dropped) + tally.dropped).items())),
        truncated=tally.truncated,
        notes=dict(sorted(tally.notes.items())),
        splits={split: SplitSummary.of(store) for split, store in stores.items()},
        overlap={
            split: Overlap(shared_prompts=given.shared_prompts.get(split, 0), near_copies=count)
            for split, count in copies.items()
        },
        max_length=settings.max_length,
        vocab_size=len(tokenizer),
        template_overhead=overhead,
        date=settings.date.isoformat() if has_date else None,
    )
