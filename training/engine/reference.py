"""The starting model's log-probability of each answer, worked out before its weights first move.

So training needs no second model. Answers are scored in the order in which the run meets them, and
always in the same chunks, so that a resumed pass gives the bits of an unbroken one.
"""

import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..data.store import Sample
from ..disk.digests import text_digest
from ..disk.files import flush_to_disk
from ..display.progress import Progress
from ..distributed.world import World
from ..errors import UserError
from ..objectives.protocol import Judged, Loss, Objective, Scores
from ..order import shuffled
from ..recipe import validation_tokens
from ..system.locks import file_lock
from .assembly import Engine
from .cutting import Limits
from .language import LanguageModelWithLoss
from .precision import Precision
from .preferences import Preferences
from .validation import mean_loss, subset

_FORMAT = 2  # chunk after chunk: little-endian float32, two an example, and then a CRC-32
_BYTES_AN_EXAMPLE, _CHECKSUM_BYTES = 8, 4
_CHUNK = 64
_LONGEST_WAIT_SECONDS = 7 * 24 * 3600  # for another run that is scoring the same answers


class _Noting(Objective):
    def __init__(self) -> None:
        self.sums: dict[int, Tensor] = {}

    def sequences(self, example: Judged) -> Sequence[Sample]:
        return example.samples

    def loss(self, scores: Scores) -> Loss:
        places = (example.place for example in scores.examples)
        self.sums |= zip(places, scores.sums().view(-1, 2), strict=True)
        return Loss(scores.log_probs.sum())


def summed_log_probs(
    module: LanguageModelWithLoss,
    examples: Preferences,
    indices: np.ndarray,
    limits: Limits,
    precision: Precision,
    world: World,
    advance: Callable[[int], None] = lambda tokens: None,
) -> np.ndarray:
    """[examples, 2], the same on every device."""
    own, noting = module.objective, _Noting()
    try:
        module.objective = noting
        mean_loss(module, examples, indices, limits, precision, world, advance)
    finally:
        module.objective = own
    here = dict(zip(noting.sums, torch.stack([*noting.sums.values()]).tolist(), strict=True))
    found = {place: sums for each in world.gather(here) for place, sums in each.items()}
    return np.array([found[place] for place in indices.tolist()], "<f4")


