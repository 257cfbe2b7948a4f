"""What the dry run and the train stage share: the run's folder, its engine, and its export."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from fournee.training.data.tokens.tokenizer import load_tokenizer
from fournee.training.disk.stored import StoredRecord
from fournee.training.distributed.world import World

from ...training.callbacks import Callback
from ...training.checkpoints.folder import find_damage, holding_run, list_checkpoints
from ...training.checkpoints.origin import FINGERPRINT
from ...training.checkpoints.tensors import load_weights, saved_weight_names
from ...training.data.store import TokenStore
from ...training.engine.assembly import Engine
from ...training.engine.examples import Examples
from ...training.engine.precision import Precision
from ...training.engine.preferences import examples_for
from ...training.errors import UserError
from ...training.models.export import export_trained
from ...training.models.loading import build_skeleton, build_trainable
from ...training.models.lora import targets_of
from ...training.objectives.choice import learnt_from
from ...training.recipe import Recipe, settle
from ...training.records import Placement
from ...training.trainer import Launch, Trainer
from ...training.user_code import source_of
from ..evaluation.validation_metric import validation_metric
from ..workspace.job import Job
from ..workspace.resolved import Identity, is_of_earlier_edition, references_folder
from .inheritance import inherit
from .mirror import mirrored
from .pacing import budget_of, forecast_of
from .past_runs import run_folder
from .replay import with_replay

log = logging.getLogger(__name__)

_LONGEST_WAIT_SECONDS = 7 * 24 * 3600  # for another run's lock, a download or an export
_SECTIONS = ("validation", "checkpoint", "repair", "hardware")


class Length(StoredRecord):
    """Fixed once training starts, so that a budget's schedule is the same after any resume."""

    steps: int


