"""What the dry run and the train stage share: the run's folder, its engine, and its export."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from pydantic import Field
from safetensors import SafetensorError

from ...training.batching.examples import examples_of
from ...training.callbacks import Callback
from ...training.checkpoints.folder import find_damage, list_checkpoints, run_lock
from ...training.checkpoints.origin import (
    CHOSEN_LR,
    FINGERPRINT,
    STEP_COUNT,
    Origin,
    recorded_trainable,
)
from ...training.checkpoints.state import STATE_FILE, RunState
from ...training.checkpoints.tensors import load_weights
from ...training.data.splits.classes import read_labels
from ...training.data.store import TokenStore
from ...training.data.tokens.tokenizer import load_tokenizer
from ...training.disk.stored import StoredRecord
from ...training.distributed.world import World
from ...training.errors import UserError
from ...training.forward.language_model import LanguageModelWithLoss
from ...training.loop.engine import Engine
from ...training.loop.memory import must_fit
from ...training.loop.run import Run
from ...training.loop.setup import RunSettings, Setup
from ...training.loop.validator import Score
from ...training.models.export import export_trained
from ...training.models.loading import HOST, build_skeleton, build_trainable, trainable_of
from ...training.models.towers import tower_parameters
from ...training.optim.precision import Precision
from ...training.planning.lr_search import estimate_lr
from ...training.recipe import Recipe, searches_lr
from ...training.records import Placement, RunSummary
from ...training.sampling.sampler import temperature_for
from ...training.user_code import source_of
from ..evaluation.models import device_of, inference_dtype, placed
from ..evaluation.validation_metric import validation_metric
from ..workspace.job import Job
from ..workspace.resolved import current_run, references_folder
from ..workspace.results.runs import StoredRun
from ..workspace.results.store import has_trained_model
from .inheritance import inherit
from .mirror import mirrored
from .past_runs import run_folder
from .replay import with_default_replay, with_replay

log = logging.getLogger(__name__)

_CLASSIFIER_EDITION = 4  # earlier runs train on labels as on any answers
_MAX_WAIT_SECONDS = 7 * 24 * 3600  # for another run's lock, a download or an export


class Length(StoredRecord):
    """What the dry run chose. It is fixed once training starts, so that the schedule is the same
    after any resume."""

    steps: int
    lr: float | None = Field(default=None, exclude_if=lambda lr: lr is None)
    """Only if it was not given."""


def model_at(job: Job, checkpoint: Path) -> Any:
    """The experiment's model with the weights of `checkpoint`, ready for inference."""
    if damage := find_damage(checkpoint):
        raise UserError(f"{checkpoint} is not a usable checkpoint: {damage}. Name another step-N.")
    device, dtype = device_of(job) if job.settings.model.quantized else HOST, inference_dtype(job)
    tokenizer = load_tokenizer(job.layout.tokenizer)
    model = _starting_model(job, tokenizer, device, dtype, dtype, [checkpoint])
    load_weights(checkpoint, model)
    return placed(job, model)


def setup_of(job: Job) -> Setup:
    """The experiment's settings and tokenized data, as the engine takes them."""
    settings, tokens = job.settings, job.layout.tokens
    sections = settings.train, settings.validation, settings.checkpoint, settings.repair
    store = TokenStore(tokens / "train")
    data = examples_of(store, settings.train.seed) if _drops_rejected(job) else store
    given = RunSettings(*sections, settings.hardware, settings.model)
    knows_labels = settings.edition >= _CLASSIFIER_EDITION
    labels = read_labels(job.layout.rows, settings.data) if knows_labels else ()
    return Setup.of(given, data, TokenStore(tokens / "validation"), labels=len(labels))


def _drops_rejected(job: Job) -> bool:
    """The earlier edition gave a user's objective the chosen answers alone. Its runs keep that."""
    return bool(source_of(job.settings.train.objective or "")) and job.settings.edition == 2


def _starting_model(
    job: Job,
    tokenizer: Any,
    device: torch.device,
    dtype: torch.dtype,
    trained_dtype: torch.dtype,
    checkpoints: Sequence[Path],
) -> Any:
    """It trains the weights that `checkpoints` hold, whatever a new run would choose."""
    settings, max_length = job.settings, TokenStore(job.layout.tokens / "train").max_length
    seed, resumed = settings.train.seed, recorded_trainable(checkpoints, settings.model)
    with must_fit("the model's weights"):
        return build_trainable(
            settings.model, tokenizer, max_length, seed, device, dtype, resumed, trained_dtype
        )


