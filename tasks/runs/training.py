"""What the dry run and the train stage share: the run's folder, its engine, and its export."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from ...training.callbacks import Callback
from ...training.checkpoints.folder import find_damage
from ...training.checkpoints.tensors import load_weights
from ...training.data.store import TokenStore
from ...training.data.tokenizer import load_tokenizer
from ...training.engine.assembly import Engine, RunSettings
from ...training.engine.examples import examples_of
from ...training.engine.language import LanguageObjective
from ...training.engine.ledger import Ledger
from ...training.engine.loop import Run
from ...training.engine.precision import Precision
from ...training.errors import UserError
from ...training.models.export import finished, save
from ...training.models.loading import build_skeleton, build_trainable
from ...training.parallel.world import World
from ...training.recipe import settle
from ...training.records import Placement
from ...training.stored import StoredRecord
from ..workspace.job import Job
from .mirror import mirrored
from .past_runs import run_folder

log = logging.getLogger(__name__)

_LONGEST_WAIT_SECONDS = 7 * 24 * 3600  # for another run's lock, a download or an export


class Length(StoredRecord):
    """Fixed once training starts, so that a budget's schedule is the same after any resume."""

    steps: int


def model_at(job: Job, checkpoint: Path) -> Any:
    """The experiment's model with the weights of `checkpoint`, ready for inference."""
    if damage := find_damage(checkpoint):
        raise UserError(f"{checkpoint} is not a usable checkpoint: {damage}. Name another step-N.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer, settings = load_tokenizer(job.layout.tokenizer), job.settings
    model = build_trainable(
        settings.model,
        tokenizer,
        settings.data.max_length,
        settings.train.seed,
        device,
        torch.float32,
    )
    load_weights(checkpoint, model)
    return model.to(device).eval()


class Site:
    """One process's place in a run: its data, its devices, and the right to the run's folder."""

    def __init__(
        self, job: Job, placement: Placement, world: World, mirror: list[Callback]
    ) -> None:
        self.job, self.placement, self.world, self.mirror = job, placement, world, mirror
        self.patient = world.side_channel(_LONGEST_WAIT_SECONDS)
        self.folder = run_folder(job.layout)
        self.tokenizer = load_tokenizer(job.layout.tokenizer)
        self.store = TokenStore(job.layout.tokens / "train")
        settings = job.settings
        self.examples = examples_of(self.store, settings.train.seed)
        mean_length = float(self.examples.sizes.mean()) if len(self.examples) else 1.0
        self.recipe = settle(settings.train, settings.model, mean_length)
        self.dtype = Precision.choose(self.recipe.precision, world.device).dtype

    def build_engine(self) -> Engine:
        settings = self.job.settings
        sharded = self.placement.strategy in ("hybrid", "full")
        if sharded and not self.world.leads:  # the leader sends each device its own rows
            model = build_skeleton(
                settings.model, len(self.tokenizer), self.store.max_length, self.dtype
            )
        else:
            model = self._starting_model()
        self.patient.follow()
        engine = Engine(
            LanguageObjective(model, self.recipe.neftune),
            self.examples,
            examples_of(TokenStore(self.job.layout.tokens / "validation")),
            RunSettings(
                self.recipe,
                settings.validation,
                settings.checkpoint,
                settings.repair,
                settings.hardware,
            ),
            self.placement,
            self.world,
            folder=self.folder,
        )
        if why := engine.method.padded_because:
            log.info("This model takes the slower padded path: %s.", why)
        return engine

    def new_run(
        self, engine: Engine, steps: int, callbacks: Sequence[Callback], folder: Path | None = None
    ) -> Run:
        identity = self.job.settings.identity("train")
        origin = {
            f"{part}.{key}": value for part in identity for key, value in identity[part].items()
        }
        origin.pop("model.name", None)  # a folder may move; its content is in the fingerprint
        origin |= {"the tokenized data": self.store.digest[:12], "the step count": steps}
        origin |= {"the run's fingerprint": self.folder.name}
        ledger = Ledger(engine, folder or self.folder, origin, callbacks, self._starting_model)
        return Run(engine, ledger, steps)

    def export(self, engine: Engine, folder: Path) -> None:
        """In bf16 if that is all that the forward pass ever saw of the weights."""
        dtype = torch.bfloat16 if self.dtype == torch.bfloat16 else torch.float32
        engine.optimizers.forget()
        if model := engine.whole_model():
            try:
                save(finished(model, self.job.settings.model, dtype), self.tokenizer, folder)
            except (OSError, SafetensorError) as error:
                raise UserError(
                    f"The model could not be written to {folder} ({error}). Free some disk space, "
                    "and run the same command again."
                ) from error
        self.patient.follow()

    def _starting_model(self) -> Any:
        return build_trainable(
            self.job.settings.model,
            self.tokenizer,
            self.store.max_length,
            self.recipe.seed,
            self.world.device,
            self.dtype,
        )


@contextmanager
def site_of(job: Job, placement: Placement) -> Iterator[Site]:
    world = World.join(placement, job.settings.hardware.timeout_seconds)
    site = Site(job, placement, world, mirror=[])
    with ExitStack() as held:
        if world.leads:
            held.enter_context(_lock(site.folder))
            site.mirror += held.enter_context(mirrored(job, site.folder))
        site.patient.follow()
        yield site
        site.patient.follow()
    world.leave()


@contextmanager
def _lock(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting: another run is using %s.", folder)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