def model_at(job: Job, checkpoint: Path) -> Any:
    """The experiment's model with the weights of `checkpoint`, ready for inference."""
    if damage := find_damage(checkpoint):
        raise UserError(f"{checkpoint} is not a usable checkpoint: {damage}. Name another step-N.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = load_tokenizer(job.layout.tokenizer)
    model = _starting_model(job, tokenizer, device, torch.float32, [checkpoint])
    load_weights(checkpoint, model)
    return model.to(device).eval()


def settled_on(job: Job, store: TokenStore) -> tuple[Recipe, Examples]:
    """The run's recipe, and the training data as its objective takes it."""
    train, data_has = job.settings.train, store.learn_from
    learn_from = "answers" if _drops_rejected(job) else learnt_from(train, data_has)
    examples = examples_for(store, learn_from, train.seed)
    return settle(train, job.settings.model, examples.mean_size, data_has), examples


def _drops_rejected(job: Job) -> bool:
    """The earlier edition gave a user's objective the chosen answers alone. Its runs go on so."""
    return bool(source_of(job.settings.train.objective or "")) and is_of_earlier_edition(job.layout)


def _starting_model(
    job: Job, tokenizer: Any, device: torch.device, dtype: torch.dtype, checkpoints: Sequence[Path]
) -> Any:
    """It trains the weights that `checkpoints` hold, whatever a new run would choose."""
    settings, max_length = job.settings, TokenStore(job.layout.tokens / "train").max_length
    seed, saved = settings.train.seed, set[str]()
    for checkpoint in checkpoints:
        with suppress(OSError, SafetensorError, ValueError, KeyError):  # the resume tells of damage
            saved |= saved_weight_names(checkpoint)
    return build_trainable(settings.model, tokenizer, max_length, seed, device, dtype, saved)


class OpenRun:
    """A run's folder, data and devices, as one of its processes has them."""

    def __init__(self, job: Job, placement: Placement, world: World) -> None:
        self.job, self.placement, self.world = job, placement, world
        self.wait_for_leader = world.side_channel(_LONGEST_WAIT_SECONDS).follow
        self.folder = run_folder(job.layout)
        self.sharded = placement.sharded
        self.mirror: list[Callback] = []
        self.tokenizer = load_tokenizer(job.layout.tokenizer)
        self.store = TokenStore(job.layout.tokens / "train")
        self.recipe, _ = settled_on(job, self.store)
        self.dtype = Precision.choose(self.recipe.precision, world.device).dtype

    def fixed_length(self) -> Length | None:
        """The length with which training started, whatever a later forecast says."""
        return next((Length.read(path) for path in self._lengths() if path.exists()), None)

    def fix_length(self, length: Length) -> None:
        for path in self._lengths():
            length.write(path)

    def _lengths(self) -> tuple[Path, Path]:
        """The second outlives the checkpoints, which a user may delete once the run is finished."""
        layout = self.job.layout
        return self.folder / layout.length.name, layout.state / f"length-{self.folder.name}.json"

    def trainer(self, steps: int, started: float, callbacks: Sequence[Callback | str]) -> Trainer:
        forecast = self.world.follow(self.world.leads and forecast_of(self.job.layout, self.folder))
        pacing = {"forecast": forecast, "budget": budget_of(self.job.settings)}
        return self._trainer(replace(self._launch(steps, started), **pacing), callbacks=callbacks)

    def trial_trainer(self, steps: int | None) -> Trainer:
        """For the dry run, whose steps are a run's first ones, even if this one extends another."""
        return self._trainer(self._launch(steps, None), callbacks=[], after=None)

    def _launch(self, steps: int | None, started: float | None) -> Launch:
        job, world = self.job, self.world
        saves = [job.resume] if job.resume else list_checkpoints(self.folder)
        return Launch(
            self.placement,
            world,
            self._origin(),
            partial(_starting_model, job, self.tokenizer, world.device, self.dtype, saves),
            started,
            steps,
            references_folder(job.layout),
            validation_metric(job, self.sharded),
        )

    def _trainer(self, launch: Launch, **changes: Any) -> Trainer:
        settings, data = self.job.settings, self.store
        if settings.train.replay:  # first, since it may load the base model
            data = with_replay(self.job, examples_for(self.store, "answers"))
        elif _drops_rejected(self.job):
            data = examples_for(self.store, "answers", settings.train.seed)
        # The leader of a sharded run sends each device its own rows.
        model = None if self.sharded and not self.world.leads else launch.rebuild()
        targets = self.wait_for_leader(model and targets_of(model))
        if model is None:
            sizes = len(self.tokenizer), self.store.max_length
            model = build_skeleton(settings.model, *sizes, self.dtype, targets)
        given: dict[str, Any] = {key: dict(getattr(settings, key)) for key in _SECTIONS}
        given |= dict(self.recipe) | {"objective": settings.train.objective} | changes
        trainer = Trainer(
            model,
            data,
            TokenStore(self.job.layout.tokens / "validation"),
            folder=self.folder,
            _launch=launch,
            **given,
        )
        if why := trainer.engine.method.padded_because:
            log.info("This model takes the slower padded path: %s.", why)
        return trainer

    def export(self, engine: Engine, folder: Path) -> None:
        engine.optimizers.forget()
        if model := engine.whole_model():
            samples = chain(TokenStore(self.job.layout.tokens / "validation"), self.store)
            try:
                export_trained(
                    model,
                    self.tokenizer,
                    self.job.settings.model,
                    folder,
                    dtype=self.dtype,
                    device=self.world.device,
                    samples=samples,
                )
            except (OSError, SafetensorError) as error:
                raise UserError(
                    f"The model could not be written to {folder} ({error}). Free some disk space, "
                    "and run the same command again."
                ) from error
        self.wait_for_leader()

    def _origin(self) -> dict[str, Any]:
        """From the stage's identity, which stays the same through edits that change nothing."""
        identity = Identity.read(self.job.layout.identity("train")).settings
        origin = {
            f"{part}.{key}": value for part in identity for key, value in identity[part].items()
        }
        for movable in ("model.name", "model.experiment"):  # its content is in the fingerprint
            origin.pop(movable, None)
        return origin | {
            "the tokenized data": self.store.digest[:12],
            FINGERPRINT: self.folder.name,
        }


@contextmanager
def open_run(job: Job, placement: Placement) -> Iterator[OpenRun]:
    """Join the other processes, lock the run's folder, and fetch what its bucket has."""
    world = World.join(placement, job.settings.hardware.timeout_seconds)
    opened = OpenRun(job, placement, world)
    with ExitStack() as held:
        if world.leads:
            held.enter_context(holding_run(opened.folder))
            opened.mirror += held.enter_context(mirrored(job, opened.folder))
            inherit(job, opened.folder)
        opened.wait_for_leader()
        yield opened
        opened.wait_for_leader()
    world.leave()
