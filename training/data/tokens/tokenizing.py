"""Tokenizes the three splits into stores, and accounts for every row."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, pairwise, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from ...disk.files import link_or_copy
from ...display.progress import Progress
from ...errors import UserError
from ...images.store import FILES as IMAGE_FILES
from ...settings.data import DataSettings
from ..row import Row
from ..shapes.cleaning import refusal, saved
from ..shards import ShardLog, append
from ..sources.records import BadRow
from ..splits.rows import SKIPPED, SUMMARY, read_index, read_summary, rows_at
from ..splits.splitting import amounts
from ..store import LearnFrom, StoredRow, TokenStore, append_rows, seal_store, write_rows
from ..summary import SPLITS, DataSummary, Overlap, SplitSummary, reasons
from ..templates.pinning import writes_date
from .encoding import Encoded, Encoder
from .overlap import count_copies
from .tokenizer import save_tokenizer
from .truncation import LengthStats, truncate, within_context

log = logging.getLogger(__name__)

_BATCH_BYTES = 1 << 20
_OVER_LIMIT = "beyond data.limit.tokens"


class _TokenizeState(BaseModel):
    repeats: list[float] = []
    """How often an epoch repeats the rows of each source."""
    done: Counter[str] = Counter()
    """Rows, by split."""
    tokens: Counter[int] = Counter()
    """Training tokens, by source."""
    dropped: Counter[str] = Counter()
    notes: Counter[str] = Counter()
    truncated: int = 0
    fit: LengthStats = Field(default_factory=LengthStats)


def tokenize_rows(
    rows: Path, tokenizer: Any, settings: DataSettings, folder: Path, context: int | None = None
) -> DataSummary:
    """Fill `folder`, resuming from the last finished shard if an earlier call was interrupted.

    `context` is the most tokens that the model takes, where that is known.
    """
    settings = within_context(settings, read_summary(rows).kind, context)
    return _StoreWriter(_RowEncoder(rows, tokenizer, settings), tokenizer, folder, context).run()


def tokenize_split(
    rows: Path, split: str, tokenizer: Any, settings: DataSettings, folder: Path
) -> TokenStore:
    """One split for another fitted tokenizer, without the rows that this one cannot take."""
    lenient = {"too_long": "drop"} if settings.too_long == "stop" else {}
    source = _RowEncoder(rows, tokenizer, settings.model_copy(update=lenient))
    kept = filter(None, source.kept(read_index(rows, split)))
    form = source.summary.kind, settings.max_length, source.summary.learn_from
    return write_rows(folder, kept, *form)


def nothing_left(dropped: Counter[str], settings: DataSettings, overhead: int) -> UserError:
    return UserError(
        f"No training row is left ({reasons(dropped)}). data.max_length is {settings.max_length}, "
        f"and the chat template alone takes {overhead} tokens. Raise data.max_length, or look at "
        "the rows with `fournee preview`."
    )


def refuse_loss_on_all(settings: DataSettings, learn_from: LearnFrom) -> None:
    if settings.loss_on == "all" and learn_from != "answers":
        raise UserError(
            f"data.loss_on is all, but {learn_from} are about answers alone. Remove data.loss_on."
        )


class _RowEncoder:
    """The download stage's rows, as one tokenizer encodes them."""

    def __init__(self, folder: Path, tokenizer: Any, settings: DataSettings) -> None:
        self.folder, self.settings, self.summary = folder, settings, read_summary(folder)
        self.encoder = Encoder(tokenizer, self.summary.kind)
        refuse_loss_on_all(settings, self.summary.learn_from)

    def batches(self, entries: np.ndarray) -> Iterator[list[Row]]:
        """Batches of about equal bytes, so that memory does not depend on the rows' length."""
        batch_of = np.cumsum(entries["size"], dtype=np.int64) // _BATCH_BYTES
        edges = [0, *(np.flatnonzero(np.diff(batch_of)) + 1).tolist(), len(entries)]
        del batch_of
        for start, stop in pairwise(edges):
            rows = list(rows_at(self.folder, entries[start:stop]))
            if self.summary.learn_from == "answers":  # every label is good, and says nothing
                rows = [replace(row, label=None) if row.label else row for row in rows]
            yield rows

    def kept(self, entries: np.ndarray) -> Iterator[StoredRow | None]:
        batches = self.encoder.encode(self.batches(entries), self.settings)
        for outcome in chain.from_iterable(batches):
            is_bad = isinstance(outcome, BadRow)
            yield None if is_bad else truncate(outcome, self.settings, self.summary.kind).kept

    def repeats(self) -> list[float]:
        """A weight is met by repeating the sources that fall short of it, so no row is lost."""
        index, needs = read_index(self.folder, "train"), []
        for number, (_, source) in enumerate(self.settings.sources()):
            own = index[index["source"] == number] if source.weight else index[:0]
            if source.limit.tokens:
                own = own[: self._count_within(own, source.limit.tokens)]
            amount = amounts(own, self.summary.kind).sum()
            needs.append(source.weight / amount if source.weight and amount else None)
        least = min((need for need in needs if need), default=1.0)
        return [round(need / least, 6) if need else 1.0 for need in needs]

    def _count_within(self, entries: np.ndarray, tokens: int) -> int:
        for count, row in enumerate(self.kept(entries), 1):
            if (tokens := tokens - (_tokens(row) if row else 0)) <= 0:
                return count
        return len(entries)


