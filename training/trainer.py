"""Trains a model: for a Python program, and for the pipeline's stages."""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors.torch import save_model
from torch import Tensor, nn

from .callbacks import Callback
from .checkpoints.folder import holding_run
from .checkpoints.origin import (
    CODE,
    STEP_COUNT,
    TEACHER,
    TRAINED_WEIGHTS,
    WEIGHTS,
    Origin,
    random_weights,
    starting_weights,
)
from .checkpoints.state import RunState
from .data.store import TokenStore
from .disk.digests import digest_of
from .distributed.world import World
from .engine.assembly import Engine, RunSettings
from .engine.batches import Batches
from .engine.checkpointer import Checkpointer
from .engine.examples import Examples, Indexable, Items
from .engine.guided import GuidedModelWithLoss
from .engine.guides import teacher_version
from .engine.language import LanguageModelWithLoss
from .engine.loop import Run, StopCheck
from .engine.model_with_loss import CustomModelWithLoss, ModelWithLoss
from .engine.narrator import Narrator
from .engine.optimizers import OptimizerChoice
from .engine.pace import Budget, Forecast, Pace
from .engine.preferences import Preferences, examples_for, turn_off_dropout
from .engine.prompts import Prompts
from .engine.recorder import Recorder
from .engine.reference import References
from .engine.sampling_engine import GuidedEngine, SamplingEngine
from .engine.validator import Score, Validator
from .errors import UserError
from .models.export import save
from .models.shape import ModelShape, teacher_shape
from .objectives.choice import instance_of, learnt_from, objective_of
from .objectives.protocol import Objective
from .objectives.sampled import GuidedObjective
from .planning.placement import Workload, place
from .recipe import Recipe, count_steps, settle
from .records import History, Placement, RunSummary
from .settings.hardware import HardwareSettings
from .settings.interval import Interval
from .settings.keywords import section_of
from .settings.train import (
    CheckpointSettings,
    RepairSettings,
    TrainSettings,
    ValidationSettings,
)
from .user_code import code_digest, source_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    """What the pipeline settles before it makes a Trainer. It also holds the folder's lock."""

    placement: Placement
    world: World
    origin: dict[str, Any]  # what decides the weights: a checkpoint with another is refused
    rebuild: Callable[[], nn.Module]  # gives the starting model again
    started: float | None  # by time.monotonic(); loading is billed too
    steps: int | None  # a budget's length, or the one that a started run keeps
    references: Path  # shared by the runs that start from this model
    score: Score | None  # `train.best_by`
    forecast: Forecast | None = None
    budget: Budget | None = None


