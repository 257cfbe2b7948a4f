"""The download: every source's rows are read, cleaned and written down, and then split."""

import logging
import re
from collections import Counter
from pathlib import Path

import numpy as np
from pydantic import BaseModel
from xxhash import xxh3_64_intdigest

from ...disk.digests import text_digest
from ...display.progress import Progress
from ...errors import UserError
from ...settings.data import DataSettings, Source
from ..shapes.cleaning import Filtered, refusal, saved
from ..shards import ShardLog, append
from ..sources.locations import subset_of
from ..sources.records import BadRow
from ..summary import SPLITS, RowsSummary, SourceSummary, reasons
from .reading import Bookmark, Forms, Outcome, read_source
from .rows import ENTRY, INDEX, ROWS, SKIPPED, SUMMARY, line_of, prompt_hash, rows_at
from .splitting import divide

log = logging.getLogger(__name__)

_UNSPLIT = "unsplit.bin"


class _Tally(BaseModel):
    sources: list[Bookmark]
    forms: Forms
    read: int = 0
    written: int = 0
    dropped: Counter[str] = Counter()
    first_bad: str | None = None


def gather_rows(settings: DataSettings, folder: Path) -> RowsSummary:
    """Fill `folder`, going on from the last finished shard if an earlier call was cut short."""
    sources = settings.sources()
    shards = ShardLog(folder, _Tally(sources=[Bookmark() for _ in sources], forms=Forms()))
    tally = shards.tally
    if shards.resumed:
        log.info("Going on after the %s rows that were read before.", f"{tally.read:,}")
    for name in (ROWS, _UNSPLIT, SKIPPED):
        append(folder / name, b"")
    with Progress("Reading", None, done=tally.read) as progress:
        for number, (split, source) in enumerate(sources):
            reading, before = tally.sources[number], tally.read
            for batch, share in read_source(source, reading):
                shards.note(_write(batch, folder, tally, number, split, settings))
                progress.total = before + (tally.read - before) / max(share, 1e-9)
                progress.advance(tally.read - progress.done)
            if not reading.rows:
                raise no_rows(source, tally.dropped, tally.first_bad)
        progress.total = None
    shards.end_shard()
    summary = _split(folder, settings, tally)
    shards.close()
    (folder / _UNSPLIT).unlink()
    return summary


def _write(
    batch: list[Outcome],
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
            if settings.stops_at_first_bad_row:
                raise refusal(outcome)
            tally.dropped["bad row"] += 1
            tally.first_bad = tally.first_bad or f"{outcome.where}: {outcome.reason}"
            append(folder / SKIPPED, saved(outcome))
        else:
            row, content = outcome.row, outcome.content
            tally.forms.add(row, settings)
            line = line_of(row, content)
            whole, prompt = xxh3_64_intdigest(content), row.prompt
            hashes = (whole, whole if prompt is None else prompt_hash(prompt))
            place = (0, row.characters, source, SPLITS.index(split))
            entries.append((tally.written, len(line), *hashes, *place))
            lines.append(line)
            tally.written += len(line)
    append(folder / ROWS, b"".join(lines))
    append(folder / _UNSPLIT, np.array(entries, ENTRY).tobytes())
    return sum(map(len, lines))


def no_rows(source: Source, dropped: Counter[str], first_bad: str | None) -> UserError:
    if not dropped:
        return UserError(f"{source.location} has no rows. Was it exported in full?")
    first = f" The first bad one is {first_bad}." if first_bad else ""
    return UserError(
        f"No row of {source.location} is left ({reasons(dropped)}).{first} "
        "Fix the rows, or loosen the filters."
    )


def _split(folder: Path, settings: DataSettings, tally: _Tally) -> RowsSummary:
    kind = tally.forms.kind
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
        learn_from=tally.forms.learn_from(settings),
        digest=text_digest(index.tobytes()),
        sources=_describe(settings, tally),
        records=tally.read,
        dropped=tally.dropped + division.dropped,
        rows={split: int(own.sum()) for split, own in splits.items()},
        characters={split: int(characters[own].sum()) for split, own in splits.items()},
        shared_prompts=division.shared_prompts,
        left_out=[list(reading.left_out) for reading in tally.sources],
    )
    summary.write(folder / SUMMARY)
    return summary


def _describe(settings: DataSettings, tally: _Tally) -> list[SourceSummary]:
    return [
        SourceSummary(
            source=_public_name(source),
            place=source.place,
            revision=source.revision,
            subset=subset_of(source),
            feeds=split,
            shape=reading.shape,
            rows=reading.rows,
            token_limit=source.limit.tokens if split == "train" else None,
        )
        for (split, source), reading in zip(settings.sources(), tally.sources, strict=True)
    ]


def _public_name(source: Source) -> str:
    is_private = source.place == "local" and re.match(r"[/~]|\.\.", source.location)
    return Path(source.location).name if is_private else source.location
