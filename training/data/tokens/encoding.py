"""Encode rows into token ids and their loss mask."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Encoding, Tokenizer

from ...images.markers import MARKER, as_parts, keys_in
from ...images.processor import ImageTokens, processor_of
from ...sample import Sample
from ...settings.data import DataSettings
from ..row import Row
from ..shapes.turns import Message, as_context, read_turns
from ..sources.records import BadRow, RowError
from ..store import Kind
from ..templates.adapting import Adapter, Chat
from ..templates.dialect import learn, overhead
from ..templates.images import ImageTemplate
from ..templates.special_tokens import Escaper, reserved_tokens, starts_with_bos, turn_tokens
from ..templates.targets import Passage, TargetFinder
from ..templates.template import Template
from .words import WordCache

_ESCAPED = (
    "a special token in the text is learnt as plain text (tokenizer.special_tokens exempts it)"
)


class Encoded(NamedTuple):
    row: Row
    samples: list[Sample]
    """Not yet truncated: a pair's two sides, or one for each context that a chat needs."""
    notes: set[str]


class _Rendered(NamedTuple):
    row: Row
    passages: list[Passage]
    notes: set[str]
    is_escaped: bool


class Encoder:
    """Encodes with a tokenizer that `fit_tokenizer` has fitted."""

    def __init__(self, tokenizer: Any, kind: Kind) -> None:
        self._kind = kind
        self._backend = _raw_backend(tokenizer)
        self._separator: int = tokenizer.eos_token_id
        has_bos = starts_with_bos(tokenizer) and tokenizer.bos_token_id != self._separator
        self._bos: list[int] = [tokenizer.bos_token_id] if has_bos else []
        reserved = reserved_tokens(tokenizer)
        processor = processor_of(tokenizer) if kind == "chat" else None
        self._tokenizer, self.images = tokenizer, processor and ImageTokens(processor, tokenizer)
        reserved |= {self.images.placeholder, self.images.token} if self.images else set()
        if kind == "chat":
            candidates = turn_tokens(tokenizer)
            self._template = (
                ImageTemplate(tokenizer, self.images) if self.images else Template(tokenizer)
            )
            self._dialect = learn(self._template, candidates, tokenizer.eos_token)
            self._adapt = Adapter(self._template, self._dialect)
            self._targets = TargetFinder(self._template, self._dialect, candidates)
            reserved |= self._dialect.turn_tokens
        self._escaper = Escaper(self._backend, reserved)

    @cached_property
    def _words(self) -> WordCache | None:
        return WordCache.of(self._backend)

    def encode(
        self, batches: Iterable[list[Row]], settings: DataSettings
    ) -> Iterator[list[Encoded | BadRow]]:
        """The tokenizer works on one batch, on all cores, while Python renders the next."""
        with ThreadPoolExecutor(1) as background:
            waiting = None
            for rows in batches:
                rendered_rows = [self._render(row, settings) for row in rows]
                plain = (d for d in rendered_rows if isinstance(d, _Rendered) and not d.is_escaped)
                texts = [passage.text for rendered in plain for passage in rendered.passages]
                started = rendered_rows, background.submit(self._encode_texts, texts)
                if waiting:
                    yield self._finish(waiting[0], waiting[1].result())
                waiting = started
            if waiting:
                yield self._finish(waiting[0], waiting[1].result())

    def prompt(
        self, prompt: str | list[Message], tools: Any, system_prompt: str | None
    ) -> list[int]:
        if self._kind == "text":
            if not isinstance(prompt, str) or tools:
                raise RowError("a model of plain text takes text, not turns or tools")
            if MARKER.search(prompt):
                raise RowError("a model of plain text takes no image")
            return (self._bos or [self._separator]) + self._ids(self._escaper.hide(prompt))
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages, tools = self._escaper.hide([read_turns(turns, {}), tools])
        chat = self._adapt(messages, tools, system_prompt)
        ids = self._ids(self._template.render(chat.messages, chat.tools, prompt=True))
        if keys := keys_in(chat.messages):
            return self._image_tokens().with_image_ids(np.array(ids), keys).tolist()
        return ids

    def overhead(self) -> int:
        """The tokens that are added to one question and its answer, or to one document."""
        if self._kind == "text":
            return len(self._bos) + 1
        return len(self._ids(overhead(self._template)))

    def decode(self, ids: np.ndarray) -> str:
        """An image's positions are written as their count."""
        pieces = np.split(ids, np.flatnonzero(np.diff(ids < 0)) + 1)
        return "".join(
            f"[{len(piece):,} image tokens]"
            if piece.min(initial=0) < 0
            else self._backend.decode(piece.tolist(), skip_special_tokens=False)
            for piece in pieces
        )

    def _image_tokens(self) -> ImageTokens:
        if not self.images:
            raise RowError("it has an image, and the model was not trained on images")
        return self.images

    def _ids(self, text: str) -> list[int]:
        if self._escaper.hides_any(text):
            return self._escaper.encode(text)[1].tolist()
        return self._backend.encode(text, add_special_tokens=False).ids

    def _encode_texts(self, texts: list[str]) -> Sequence[Encoding | np.ndarray]:
        if self._words:
            return self._words.encode(texts)
        if self._kind == "text":  # no offsets are needed, and keeping them costs time
            return self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return self._backend.encode_batch(texts, add_special_tokens=False)

    def _render(self, row: Row, settings: DataSettings) -> _Rendered | BadRow:
        notes: set[str] = set()
        try:
            if self._kind == "text":
                passages = [Passage(self._escaper.hide(row.text), [])]
            elif row.is_prompt:
                passages = self._prompt_passages(row, settings, notes)
            else:
                passages = self._passages(row, settings, notes)
        except RowError as error:
            return BadRow(row.where, str(error), row.content)
        if is_escaped := any(self._escaper.hides_any(passage.text) for passage in passages):
            notes.add(_ESCAPED)
        return _Rendered(row, passages, notes, is_escaped)

    def _prompt_passages(self, row: Row, settings: DataSettings, notes: set[str]) -> list[Passage]:
        """The prompt as a model will be given it, and then the chat with its answer, if any."""
        asking = row.messages if row.answer is None else row.messages[:-1]
        messages, tools = self._escaper.hide([asking, row.tools])
        chat = self._adapt(messages, tools, settings.system_prompt)
        notes |= chat.notes
        prompt = Passage(self._template.render(chat.messages, chat.tools, prompt=True), [])
        return [prompt] if row.answer is None else [prompt, *self._passages(row, settings, notes)]

    def _passages(self, row: Row, settings: DataSettings, notes: set[str]) -> list[Passage]:
        sides = [row.messages, row.rejected] if row.rejected else [row.messages]
        if row.label is not None:  # it judges what follows the user's last turn
            asked = (n for n, turn in enumerate(row.messages) if turn["role"] == "user")
            last = max((n for n in asked if n < len(row.messages) - 1), default=0)
            sides = [as_context(row.messages[:last]) + row.messages[last:]]
        passages = []
        for side in sides:
            messages, tools = self._escaper.hide([side, row.tools])
            chat = self._adapt(messages, tools, settings.system_prompt)
            if chat.notes and row.images:
                self._refuse_adapted_otherwise(messages, tools, chat)
            passages += self._targets.passages(chat)
            notes |= chat.notes
        if not passages:
            raise RowError("no assistant turn after the user's last")
        if row.rejected and len(passages) != len(sides):
            raise RowError("a side of the pair has several answers that need contexts of their own")
        return _loss_on_all(passages) if settings.loss_on == "all" else passages

    def _refuse_adapted_otherwise(self, messages: list[Message], tools: Any, chat: Chat) -> None:
        """In a server the adapter meets lists of parts, which it cannot join to other text."""
        served = self._tokenizer.apply_chat_template(
            list(map(as_parts, messages)), tools=tools, tokenize=False
        )
        if served != Template(self._tokenizer).render(
            list(map(as_parts, chat.messages)), chat.tools
        ):
            raise RowError(f"a turn with an image cannot be adapted ({min(chat.notes)})")

    def _finish(
        self, rendered_rows: list[_Rendered | BadRow], encoded: Sequence[Encoding | np.ndarray]
    ) -> list[Encoded | BadRow]:
        ready = iter(encoded)
        return [
            self._row(rendered, ready) if isinstance(rendered, _Rendered) else rendered
            for rendered in rendered_rows
        ]

    def _row(self, rendered: _Rendered, ready: Iterator[Encoding | np.ndarray]) -> Encoded | BadRow:
        try:
            samples = [
                self._sample(passage, None if rendered.is_escaped else next(ready))
                for passage in rendered.passages
            ]
            if keys := rendered.row.images:
                samples = [self._with_images(sample, keys) for sample in samples]
        except RowError as error:
            return BadRow(rendered.row.where, str(error), rendered.row.content)
        if rendered.row.is_prompt:
            ids = np.concatenate([ids[mask] for ids, mask in samples])
            samples = [Sample(ids, np.arange(len(ids)) >= len(samples[0].ids))]
        return Encoded(rendered.row, samples, rendered.notes)

    def _with_images(self, sample: Sample, keys: list[str]) -> Sample:
        """Nothing from an image's first position to its last is a target, so none is ever cut."""
        images = self._image_tokens()
        ids, mask = images.with_image_ids(sample.ids, keys), sample.mask.copy()
        counts = np.cumsum([0, *map(images.count, keys)])
        slots = np.flatnonzero(ids < 0)
        for first, end in pairwise(counts[counts <= len(slots)]):
            mask[slots[first] : slots[end - 1] + 1] = False
        return Sample(ids, mask)

    def _sample(self, passage: Passage, encoded: Encoding | np.ndarray | None) -> Sample:
        ids, answers = self._ids_and_spans(passage, encoded)
        if self._kind == "text":
            ids = np.concatenate([np.array(self._bos, np.int64), ids, [self._separator]])
        mask = np.full(len(ids), not passage.spans)
        for answer in answers:
            mask[answer] = True
        return Sample(ids, mask)

    def _ids_and_spans(
        self, passage: Passage, encoded: Encoding | np.ndarray | None
    ) -> tuple[np.ndarray, list[slice]]:
        """The passage's ids, and where its spans are among them."""
        text, spans = passage
        if isinstance(encoded, np.ndarray):
            assert self._words
            if (answers := self._words.tokens_over(text, encoded, spans)) is not None:
                return encoded, answers
            encoded = self._backend.encode(text, add_special_tokens=False)
        if encoded is None:
            encoding, ids = self._escaper.encode(text)
        else:
            encoding, ids = encoded, np.array(encoded.ids, np.int64)
        return ids, [_tokens_over(encoding, *span) for span in spans]


def _loss_on_all(passages: list[Passage]) -> list[Passage]:
    """What a passage shares with the next is learnt there. All of the last one is learnt."""
    earlier = [
        Passage(text, [(len(commonprefix([text, following.text])), len(text))])  # noqa: RUF071
        for (text, _), following in pairwise(passages)
    ]
    return [*earlier, Passage(passages[-1].text, [])]


def _raw_backend(tokenizer: Any) -> Tokenizer:
    """A copy without truncation or padding, whose offsets include each token's spaces."""
    backend: Any = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_truncation()
    backend.no_padding()
    backend.post_processor = None
    return backend


def _tokens_over(encoding: Encoding, start: int, end: int) -> slice:
    """The tokens that hold any of these characters."""
    first = _first_token(encoding, range(start, end))
    last = _first_token(encoding, range(end - 1, start - 1, -1))
    if first is None or last is None:
        return slice(0)
    while (following := encoding.token_to_chars(last + 1)) and following[0] < end:
        last += 1  # one character can take several tokens
    return slice(first, last + 1)


def _first_token(encoding: Encoding, characters: range) -> int | None:
    """A normalizer can remove a character, which then has no token."""
    tokens = map(encoding.char_to_token, characters)
    return next((token for token in tokens if token is not None), None)
