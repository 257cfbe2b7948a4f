"""The starting model's log-probability of each answer, computed before the first update.

So training needs no second model. Answers are scored in the order in which the run meets them, and
always in the same chunks, so that a resumed pass gives the bits of an unbroken one.
"""

import time
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

import numpy as np

from ..batching.examples import Preferences, subset
from ..batching.order import shuffled
from ..checkpoints.origin import StartingWeights
from ..disk.digests import text_digest
from ..disk.files import flush_to_disk
from ..display.progress import Progress
from ..errors import UserError
from ..system.locks import file_lock
from .forward_only import ForwardOnly
from .setup import Setup

_FORMAT = 2  # chunk after chunk: little-endian float32, two an example, and then a CRC-32
_BYTES_PER_EXAMPLE, _CHECKSUM_BYTES = 8, 4
_CHUNK = 64
_MAX_WAIT_SECONDS = 7 * 24 * 3600  # for another run that is scoring the same answers


Forward = Callable[[], AbstractContextManager[ForwardOnly]]


class ReferenceCache:
    """Fills in `Preference.reference`, for an algorithm that `precomputes_reference`.

    Runs that name the same `folder` share the work.
    """

    def __init__(
        self,
        setup: Setup,
        total_steps: int,
        folder: Path | None,
        start: StartingWeights,
        forward: Forward,
    ) -> None:
        self.recipe = setup.recipe
        self.splits: list[_Split] = []
        if not setup.algorithm.precomputes_reference:
            return
        orders = [(setup.examples, shuffled(len(setup.examples), setup.recipe.seed, 0))]
        if (held_out := setup.held_out) and setup.settings.validation.every != "never":
            orders.append((held_out, subset(held_out, setup.validation_tokens(total_steps))))
        for examples, order in orders:
            assert isinstance(examples, Preferences)
            self.splits.append(_Split(examples, order, folder, start, forward))

    def fill(self, steps: int) -> None:
        """For the examples that so many steps can meet, and for validation."""
        recipe = self.recipe
        largest = recipe.growth.max_batch_size if recipe.growth else recipe.batch_size
        for is_held_out, split in enumerate(self.splits):
            split.fill(len(split.order) if is_held_out else steps * largest)

    def seconds_left(self) -> float:
        """The time to score the rest of one epoch."""
        return self.splits[0].seconds_left() if self.splits else 0.0


class _Split:
    """The scores of the training or the validation examples, and their file."""

    def __init__(
        self,
        examples: Preferences,
        order: np.ndarray,
        folder: Path | None,
        start: StartingWeights,
        forward: Forward,
    ) -> None:
        self.examples, self.order, self.start, self._forward = examples, order, start, forward
        self.known = 0
        with forward() as model:
            self.world, precision = model.world.new_group(_MAX_WAIT_SECONDS), model.precision.name
        weights = f"{start.base} {start.trained}"
        facts = _FORMAT, weights, precision, examples.store.digest, examples.paired
        self.key = text_digest(repr(facts).encode() + order.tobytes(), 16)
        self.path = folder and folder / f"{self.key}.f32"

    def fill(self, count: int) -> None:
        """For the first `count` examples of the order. Every device must call this together."""
        if (count := min(count, len(self.order))) <= self.known:
            return
        path = self.path if self.world.is_main else None
        with ExitStack() as held:
            if path:
                waiting = "Waiting: another run is scoring the same answers."
                held.enter_context(file_lock(path.with_suffix(".lock"), waiting))
            if self.path:
                self.known = 0
                self._take(self.world.broadcast(self._stored(path)))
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
        self.start.require_unchanged()
        with self._forward() as model:
            return model.summed_log_probs(self.examples, indices)

    def _take(self, sums: np.ndarray) -> None:
        self.examples.reference[self.order[self.known :][: len(sums)]] = sums
        self.known += len(sums)

    def _stored(self, path: Path | None) -> np.ndarray:
        """The chunks before the first that a kill cut short, or that is damaged."""
        content, chunks = path.read_bytes() if path and path.exists() else b"", []
        for start in range(0, len(self.order), _CHUNK):
            size = min(_CHUNK, len(self.order) - start) * _BYTES_PER_EXAMPLE
            record = content[_offset(start) : _offset(start) + size + _CHECKSUM_BYTES]
            if record != self._record(start, record[:size]):
                break
            chunks.append(record[:size])
        return np.frombuffer(b"".join(chunks), "<f4").reshape(-1, 2).copy()

    def _record(self, start: int, scores: bytes) -> bytes:
        """Its checksum also tells it from a chunk of another offset or file."""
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
    return start * _BYTES_PER_EXAMPLE + start // _CHUNK * _CHECKSUM_BYTES
