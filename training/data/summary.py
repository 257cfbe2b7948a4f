"""What became of the data: every row that was read is in a split or counted with a reason."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field

from ..disk.csv_files import Dialect
from ..disk.stored import Record, StoredRecord
from .store import Kind, LearnFrom, TokenStore

SPLITS = ("train", "validation", "test")


class ShapeSummary(Record):
    """The shape that a source was recognised as."""

    name: str
    columns: tuple[str, ...]
    """Those that its rows are made from, with the prompt's first."""

    def __str__(self) -> str:
        """Such as `prompt and completion (question, answer)`."""
        columns = ", ".join(self.columns)
        return self.name if columns in ("text", "messages") else f"{self.name} ({columns})"


def upgrade_shape(shape: Any) -> Any:
    """Earlier releases stored a shape as its description."""
    if not isinstance(shape, str):
        return shape
    if not shape:
        return None
    name, _, columns = shape.removesuffix(")").partition(" (")
    implied = "text" if name.endswith("text") else "messages"
    return {"name": name, "columns": (columns or implied).split(", ")}


class SourceSummary(Record):
    source: str
    """A Hub id, a URL or a file's name. Never an absolute path."""
    place: Literal["local", "hub", "s3"]
    revision: str | None = None
    subset: str | None = None
    feeds: str = "train"
    shape: ShapeSummary
    rows: int
    repeats: float = 1.0
    """How often a pass shows each training row, to give the source its weight, once tokenized."""
    token_limit: int | None = None


class _SummaryFile(StoredRecord):
    format: int = 2

    @classmethod
    def upgrade(cls, fields: dict[str, Any], format: int) -> dict[str, Any]:
        sources = [one | {"shape": upgrade_shape(one["shape"])} for one in fields["sources"]]
        return fields | {"sources": sources}


class RowsSummary(_SummaryFile):
    """The download stage's account."""

    kind: Kind
    learn_from: LearnFrom = "answers"
    digest: str
    """Changes with any row, and with the split that it is in."""
    sources: list[SourceSummary]
    records: int
    """Records read."""
    dropped: dict[str, int]
    rows: dict[str, int]
    characters: dict[str, int]
    shared_prompts: dict[str, int]
    """Held-out rows whose prompt was in the training source too, and was taken out of it."""
    left_out: list[list[str]] = []
    """For each source, the columns that are not learnt."""
    shortages: list[str] = Field([], exclude_if=lambda sentences: not sentences)
    """What the held-out splits lack for want of rows. Not written if nothing, so that the same
    rows keep the same bytes."""
    has_images: bool = Field(False, exclude_if=lambda has: not has)
    dialect: Dialect = Field("plain", exclude_if=lambda dialect: dialect == "plain")
    """That of the first source, in which lists of its rows are written for the user."""


class Lengths(Record):
    """Tokens a sample."""

    mean: float = 0.0
    median: int = 0
    p90: int = 0
    p99: int = 0
    longest: int = 0

    @classmethod
    def of(cls, lengths: np.ndarray) -> Self:
        if not len(lengths):
            return cls()
        median, p90, p99, longest = map(int, np.percentile(lengths, [50, 90, 99, 100]))
        mean = round(float(lengths.mean()), 1)
        return cls(mean=mean, median=median, p90=p90, p99=p99, longest=longest)


class SplitSummary(Record):
    rows: int
    tokens: int
    supervised: int
    lengths: Lengths

    @classmethod
    def of(cls, store: TokenStore) -> Self:
        return cls(
            rows=int(store.rows.max(initial=-1)) + 1,
            tokens=int(store.lengths.sum()),
            supervised=int(store.supervised.sum()),
            lengths=Lengths.of(store.lengths),
        )


class Overlap(Record):
    """How much of a held-out split the training data gives away."""

    shared_prompts: int = 0
    """Rows whose prompt was in the training source too, and was taken out of it."""
    near_copies: int = 0
    """Rows whose prompt nearly copies a training row's, or documents that nearly copy one."""


class DataSummary(_SummaryFile):
    """The account of download and tokenize together: tokens/summary.json."""

    kind: Kind
    learn_from: LearnFrom = Field("answers", exclude_if=lambda value: value == "answers")
    """Not written for answers: other bytes for the same tokens would train a finished run again."""
    sources: list[SourceSummary]
    records: int
    """Records read."""
    dropped: dict[str, int]
    """Rows left out, by reason."""
    truncated: int
    notes: dict[str, int]
    """Kept rows that were adapted to the template, or that it changed, by what happened."""
    splits: dict[str, SplitSummary]
    overlap: dict[str, Overlap]
    max_length: int
    vocab_size: int
    template_overhead: int
    """The tokens that the template adds to one question and its answer."""
    date: str | None = None
    """The pinned date, where the template writes one."""


def reasons(counts: Mapping[str, int]) -> str:
    """Counts by reason as a phrase, the largest first."""
    ordered = sorted(counts.items(), key=lambda item: -item[1])
    return "; ".join(f"{reason}: {count:,}" for reason, count in ordered)


def columns_named(columns: Sequence[str]) -> str:
    return f"the column{'s' * (len(columns) > 1)} {', '.join(repr(name[:80]) for name in columns)}"
