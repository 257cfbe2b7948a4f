"""Reads a source's files one after the other, from a bookmark up to the source's limit."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Annotated

from pydantic import BaseModel, BeforeValidator

from ...disk.csv_files import Dialect
from ...errors import UserError
from ...images.store import ImageStore
from ...settings.data import DataSettings, Limit, Source
from ..row import Row
from ..shapes.cleaning import Filtered, Kept, clean_rows
from ..sources.locations import list_files, remote_errors
from ..sources.records import MAX_COLUMNS, BadRow
from ..store import Kind, LearnFrom
from ..summary import ShapeSummary, upgrade_shape

log = logging.getLogger(__name__)

Outcome = Kept | Filtered | BadRow

BYTES_PER_TOKEN = 7
"""How much is read for `limit.tokens`, before any tokenizer is known. Prose takes 4 to 5."""
_BATCH_ROWS = 256
_BATCH_BYTES = 1 << 20


class Bookmark(BaseModel):
    """How far one source has been read."""

    file: int = 0
    records: int = 0
    """Read from that file."""
    rows: int = 0
    size: int = 0
    shape: Annotated[ShapeSummary | None, BeforeValidator(upgrade_shape)] = None
    """That of the first row that was kept."""
    left_out: dict[str, None] = {}
    """The columns that are not learnt, in the order in which they were met."""
    dialect: Dialect = "plain"

    def share_of(self, limit: Limit) -> float:
        by_tokens = self.size / BYTES_PER_TOKEN / limit.tokens if limit.tokens else 0.0
        return max(by_tokens, self.rows / limit.rows if limit.rows else 0.0)


def read_source(
    source: Source, mark: Bookmark, images: ImageStore | None = None
) -> Iterator[tuple[list[Outcome], float]]:
    """The records after `mark`, which moves along. Each batch comes with the share that is done."""
    files = list_files(source)
    while mark.file < len(files) and mark.share_of(source.limit) < 1:
        file = files[mark.file]
        with remote_errors(source), file.open() as (stored, size):
            outcomes = clean_rows(stored, file, source, mark.records, images)
            while batch := _next_batch(outcomes, mark, source.limit):
                at = size if stored.closed else stored.tell()  # a reader closes what it has read
                by_files = (mark.file + at / max(size, 1)) / len(files)
                yield batch, min(1.0, max(by_files, mark.share_of(source.limit)))
                if mark.share_of(source.limit) >= 1:
                    return
        if not mark.records and len(files) > 1:
            log.warning("%s has no rows. Was it exported in full?", file.name)
        mark.file, mark.records = mark.file + 1, 0


@dataclass
class Forms:
    """What the rows so far are. Some forms cannot be learnt together."""

    kind: Kind | None = None
    has_pairs: bool = False
    has_single_answers: bool = False
    has_bad_answers: bool = False
    has_images: bool = False

    def add(self, row: Row, settings: DataSettings) -> None:
        kind: Kind = "chat" if row.messages else "text"
        if self.kind not in (None, kind):
            raise UserError(
                f"{row.where}: chats and plain text cannot be trained on together. Narrow "
                "data.source, or turn one into the other with data.format."
            )
        self.kind = kind
        self.has_pairs |= row.rejected is not None
        self.has_single_answers |= row.rejected is None
        self.has_bad_answers |= row.label is False
        self.has_images |= bool(row.images)
        if self.has_images and (self.has_pairs or self.learn_from(settings) != "answers"):
            raise UserError(
                f"{row.where}: with images, only answers can be learnt for now, and not "
                "preferences, rewards or a teacher. Set data.learn_from: answers and remove "
                "train.objective, train.rewards and train.teacher, or leave the images out."
            )
        if self.has_pairs and self.has_single_answers and settings.learn_from != "labels":
            raise UserError(
                f"{row.where}: pairs and single answers cannot be trained on together. Narrow "
                "data.source, or set data.learn_from: answers to learn the chosen sides."
            )

    def learn_from(self, settings: DataSettings) -> LearnFrom:
        """Rows that are all labelled good are plain answers."""
        if settings.learn_from == "prompts":
            return "prompts"
        if settings.learn_from == "labels" or self.has_bad_answers:
            return "labels"
        return "pairs" if self.has_pairs else "answers"


def _next_batch(outcomes: Iterable[Outcome], mark: Bookmark, limit: Limit) -> list[Outcome]:
    batch, cost = [], 0
    for outcome in islice(outcomes, _BATCH_ROWS):
        batch.append(outcome)
        mark.records += 1
        if isinstance(outcome, Kept):
            mark.rows += 1
            mark.size += len(outcome.content)
            cost += outcome.cost
            if not mark.shape:
                mark.shape, mark.dialect = outcome.shape.summary, outcome.dialect
            if len(mark.left_out) < MAX_COLUMNS:
                mark.left_out.update(dict.fromkeys(outcome.left_out))
            if cost >= _BATCH_BYTES or mark.share_of(limit) >= 1:
                break
    return batch