class _StoreWriter:
    def __init__(
        self, rows: _RowEncoder, tokenizer: Any, folder: Path, context: int | None
    ) -> None:
        self._rows, self._tokenizer, self._folder, self._context = rows, tokenizer, folder, context
        self._downloaded, self._settings = rows.summary, rows.settings
        self._shards = ShardLog(folder, _TokenizeState())
        self._tally = self._shards.tally

    def run(self) -> DataSummary:
        downloaded, tally, done = self._downloaded, self._tally, self._tally.done.total()
        if self._shards.resumed:
            log.info("Resuming after the %s rows that were tokenized before.", f"{done:,}")
        tally.repeats = tally.repeats or self._rows.repeats()
        append(self._folder / SKIPPED, b"")
        with Progress("Tokenizing", sum(downloaded.rows.values()), done=done) as progress:
            for split in SPLITS:
                self._write(split, progress)
        self._shards.end_shard()
        tally.fit.refuse_cutting_most(self._settings, self._context, self._rows.encoder.overhead())
        form = downloaded.kind, tally.fit.max_length(self._settings), downloaded.learn_from
        stores = {split: seal_store(self._folder / split, *form) for split in SPLITS}
        if not len(stores["train"]):
            raise nothing_left(tally.dropped, self._settings, self._rows.encoder.overhead())
        summary = self._summarise(stores)
        save_tokenizer(self._tokenizer, self._folder / "tokenizer")
        for name in IMAGE_FILES if downloaded.has_images else ():
            link_or_copy(self._rows.folder / name, self._folder / name)
        summary.write(self._folder / SUMMARY)
        self._shards.close()
        return summary

    def _write(self, split: str, progress: Progress) -> None:
        tally = self._tally
        entries = read_index(self._rows.folder, split)[tally.done[split] :]
        sources, batches = map(int, entries["source"]), self._rows.batches(entries)
        if split == "train":
            last = max(
                n for n, source in enumerate(self._downloaded.sources) if source.feeds == split
            )
            batches = takewhile(lambda _: not self._is_full(last), batches)
        for batch in self._rows.encoder.encode(batches, self._settings):
            taken = (self._take(one, split, n) for one, n in zip(batch, sources, strict=False))
            rows = list(chain.from_iterable(taken))
            append_rows(self._folder / split, rows)
            self._shards.note(5 * sum(map(_tokens, rows)))
            progress.advance(len(batch))
        if unread := self._downloaded.rows[split] - tally.done[split]:
            tally.dropped[_OVER_LIMIT] += unread
            tally.done[split] += unread

    def _is_full(self, source: int) -> bool:
        return self._tally.tokens[source] >= (
            self._downloaded.sources[source].token_limit or math.inf
        )

    def _take(self, outcome: Encoded | BadRow, split: str, source: int) -> list[StoredRow]:
        """Count a row, and give it as often as its source's weight asks."""
        tally, position = self._tally, self._tally.done[split]
        tally.done[split] += 1
        if split == "train" and self._is_full(source):
            tally.dropped[_OVER_LIMIT] += 1
            return []
        if isinstance(outcome, BadRow):
            if self._settings.stops_at_first_bad_row:
                raise refusal(outcome)
            return self._skip(outcome, "bad row")
        kept, reason, is_truncated = fate = truncate(outcome, self._settings, self._downloaded.kind)
        tally.fit.add(outcome, fate, self._settings)
        if kept is None:
            return self._skip(BadRow(outcome.row.where, reason, outcome.row.content), reason)
        tally.truncated += is_truncated
        tally.notes.update(outcome.notes)
        if split != "train":
            return [kept]
        tally.tokens[source] += _tokens(kept)
        repeats = tally.repeats[source]
        return [kept] * (int((position + 1) * repeats) - int(position * repeats))

    def _skip(self, row: BadRow, reason: str) -> list[StoredRow]:
        self._tally.dropped[reason] += 1
        append(self._folder / SKIPPED, saved(row))
        return []

    def _summarise(self, stores: dict[str, TokenStore]) -> DataSummary:
        downloaded, tally, settings = self._downloaded, self._tally, self._settings
        for number, source in enumerate(downloaded.sources):
            if source.token_limit and not self._is_full(number):
                log.warning(
                    "%s gave %s training tokens, fewer than data.limit.tokens.",
                    *(source.source, f"{tally.tokens[number]:,}"),
                )
        copies = count_copies(
            self._rows.folder, stores["train"], {s: stores[s] for s in SPLITS[1:]}
        )
        has_date = downloaded.kind == "chat" and writes_date(self._tokenizer.chat_template)
        return DataSummary(
            kind=downloaded.kind,
            learn_from=downloaded.learn_from,
            sources=[
                source.model_copy(update={"repeats": repeats})
                for source, repeats in zip(downloaded.sources, tally.repeats, strict=True)
            ],
            records=downloaded.records,
            dropped=dict(sorted((Counter(downloaded.dropped) + tally.dropped).items())),
            truncated=tally.truncated,
            notes=dict(sorted(tally.notes.items())),
            splits={split: SplitSummary.of(store) for split, store in stores.items()},
            overlap={
                split: Overlap(
                    shared_prompts=downloaded.shared_prompts.get(split, 0), near_copies=count
                )
                for split, count in copies.items()
            },
            max_length=stores["train"].max_length,
            vocab_size=len(self._tokenizer),
            template_overhead=self._rows.encoder.overhead(),
            date=settings.date.isoformat() if has_date else None,
        )


def _tokens(row: StoredRow) -> int:
    return sum(len(sample.ids) for sample in row.samples)