class Trainer:
    """Trains a model on one device, or on all that torchrun started.

    With no `loss`, `model` is a transformers causal model and `data` comes from `load_tokens`.
    Otherwise `model` is any module, `data` has a length and an index, and `loss(model, batch)`
    gives the mean over a batch.

    Other keywords are the `train` settings of params.yaml (`steps`, `lr`, `batch_size`, ...), and
    `validation`, `checkpoint`, `repair` and `hardware` take those sections as dicts. With a
    `folder`, checkpoints are kept there, and the same program goes on from them.
    """

    def __init__(
        self,
        model: nn.Module,
        data: TokenStore | Indexable | Examples,
        validation_data: TokenStore | Indexable | None = None,
        *,
        loss: Callable[[Any, Any], Tensor] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        objective: Objective | str | None = None,
        optimizer: str | OptimizerChoice = None,
        callbacks: Sequence[Callback | str] = (),
        folder: str | Path | None = None,
        validation: Mapping[str, Any] | None = None,
        checkpoint: Mapping[str, Any] | None = None,
        repair: Mapping[str, Any] | None = None,
        hardware: Mapping[str, Any] | None = None,
        _launch: Launch | None = None,
        **train: Any,
    ) -> None:
        if isinstance(optimizer, str):
            train, optimizer = train | {"optimizer": optimizer}, None
        if isinstance(objective, str):
            train, objective = train | {"objective": objective}, None
        if checkpoint and not folder:
            raise UserError("checkpoint settings need a place to save: pass folder too.")
        asked = section_of(TrainSettings, train)
        stored = data.learn_from if isinstance(data, TokenStore) else "answers"
        learn_from = learnt_from(asked, stored, objective)
        data_has = "answers" if objective else stored
        examples = _examples(data, asked, learn_from, asked.seed)
        held_out = (
            None if validation_data is None else _examples(validation_data, asked, learn_from)
        )
        settled = partial(settle, model=None, mean_length=examples.mean_size, data_has=data_has)
        settings = RunSettings(
            settled(asked),
            section_of(ValidationSettings, validation),
            section_of(CheckpointSettings, checkpoint if folder else {"every": "never"}),
            section_of(RepairSettings, repair),
            section_of(HardwareSettings, hardware),
        )
        sizes, recipe = examples.sizes, settings.recipe
        module = _with_loss(model, examples, loss, collate, objective, recipe)
        shape = ModelShape.of(model) if loss is None else ModelShape.of_any(model)
        self.total_steps = (_launch and _launch.steps) or count_steps(
            recipe, max(1, len(sizes)), max(1, int(sizes.sum())), shape.parameters
        )
        self._launch, self._folder = _launch, Path(folder) if folder else None
        self._callbacks = [as_callback(callback) for callback in callbacks]
        if _launch:
            placement, world = _launch.placement, _launch.world
        else:
            _refuse_what_cannot_apply(settings, validation_data is not None)
            teacher, longest = teacher_shape(recipe), examples.longest
            placement = place(Workload(settings.hardware, shape, recipe, longest, teacher=teacher))
            world = World.join(placement, settings.hardware.timeout_seconds)
        if world.leads and data_has != "answers" and not asked.asked_objective:
            log.info("The data has %s, so the objective is %s.", data_has, recipe.objective)

        weights, untrained = world.follow(world.leads and starting_weights(model, self._folder))
        if _launch:
            self._origin = Origin(_launch.origin | {STEP_COUNT: self.total_steps}, settled)
        else:
            facts = asked.identity("train") | {
                "validation": settings.validation.identity("train"),
                "the data": data.digest if isinstance(data, TokenStore) else len(data),
                "the objective's class": objective and type(objective).__qualname__,
                WEIGHTS: weights.base,
                TRAINED_WEIGHTS: weights.trained,
                CODE: _code_digest(asked, objective, loss),
            }
            if self._folder and asked.teacher_model:
                facts[TEACHER] = world.follow(world.leads and teacher_version(asked.teacher_model))
            self._origin = Origin(facts, settled, world.follow(random_weights(model)))
        kind: Any = Engine
        if isinstance(module, GuidedModelWithLoss):
            guided = SamplingEngine if recipe.samples_answers else GuidedEngine
            kind = partial(guided, untrained=untrained)
        parts = module, examples, held_out, settings, placement, world
        self.engine: Engine = kind(*parts, optimizer=optimizer, folder=self._folder)
        kept = _launch.references if _launch else self._folder and self._folder / "reference"
        start = f"{weights.base} {weights.trained}"
        self.references = References(self.engine, self.total_steps, kept, start, untrained)
        self.history = History()

    @property
    def leads(self) -> bool:
        """True in the one process that should print and write."""
        return self.engine.world.leads

    def train(
        self, resume: str | Path | None = None, *, _should_stop: StopCheck = lambda run: None
    ) -> RunSummary:
        """Train to the end. The model is left with its best weights, in evaluation mode."""
        with ExitStack() as held:
            folder = self._folder
            if self.leads and not self._launch:
                folder = folder or Path(held.enter_context(TemporaryDirectory(prefix="fournee-")))
                held.enter_context(holding_run(folder))
            self.references.fill(self.total_steps)
            run = self.new_run(self.engine.world.follow(folder), Narrator())
            try:
                run.train(
                    lambda run: getattr(run.engine, "stop", None) or _should_stop(run),
                    resume=Path(resume) if resume else None,
                )
            finally:
                self.history = run.state.history
            summary = run.recorder.summary(run.checkpointer.restore_best())
        self.engine.module.eval().zero_grad()
        return summary

    def new_run(self, folder: Path, narrator: Narrator) -> Run:
        """Not public. The dry run takes only the first steps of one."""
        engine, launch, steps = self.engine, self._launch, self.total_steps
        settings, state = engine.settings, RunState(origin=self._origin.facts)
        validating, saving = (
            Interval.parse(section.every, len(engine.examples) / settings.recipe.batch_size, steps)
            for section in (settings.validation, settings.checkpoint)
        )
        recorder = Recorder(engine, state, folder, [narrator, *self._callbacks])
        recorder.started = (launch and launch.started) or recorder.started
        batches = Batches(recorder, steps)
        validator = Validator(recorder, validating, steps, launch.score if launch else None)
        checkpointer = Checkpointer(
            recorder, saving, self._origin, launch.rebuild if launch else None
        )
        forecast, budget = (launch.forecast, launch.budget) if launch else (None, None)
        pace = Pace(state, steps, settings.recipe.start, forecast, budget)
        return Run(engine, state, pace, batches, recorder, validator, checkpointer)

    def save(self, folder: str | Path, tokenizer: Any = None) -> None:
        """Write the whole model, also when it is sharded. Every process must call this."""
        if (model := self.engine.whole_model()) is not None:
            if tokenizer is not None:
                save(model, tokenizer, folder)
            elif hasattr(model, "save_pretrained"):
                model.save_pretrained(folder)
            else:
                Path(folder).mkdir(parents=True, exist_ok=True)
                save_model(model, str(Path(folder, "model.safetensors")))
        self.engine.world.follow()