class OpenRun:
    """A run's folder, data and devices, as one of its processes has them."""

    def __init__(self, job: Job, placement: Placement, world: World) -> None:
        self.job, self.placement, self.world = job, placement, world
        self.patient = world.new_group(_MAX_WAIT_SECONDS)
        """The same processes, for collectives that wait on slow work of the main one."""
        self.folder = run_folder(job.layout)
        self.sharded = placement.sharded
        self.mirror: list[Callback] = []
        self.tokenizer = load_tokenizer(job.layout.tokenizer)
        self.store = TokenStore(job.layout.tokens / "train")
        self.setup = with_default_replay(job, setup_of(job))
        self.searches_lr = searches_lr(job.settings.train, job.settings.model, self.setup.algorithm)
        self.chosen_lr: float | None = None
        """With `searches_lr`: the lr that the run began with, or that the dry run has found."""
        self.precision = Precision.choose(self.recipe.precision, world.device)
        self.dtype = self.precision.dtype

    @property
    def recipe(self) -> Recipe:
        return self.setup.recipe

    def use_lr(self, lr: float | None) -> None:
        if self.searches_lr and lr is not None:
            self.chosen_lr, self.setup = lr, self.setup.with_recipe(lr=lr)

    def pinned_lr(self) -> float | None:
        """The chosen lr that training began with. An extension's is in its first checkpoint."""
        if fixed := self.fixed_length():
            return fixed.lr
        named = [self.job.resume] if self.job.resume else []
        for checkpoint in [*named, *reversed(list_checkpoints(self.folder))]:
            with suppress(OSError, ValueError):  # the resume reports damage
                origin = RunState.read(checkpoint / STATE_FILE).origin
                if checkpoint not in named or origin.get(FINGERPRINT) == self.folder.name:
                    return origin.get(CHOSEN_LR)
        layout = self.job.layout
        if has_trained_model(layout):  # another machine trained it
            return RunSummary.read(StoredRun(layout, current_run(layout)).summary).method.lr
        return None

    @cached_property
    def _score(self) -> Score | None:
        return validation_metric(self.job, self.sharded)

    def fixed_length(self) -> Length | None:
        """The length with which training started, whatever a later forecast says."""
        return next((Length.read(path) for path in self._lengths() if path.exists()), None)

    def fix_length(self, length: Length) -> None:
        for path in self._lengths():
            length.write(path)

    def _lengths(self) -> tuple[Path, Path]:
        """The second outlives the checkpoints, which a user may delete once the run is finished."""
        layout = self.job.layout
        return self.folder / layout.length.name, layout.runs / self.folder.name / layout.length.name

    def engine(self, steps: int | None, *, extends: bool = True) -> Engine:
        """By default `steps` follows from the settings. The dry run's steps are a run's first ones,
        so it says that it `extends` no other."""
        setup, settings = self.setup, self.job.settings
        if not extends:
            setup = setup.with_recipe(after=None)
        # First, since it may load the base model.
        setup = replace(setup, examples=with_replay(self.job, setup))
        # The main process of a sharded run sends each device its own rows.
        device = HOST if self.sharded else self.world.device
        model = None if self.sharded and not self.world.is_main else self._starting_model(device)
        self._trainable = trainable = self.patient.broadcast(model and trainable_of(model))
        if model is None:
            sizes = len(self.tokenizer), self.store.max_length
            model = build_skeleton(settings.model, *sizes, self.dtype, trainable.adapter)
            for parameter in tower_parameters(model) if trainable.towers else ():
                parameter.requires_grad = True
        module = LanguageModelWithLoss(model, setup.algorithm, setup.recipe.neftune)
        if self.searches_lr and self.chosen_lr is None:
            estimate = estimate_lr(self.recipe, settings.model, module.shape.parameters)
            setup = setup.with_recipe(lr=estimate)
        engine = Engine(
            module,
            setup,
            steps or setup.count_steps(module.shape.parameters),
            self.placement,
            self.world,
            folder=self.folder,
            reference_folder=references_folder(self.job.layout),
        )
        if why := engine.method.padded_because:
            log.info("This model takes the slower padded path: %s.", why)
        return engine

    def run(
        self, engine: Engine, folder: Path, callbacks: Sequence[Callback], **pacing: Any
    ) -> Run:
        """`pacing` holds `Run`'s forecast, budget and start time."""
        chosen = {CHOSEN_LR: engine.setup.recipe.lr} if self.searches_lr else {}
        facts = self._origin() | {STEP_COUNT: engine.total_steps} | chosen
        origin = Origin(facts, trainable=self._trainable)
        return Run(
            engine,
            folder,
            origin,
            callbacks,
            score=self._score,
            rebuild=self._starting_model,
            **pacing,
        )

    def _starting_model(self, device: torch.device = HOST) -> Any:
        job, dtypes = self.job, (self.dtype, self.precision.trained_dtype)
        saves = [job.resume] if job.resume else list_checkpoints(self.folder)
        return _starting_model(job, self.tokenizer, device, *dtypes, saves)

    def export(self, engine: Engine, folder: Path) -> None:
        engine.optimizers.reset()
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
                    temperature=temperature_for(self.store.kind, None),
                )
            except (OSError, SafetensorError) as error:
                raise UserError(
                    f"The model could not be written to {folder} ({error}). Free some disk space, "
                    "and run the same command again."
                ) from error
        self.patient.barrier()

    def _origin(self) -> dict[str, Any]:
        """From the stage's identity, which stays the same through edits that change nothing."""
        identity = current_run(self.job.layout).identities["train"].settings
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
        if world.is_main:
            held.enter_context(run_lock(opened.folder))
            opened.mirror += held.enter_context(mirrored(job, opened.folder))
            inherit(job, opened.folder)
        is_wanted = world.is_main and opened.searches_lr
        opened.use_lr(opened.patient.broadcast(opened.pinned_lr() if is_wanted else None))
        yield opened
        opened.patient.barrier()
    world.leave()