class _Reference:
    """Fills in `examples.reference`. Runs that name the same `folder` share the work.

    `weights` is a digest of the starting weights, and `untrained` whether the model still has them.
    """

    def __init__(
        self,
        engine: Engine,
        examples: Preferences,
        order: np.ndarray,
        folder: Path | None,
        weights: str,
        untrained: bool,
    ) -> None:
        self.engine, self.examples, self.order = engine, examples, order
        self.known, self.untrained = 0, untrained
        facts = _FORMAT, weights, engine.precision.name, examples.store.digest, examples.paired
        self.key = text_digest(repr(facts).encode() + order.tobytes(), 16)
        self.path = folder and folder / f"{self.key}.f32"
        self._wait_for_leader = engine.world.side_channel(_LONGEST_WAIT_SECONDS).follow

    def fill(self, count: int) -> None:
        """For the first `count` examples of the order. Every device must call this together."""
        if (count := min(count, len(self.order))) <= self.known:
            return
        path = self.path if self.engine.world.leads else None
        with ExitStack() as held:
            if path:
                waiting = "Waiting: another run is scoring the same answers."
                held.enter_context(file_lock(path.with_suffix(".lock"), waiting))
            if self.path:
                self.known = 0
                self._take(self._wait_for_leader(self._stored(path)))
            if self.known >= count:
                return
            progress = held.enter_context(Progress("Reference", count, "examples", self.known))
            while self.known < count:
                sums = self._score(self.order[self.known :][:_CHUNK])
                progress.advance(min(len(sums), count - self.known))
                self._take(sums)
                if path:
                    self._store(path, len(sums))

    def seconds_left(self) -> float:
        """For the rest of the order, by timing one more chunk."""
        began, before = time.perf_counter(), self.known
        self.fill(before + 1)
        each = (time.perf_counter() - began) / max(1, self.known - before)
        return each * (len(self.order) - self.known)

    def _score(self, indices: np.ndarray) -> np.ndarray:
        engine, module = self.engine, self.engine.module
        assert isinstance(module, LanguageModelWithLoss)
        if not self.untrained:
            raise UserError(
                "The reference must be the model that the run started from, and this one has been "
                "trained since. Load it again."
            )
        limits = engine.fitting.limits.model_copy(update={"passes": 1})
        sums = summed_log_probs(
            module, self.examples, indices, limits, engine.precision, engine.world
        )
        engine.parallel.rest()
        return sums

    def _take(self, sums: np.ndarray) -> None:
        self.examples.reference[self.order[self.known :][: len(sums)]] = sums
        self.known += len(sums)

    def _stored(self, path: Path | None) -> np.ndarray:
        """The chunks before the first that a kill cut short, or that is damaged."""
        content, chunks = path.read_bytes() if path and path.exists() else b"", []
        for start in range(0, len(self.order), _CHUNK):
            size = min(_CHUNK, len(self.order) - start) * _BYTES_AN_EXAMPLE
            record = content[_offset(start) : _offset(start) + size + _CHECKSUM_BYTES]
            if record != self._record(start, record[:size]):
                break
            chunks.append(record[:size])
        return np.frombuffer(b"".join(chunks), "<f4").reshape(-1, 2).copy()

    def _record(self, start: int, scores: bytes) -> bytes:
        """Its checksum also tells it from a chunk of another place or file."""
        checksum = zlib.crc32(f"{self.key} {start}".encode() + scores)
        return scores + checksum.to_bytes(_CHECKSUM_BYTES, "little")

    def _store(self, path: Path, new: int) -> None:
        """Adds the last `new` scores, and the earlier ones if the file was deleted meanwhile."""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                kept = self.known - new if file.tell() >= _offset(self.known - new) else 0
                file.truncate(_offset(kept))
                for start in range(kept, self.known, _CHUNK):
                    scores = self.examples.reference[self.order[start:][:_CHUNK]]
                    file.write(self._record(start, scores.astype("<f4").tobytes()))
            flush_to_disk(path)
        except OSError as error:
            raise UserError(
                f"{path} could not be written ({error}). Free some disk space, and run the same "
                "command again."
            ) from error


def _offset(start: int) -> int:
    """Where the chunk that begins with this example lies in the file."""
    return start * _BYTES_AN_EXAMPLE + start // _CHUNK * _CHECKSUM_BYTES


class References:
    """A run's references: none unless its objective needs them."""

    def __init__(
        self, engine: Engine, total_steps: int, folder: Path | None, weights: str, untrained: bool
    ) -> None:
        self.engine = engine
        self.parts: list[_Reference] = []
        objective = getattr(engine.module, "objective", None)
        if not (objective and objective.needs_reference):
            return
        settings, examples, held_out = engine.settings, engine.examples, engine.held_out
        orders = [(examples, shuffled(len(examples), settings.recipe.seed, 0))]
        if held_out and settings.validation.every != "never":
            mean_size = examples.mean_size
            tokens = validation_tokens(settings.validation, settings.recipe, total_steps, mean_size)
            orders.append((held_out, subset(held_out, tokens)))
        for data, order in orders:
            assert isinstance(data, Preferences)
            self.parts.append(_Reference(engine, data, order, folder, weights, untrained))

    def fill(self, steps: int) -> None:
        """For the examples that so many steps can meet, and for validation."""
        recipe = self.engine.settings.recipe
        largest = recipe.growth.max_batch_size if recipe.growth else recipe.batch_size
        for number, part in enumerate(self.parts):
            part.fill(len(part.order) if number else steps * largest)

    def seconds_left(self) -> float:
        """For the rest of one pass over the training data."""
        return self.parts[0].seconds_left() if self.parts else 0.0
