"""A preview of the training samples: the data stages' own steps, with nothing saved."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from ..sample import Sample
from ..settings.data import DataSettings
from .row import Row
from .shapes.cleaning import Filtered, Kept, refusal, refuse_too_many
from .sources.records import BadRow
from .splits.classes import classes_of
from .splits.download import no_rows
from .splits.reading import Bookmark, Forms, read_source
from .store import Kind, StoredRow
from .tokens.encoding import Encoded, Encoder
from .tokens.tokenizer import fit_tokenizer
from .tokens.tokenizing import nothing_left, refuse_loss_on_all
from .tokens.truncation import LengthStats, truncate, within_context

SAMPLED_BYTES = 2_000_000  # about half a million tokens, which take a second or two
_BATCHES_AHEAD = 8  # whose images choose the resolution


class Piece(NamedTuple):
    text: str
    is_supervised: bool


class Shown(NamedTuple):
    row: Row
    samples: Sequence[Sample]


class Preview:
    """Its counts grow while `rows` is read. Whether a bad row is an error is left to the caller."""

    def __init__(
        self,
        settings: DataSettings,
        tokenizer: Any,
        special_tokens: Sequence[str] = (),
        most_bytes: float = float("inf"),
        context: int | None = None,
    ) -> None:
        self.settings, self._context, self._fit = settings, context, LengthStats()
        self.shapes: dict[str, str] = {}
        self.left_out: dict[str, list[str]] = {}
        """For each source, the columns that are not learnt."""
        self.records = self.truncated = self.supervised = self.tokens = 0
        self.lengths: list[int] = []
        """The length of each sample that could be tokenized, before truncation."""
        self.dropped, self.notes = Counter[str](), Counter[str]()
        self.bad: list[BadRow] = []
        self.images: dict[str, int] = {}
        """The tokens of each image of the rows that are kept."""
        self.is_partial = False
        self._forms = Forms()
        self._first_training_rows: list[Row] = []
        self._training_shapes: set[str] = set()
        batches = self._clean_batches(most_bytes)
        first = next(batches, None)
        if first is None or self._forms.kind is None:
            self.refuse_bad_rows()
            first_bad = next((f"{bad.where}: {bad.reason}" for bad in self.bad), None)
            raise no_rows(settings.sources()[0][1], self.dropped, first_bad)
        self.kind: Kind = self._forms.kind
        self.settings = within_context(settings, self.kind, context)
        refuse_loss_on_all(settings, self._forms.learn_from(settings))
        ahead = [first, *islice(batches, _BATCHES_AHEAD)]
        keys = [key for batch in ahead for row in batch for key in row.images]
        fit_tokenizer(tokenizer, settings, self.kind, special_tokens, keys)
        self.encoder = Encoder(tokenizer, self.kind)
        self._batches = chain(ahead, batches)

    def rows(self) -> Iterator[Shown]:
        """The rows that are kept, held-out ones included, in the order of their files."""
        for outcome in chain.from_iterable(self.encoder.encode(self._batches, self.settings)):
            if isinstance(outcome, BadRow):
                self._note_bad(outcome)
            elif kept := self._count(outcome):
                yield Shown(outcome.row, kept.samples)

    def pieces(self, sample: Sample) -> list[Piece]:
        """The sample's text, cut wherever supervision starts or ends."""
        ids, mask = sample
        edges = [0, *(np.flatnonzero(mask[1:] != mask[:-1]) + 1).tolist(), len(ids)]
        pieces = []
        for start, stop in pairwise(edges):
            before = max(0, start - 4)  # some decoders drop the space that a text starts with
            before = start if (ids[before:start] < 0).any() else before
            context = self.encoder.decode(ids[before:start])
            text = self.encoder.decode(ids[before:stop])[len(context) :]
            pieces.append(Piece(text, bool(mask[start])))
        return pieces

    def labels(self) -> Counter[str]:
        """The training rows of each label, among the first. Empty for any other task."""
        if (self.kind, self._forms.learn_from(self.settings)) != ("chat", "answers"):
            return Counter()
        found = classes_of(self._first_training_rows, list(self._training_shapes), self.settings)
        return Counter(found.labels[number] for number in found.of_row) if found else Counter()

    def refuse_bad_rows(self) -> None:
        """Fail as a run would."""
        if self.bad and self.settings.stops_at_first_bad_row:
            raise refusal(self.bad[0])

    def refuse_outcome(self) -> None:
        """Once all rows are read, fail as a run would."""
        self.refuse_bad_rows()
        refuse_too_many(len(self.bad), self.records, self.settings, "the first ones above")
        self._fit.refuse_cutting_most(self.settings, self._context, self.encoder.overhead())
        if not self.tokens:
            raise nothing_left(self.dropped, self.settings, self.encoder.overhead())

    def _count(self, outcome: Encoded) -> StoredRow | None:
        self.lengths += [len(sample.ids) for sample in outcome.samples]
        kept, reason, is_truncated = fate = truncate(outcome, self.settings, self.kind)
        self._fit.add(outcome, fate, self.settings)
        if kept is None:
            self.dropped[reason] += 1
            return None
        self.truncated += is_truncated
        self.tokens += sum(len(sample.ids) for sample in kept.samples)
        self.supervised += sum(int(sample.mask.sum()) for sample in kept.samples)
        self.notes.update(outcome.notes)
        if images := self.encoder.images:
            self.images |= {key: images.count(key) for key in outcome.row.images}
        return kept

    def _note_bad(self, bad: BadRow) -> None:
        self.dropped["bad row"] += 1
        self.bad.append(bad._replace(content=None))

    def _clean_batches(self, most_bytes: float) -> Iterator[list[Row]]:
        sources, seen = self.settings.sources(), set[int]()
        for split, source in sources:
            mark, size = Bookmark(), 0
            for batch, _ in read_source(source, mark):
                if size > most_bytes / len(sources):
                    self.is_partial = True
                    break
                is_sampled = split == "train" and size <= SAMPLED_BYTES
                size += sum(outcome.cost for outcome in batch if isinstance(outcome, Kept))
                self.records += len(batch)
                rows = []
                for outcome in batch:
                    if isinstance(outcome, BadRow):
                        self._note_bad(outcome)
                    elif isinstance(outcome, Filtered):
                        self.dropped[outcome.reason] += 1
                    elif (content := xxh3_64_intdigest(outcome.content)) in seen:
                        self.dropped["duplicate"] += 1
                    else:
                        seen.update([content] if self.settings.deduplicate else [])
                        self._forms.add(outcome.row, self.settings)
                        rows.append(outcome.row)
                self.shapes[source.location] = str(mark.shape or "")
                self.left_out[source.location] = list(mark.left_out)
                if is_sampled and mark.shape:
                    self._first_training_rows += rows
                    self._training_shapes.add(mark.shape.name)
                if rows:
                    yield rows
