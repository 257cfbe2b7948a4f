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
from ...images.store import ImageStore
from ...settings.data import DataSettings, Source
from ..shapes.cleaning import Filtered, refusal, saved
from ..shards import ShardLog, append
from ..sources.locations import subset_of
from ..sources.records import BadRow
from ..summary import SPLITS, RowsSummary, SourceSummary, reasons
from .classes import find_classes
from .image_groups import grouped_by_image
from .reading import Bookmark, Forms, Outcome, read_source
from .rows import ENTRY, INDEX, ROWS, SKIPPED, SUMMARY, line_of, prompt_hash, rows_at
from .sizes import shortages
from .splitting import deduplicate, split_rows

log = logging.getLogger(__name__)

_UNSPLIT = "unsplit.bin"
_SIZED_SPLITS_EDITION = 4  # runs of earlier editions keep the plain split


class _DownloadState(BaseModel):
    sources: list[Bookmark]
    forms: Forms
    read: int = 0
    written: int = 0
    dropped: Counter[str] = Counter()
    first_bad: str | None = None


def gather_rows(settings: DataSettings, folder: Path, plain_split: bool = False) -> RowsSummary:
    """Fill `folder`, resuming from the last finished shard if an earlier call was interrupted.

    A `plain_split` is not stratified, and by default holds out 5% however few rows that is.
    """
    sources = settings.sources()
    shards = ShardLog(folder, _DownloadState(sources=[Bookmark() for _ in sources], forms=Forms()))
    state, images = shards.tally, ImageStore(folder)
    if shards.resumed:
        log.info("Resuming after the %s rows that were read before.", f"{state.read:,}")
    for name in (ROWS, _UNSPLIT, SKIPPED):
        append(folder / name, b"")
    with Progress("Reading", None, done=state.read) as progress:
        for number, (split, source) in enumerate(sources):
            reading, before = state.sources[number], state.read
            for batch, share in read_source(source, reading, images):
                shards.note(_write(batch, folder, state, number, split, settings))
                progress.total = before + (state.read - before) / max(share, 1e-9)
                progress.advance(state.read - progress.done)
            if not reading.rows:
                raise no_rows(source, state.dropped, state.first_bad)
        progress.total = None
    shards.end_shard()
    summary = _split(
        folder, settings, state, plain_split or settings.edition < _SIZED_SPLITS_EDITION
    )
    shards.close()
    (folder / _UNSPLIT).unlink()
    return summary


def _write(
    batch: list[Outcome],
    folder: Path,
    state: _DownloadState,
    source: int,
    split: str,
    settings: DataSettings,
) -> int:
    lines, entries = [], []
    for outcome in batch:
        state.read += 1
        if isinstance(outcome, Filtered):
            state.dropped[outcome.reason] += 1
        elif isinstance(outcome, BadRow):
            if settings.stops_at_first_bad_row:
                raise refusal(outcome)
            state.dropped["bad row"] += 1
            state.first_bad = state.first_bad or f"{outcome.where}: {outcome.reason}"
            append(folder / SKIPPED, saved(outcome))
        else:
            row, content = outcome.row, outcome.content
            state.forms.add(row, settings)
            line = line_of(row, content)
            whole, prompt = xxh3_64_intdigest(content), row.prompt
            hashes = (whole, whole if prompt is None else prompt_hash(prompt))
            place = (0, row.characters, source, SPLITS.index(split))
            entries.append((state.written, len(line), *hashes, *place))
            lines.append(line)
            state.written += len(line)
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


def _split(
    folder: Path, settings: DataSettings, state: _DownloadState, plain_split: bool
) -> RowsSummary:
    kind = state.forms.kind
    assert kind
    sources, learn_from = _describe(settings, state), state.forms.learn_from(settings)
    index, has_images = np.fromfile(folder / _UNSPLIT, ENTRY), state.forms.has_images
    index = grouped_by_image(folder, index) if has_images else index
    index, dropped, shared_prompts = deduplicate(index, settings)
    adapts = kind == "chat" and not plain_split
    classes = (
        find_classes(folder, index, sources, settings)
        if adapts and learn_from == "answers"
        else None
    )
    labels, of_row = classes or ((), None)

    def text_of(entry: np.ndarray) -> str:
        return next(rows_at(folder, entry)).text

    index = split_rows(index, settings, kind, text_of, of_row, plain_split)
    index.tofile(folder / INDEX)
    splits = {split: index["split"] == number for number, split in enumerate(SPLITS)}
    if not splits["train"].any():
        raise UserError(
            f"No training row is left ({reasons(dropped)}). "
            "Give held-out sources with prompts of their own."
        )
    characters = (index["stop"] - index["start"]).astype(np.int64)
    summary = RowsSummary(
        kind=kind,
        learn_from=learn_from,
        digest=text_digest(index.tobytes()),
        sources=sources,
        records=state.read,
        dropped=state.dropped + dropped,
        rows={split: int(own.sum()) for split, own in splits.items()},
        characters={split: int(characters[own].sum()) for split, own in splits.items()},
        shared_prompts=shared_prompts,
        left_out=[list(reading.left_out) for reading in state.sources],
        has_images=has_images,
        dialect=state.sources[0].dialect,
        shortages=shortages(index, labels, of_row, settings, has_images) if adapts else [],
    )
    summary.write(folder / SUMMARY)
    return summary


def _describe(settings: DataSettings, state: _DownloadState) -> list[SourceSummary]:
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
        for (split, source), reading in zip(settings.sources(), state.sources, strict=True)
        if reading.shape  # every source has one, since a source with no row is refused
    ]


def _public_name(source: Source) -> str:
    is_private = source.place == "local" and re.match(r"[/~]|\.\.", source.location)
    return Path(source.location).name if is_private else source.location
