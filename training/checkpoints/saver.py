"""Writes checkpoints, in the background where memory allows, and finds one to resume from."""

import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor, nn
from torch.optim import Optimizer

from ..disk.files import size_on_disk, write_atomically
from ..distributed import shards
from ..distributed.world import World
from ..errors import UserError
from ..records import Event
from ..settings.train import CheckpointSettings
from ..system.memory import free_host_memory
from . import folder as disk
from .state import STATE_FILE, RunState
from .tensors import Part, load_optimizers, load_weights, state_of, take_parts, weights_of

_DISK_TIMEOUT_SECONDS = 3600  # how long devices wait for one that is reading or writing


class Saver:
    """Every device calls each method together. They must all see the same `folder`."""

    def __init__(
        self,
        folder: Path,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        settings: CheckpointSettings,
        world: World,
        gather: bool,
        on_saved: Callable[[int, Path, int], None],
    ) -> None:
        self.folder, self.model, self.optimizers = folder, model, optimizers
        self.settings, self.gather, self.on_saved = settings, gather, on_saved
        self.world = world.new_group(_DISK_TIMEOUT_SECONDS)
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[Event | None] | None = None
        if world.is_main:
            folder.mkdir(parents=True, exist_ok=True)
            disk.clear_temporaries(folder)

    def save(self, state: RunState, essential: bool) -> list[Event]:
        """Start a save. If an `essential` one fails, training must not continue without it."""
        events = self.wait()
        contents = {
            "weights": weights_of(self.model),
            "optimizer": state_of(self.model, self.optimizers),
        }
        background = self._in_background(contents)
        parts = self._parts(contents, copy=background)
        manifest = disk.Manifest(step=state.step, best_step=state.best_step, files={})
        write = partial(self._write, state.model_dump_json(), manifest, essential)
        if background:
            self._pending = self._thread.submit(write, iter(list(parts)))
        elif failure := write(parts):
            events.append(failure)
        return events

    def wait(self) -> list[Event]:
        """Wait for the save in flight, and report its failure."""
        pending, self._pending = self._pending, None
        failure = pending and pending.result()
        return [failure] if failure else []

    def newest_intact(self, before: float = math.inf) -> tuple[Path | None, list[Event]]:
        """The newest checkpoint from before this step. Damaged ones are set aside on the way."""
        found, events = None, []
        for path in reversed(disk.list_checkpoints(self.folder) if self.world.is_main else []):
            if (step := disk.step_of(path)) >= before:
                continue
            if not (damage := disk.find_damage(path)):
                found = path
                break
            message = (
                f"Checkpoint {path.name} is damaged ({damage}), and is skipped. It is now "
                f"{disk.put_aside(path)}."
            )
            events.append(Event(step=step, kind="damaged_checkpoint", message=message))
        return self.world.broadcast((found, events))

    def damage_of(self, path: Path) -> str | None:
        return self.world.broadcast(self.world.is_main and disk.find_damage(path))

    def load(self, path: Path) -> RunState:
        load_weights(path, self.model)
        load_optimizers(path, self.model, self.optimizers)
        self.world.barrier()
        return RunState.read(path / STATE_FILE)

    def _in_background(self, contents: dict[str, dict[str, Any]]) -> bool:
        if self.settings.background != "auto":
            return self.settings.background == "on"
        values = (value for kind in contents.values() for value in kind.values())
        size = sum(shards.local(value).nbytes for value in values if isinstance(value, Tensor))
        needed = self.world.sum([size])[0]
        crowded = self.world.device.type == "cpu" and size > 2**28  # it would double the peak
        return not self.world.max([crowded or 2 * needed > free_host_memory()])[0]

    def _parts(self, contents: dict[str, dict[str, Any]], copy: bool) -> Iterator[tuple[str, Part]]:
        rank = self.world.rank
        for kind, values in contents.items():
            for number, part in enumerate(take_parts(values, rank, gather=self.gather, copy=copy)):
                yield f"{kind}-{rank}{f'.{number}' if number else ''}.safetensors", part

    def _write(
        self,
        state: str,
        manifest: disk.Manifest,
        essential: bool,
        parts: Iterator[tuple[str, Part]],
    ) -> Event | None:
        temporary = disk.temporary_path(self.folder, manifest.step)
        outcome = _attempt(self._write_files, temporary, parts, state)
        for _, part in parts:  # after a failure, the other devices still wait for their gathers
            part.tensors.clear()
        outcomes = self.world.gather(outcome)
        cause = next((outcome for outcome in outcomes if isinstance(outcome, str)), None)
        if self.world.is_main and not cause:
            files = {name: entry for outcome in outcomes for name, entry in outcome.items()}
            saved = _attempt(disk.commit, self.folder, manifest.model_copy(update={"files": files}))
            if isinstance(saved, str):
                cause = saved
            else:
                held_bytes = size_on_disk(self.folder)
                disk.prune(self.folder, self.settings.keep)
                self.on_saved(manifest.step, saved, held_bytes)
        if not (cause := self.world.broadcast(cause)):
            return None
        shutil.rmtree(temporary, ignore_errors=True)
        message = (
            f"Step {manifest.step} could not be saved in {self.folder} ({cause}). Earlier "
            "checkpoints are untouched. Free some disk space, or lower checkpoint.keep"
        )
        if essential:
            raise UserError(f"{message}, and run the same command again.")
        return Event(step=manifest.step, kind="save_failed", message=f"{message}.")

    def _write_files(
        self, temporary: Path, parts: Iterator[tuple[str, Part]], state: str
    ) -> dict[str, disk.FileEntry]:
        temporary.mkdir(exist_ok=True)
        written = []
        for name, part in parts:
            written.append(temporary / name)
            part.write(written[-1])
        if self.world.is_main:
            written.append(temporary / STATE_FILE)
            write_atomically(written[-1], state)
        return {path.name: disk.FileEntry.of(path) for path in written}


def _attempt(write: Callable[..., Any], *arguments: Any) -> Any:
    """The result, or the cause of a failure as a string, which can be shared between devices."""
    try:
        return write(*arguments)
    except (OSError, SafetensorError) as error:
        return str(error)
