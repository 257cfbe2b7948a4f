"""The download: every source's rows are read, cleaned and written down, and then split."""

import hashlib
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from pydantic import BaseModel
from xxhash import xxh3_64_intdigest

from ..errors import UserError
from ..progress import Progress
from ..settings.data import DataSettings, Limit, Source
from .cleaning import Filtered, Kept, clean_rows, refusal, saved
from .ledger import Ledger, append
from .reading.records import BadRow
from .rows import ENTRY, INDEX, ROWS, SKIPPED, SUMMARY, prompt_hash, rows_at
from .sources import list_files, remote_errors, subset_of
from .splitting import Division, amounts, divide
from .store import Kind
from .summary import SPLITS, RowsSummary, SourceSummary, reasons

log = logging.getLogger(__name__)

BYTES_A_TOKEN = 7
"""How much is read for `limit.tokens`, before any tokenizer is known. Prose takes 4 to 5."""
_BATCH = 64
_UNSPLIT = "unsplit.bin"


class _Reading(BaseModel):
    """How far one source has been read."""

    file: int = 0
    records: int = 0
    rows: int = 0
    size: int = 0
    shape: str = ""

    def share_of(self, limit: Limit) -> float:
        by_tokens = self.size / BYTES_A_TOKEN / limit.tokens if limit.tokens else 0.0
        return max(by_tokens, self.rows / limit.rows if limit.rows else 0.0)


class _Tally(BaseModel):
    sources: list[_Reading]
    kind: Kind | None = None
    read: int = 0
    written: int = 0
    dropped: Counter[str] = Counter()
    first_bad: str | None = None


def gather_rows(settings: DataSettings, folder: Path) -> RowsSummary:
    """Fill `folder`, going on from the last finished shard if an earlier call was cut short."""
    sources = settings.sources()
    ledger = Ledger(folder, _Tally(sources=[_Reading() for _ in sources]))
    tally = ledger.tally
    if ledger.resumed:
        log.info("Going on after the %s rows that were read before.", f"{tally.read:,}")
    for name in (ROWS, _UNSPLIT, SKIPPED):
        append(folder / name, b"")
    with Progress("Reading", None, done=tally.read) as progress:
        for number, (split, source) in enumerate(sources):
            reading, before = tally.sources[number], tally.read
            for batch, share in _batches(source, reading):
                ledger.note(_write(batch, folder, tally, number, split, settings))
                progress.total = before + (tally.read - before) / max(share, 1e-9)
                progress.advance(tally.read - progress.done)
            if not reading.rows:
                raise _nothing_left(source, tally)
        progress.total = None
    ledger.end_shard()
    summary = _split(folder, settings, tally)
    ledger.close()
    (folder / _UNSPLIT).unlink()
    return summary


def _batches(
    source: Source, reading: _Reading
) -> Iterator[tuple[list[Kept | Filtered | BadRow], float]]:
    """The records that are still to be read, each batch with the share of the source done."""
    files = list_files(source)
    while reading.file < len(files) and reading.share_of(source.limit) < 1:
        file = files[reading.file]
        with remote_errors(source), file.open() as (stored, size):
            outcomes = clean_rows(stored, file.name, source, reading.records)
            while batch := list(_counted(islice(outcomes, _BATCH), reading, source.limit)):
                by_files = (reading.file + stored.tell() / max(size, 1)) / len(files)
                yield batch, min(1.0, max(by_files, reading.share_of(source.limit)))
                if reading.share_of(source.limit) >= 1:
                    return
        reading.file, reading.records = reading.file + 1, 0


def _counted(
    outcomes: Iterable[Kept | Filtered | BadRow], reading: _Reading, limit: Limit
) -> Iterator[Kept | Filtered | BadRow]:
    for outcome in outcomes:
        reading.records += 1
        if isinstance(outcome, Kept):
            reading.rows += 1
            reading.size += len(outcome.content)
            reading.shape = reading.shape or str(outcome.shape)
        yield outcome
        if reading.share_of(limit) >= 1:
            return