def as_callback(given: Callback | str) -> Callback:
    return instance_of(given, Callback, "train.callbacks") if isinstance(given, str) else given


def _code_digest(asked: TrainSettings, objective: Objective | None, loss: Any) -> str | None:
    """A named file or module with its imports. Of the program's own objective or loss, its text."""
    names = [name for name in (asked.objective or "", *asked.rewards) if source_of(name)]
    code = [code_digest(name) for name in names]
    if (own := type(objective) if objective else loss) and not _is_lambda(own):
        with suppress(OSError, TypeError):  # not everything that can be called has a source
            code.append(inspect.getsource(own))
    return digest_of(code, 12) if code else None


def _is_lambda(function: Any) -> bool:
    """Its source would be its whole line."""
    return getattr(function, "__name__", "") == "<lambda>"


def _examples(
    data: Any, asked: TrainSettings, learn_from: Any, seed: int | None = None
) -> Examples:
    if isinstance(data, TokenStore) and asked.samples_answers:
        return Prompts(data, asked.sampling.max_new_tokens)
    if isinstance(data, TokenStore) and data.learn_from == "prompts":
        raise UserError(
            "The data was read as prompts, which need train.rewards or train.teacher. To learn its "
            "answers, remove data.learn_from."
        )
    return examples_for(data, learn_from, seed)


def _with_loss(
    model: nn.Module, examples: Examples, loss: Any, collate: Any, given: Any, recipe: Recipe
) -> ModelWithLoss:
    named = objective_of(recipe)
    if loss is not None:
        if recipe.neftune or given or recipe.objective != "sft":
            what = "neftune" if recipe.neftune else "objective"
            raise UserError(f"{what} is for language models trained with no loss function.")
        return CustomModelWithLoss(model, loss, collate)
    if collate or isinstance(examples, Items) or not hasattr(model, "config"):
        raise UserError(
            "Pass loss=, a function of the model and a batch. Only a transformers causal model "
            "with data from load_tokens needs none."
        )
    if isinstance(examples, Preferences) or isinstance(named, GuidedObjective):
        turn_off_dropout(model)
    if isinstance(named, GuidedObjective):
        if given:
            raise UserError(f"Pass an objective of your own or {named.name}'s settings, not both.")
        return GuidedModelWithLoss(model, named)
    return LanguageModelWithLoss(model, given or named, recipe.neftune)


def _refuse_what_cannot_apply(settings: RunSettings, validates: bool) -> None:
    for key in ("slurm", "accelerate_config", "rendezvous"):
        if getattr(settings.hardware, key):
            raise UserError(
                f"hardware.{key} is for the pipeline. Launch this program with torchrun."
            )
    if settings.recipe.after:
        raise UserError("after is for the pipeline: see `fournee extend`.")
    for key in ("replay", "best_by"):
        if getattr(settings.recipe, key):
            raise UserError(f"{key} needs a workspace's data. Set train.{key} in params.yaml.")
    if settings.recipe.schedule == "plateau" and not validates:
        raise UserError("schedule='plateau' watches the validation loss: pass validation_data.")