def _write(
    batch: list[Kept | Filtered | BadRow],
    folder: Path,
    tally: _Tally,
    source: int,
    split: str,
    settings: DataSettings,
) -> int:
    lines, entries = [], []
    for outcome in batch:
        tally.read += 1
        if isinstance(outcome, Filtered):
            tally.dropped[outcome.reason] += 1
        elif isinstance(outcome, BadRow):
            if settings.on_bad_row == "stop":
                raise refusal(outcome)
            tally.dropped["bad row"] += 1
            tally.first_bad = tally.first_bad or f"{outcome.where}: {outcome.reason}"
            append(folder / SKIPPED, saved(outcome))
        else:
            row, content, shape = outcome
            if shape.kind != (tally.kind or shape.kind):
                raise UserError(
                    f"{row.where}: chats and plain text cannot be trained on together. Narrow "
                    "data.source, or turn one into the other with data.format."
                )
            tally.kind = shape.kind
            line = b'{"where": %b, %b\n' % (json.dumps(row.where).encode(), content[1:])
            whole, prompt = xxh3_64_intdigest(content), row.prompt
            hashes = (whole, whole if prompt is None else prompt_hash(prompt))
            place = (0, row.characters, source, SPLITS.index(split))
            entries.append((tally.written, len(line), *hashes, *place))
            lines.append(line)
            tally.written += len(line)
    append(folder / ROWS, b"".join(lines))
    append(folder / _UNSPLIT, np.array(entries, ENTRY).tobytes())
    return sum(map(len, lines))


def _nothing_left(source: Source, tally: _Tally) -> UserError:
    if not tally.dropped:
        return UserError(f"{source.location} has no rows. Was it exported in full?")
    first = f" The first bad one is {tally.first_bad}." if tally.first_bad else ""
    return UserError(
        f"No row of {source.location} is left ({reasons(tally.dropped)}).{first} "
        "Fix the rows, or loosen the filters."
    )


def _split(folder: Path, settings: DataSettings, tally: _Tally) -> RowsSummary:
    kind = tally.kind
    assert kind
    unsplit = np.fromfile(folder / _UNSPLIT, ENTRY)
    division = divide(unsplit, settings, kind, lambda entry: next(rows_at(folder, entry)).text)
    index = division.index
    index.tofile(folder / INDEX)
    splits = {split: index["split"] == number for number, split in enumerate(SPLITS)}
    if not splits["train"].any():
        raise UserError(
            f"No training row is left ({reasons(division.dropped)}). "
            "Give held-out sources with prompts of their own."
        )
    characters = (index["stop"] - index["start"]).astype(np.int64)
    summary = RowsSummary(
        kind=kind,
        digest=hashlib.sha256(index.data).hexdigest(),
        sources=_describe(settings, tally, division, kind),
        read=tally.read,
        dropped=tally.dropped + division.dropped,
        rows={split: int(own.sum()) for split, own in splits.items()},
        characters={split: int(characters[own].sum()) for split, own in splits.items()},
        shared_prompts=division.shared_prompts,
    )
    summary.write(folder / SUMMARY)
    return summary


def _describe(
    settings: DataSettings, tally: _Tally, division: Division, kind: Kind
) -> list[SourceSummary]:
    """A weight is met by repeating the sources that fall short of it, so that no row is lost."""
    sources = settings.sources()
    given = amounts(division.index, kind, len(sources))
    needs = [
        source.weight / amount if source.weight and amount else None
        for (_, source), amount in zip(sources, given, strict=True)
    ]
    least = min((need for need in needs if need), default=1.0)
    return [
        SourceSummary(
            source=_public_name(source),
            place=source.place,
            revision=source.revision,
            subset=subset_of(source),
            feeds=split,
            shape=reading.shape,
            rows=reading.rows,
            repeats=round(need / least, 6) if need else 1.0,
            token_limit=source.limit.tokens if split == "train" else None,
        )
        for (split, source), reading, need in zip(sources, tally.sources, needs, strict=True)
    ]


def _public_name(source: Source) -> str:
    is_private = source.place == "local" and re.match(r"[/~]|\.\.", source.location)
    return Path(source.location).name if is_private else source.location
