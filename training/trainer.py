"""The library's entry point: turns keywords into typed settings, an engine and a run."""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors.torch import save_model
from torch import Tensor, nn

from .algorithms.base import Algorithm
from .batching.examples import Items
from .callbacks import Callback, as_callback
from .checkpoints.folder import run_lock
from .checkpoints.origin import (
    CODE,
    TEACHER,
    TRAINED_WEIGHTS,
    WEIGHTS,
    Facts,
    Origin,
    random_weights,
)
from .data.store import TokenStore
from .disk.digests import digest_of
from .distributed.world import World
from .errors import UserError
from .forward.language_model import LanguageModelWithLoss
from .forward.model import CustomModelWithLoss, ModelWithLoss
from .loop.engine import Engine
from .loop.progress import ProgressLogger
from .loop.reference_model import teacher_version
from .loop.run import Run
from .loop.setup import Data, RunSettings, Setup, kind_of
from .models.export import save
from .models.shape import ModelShape, teacher_shape
from .optim.optimizers import OptimizerChoice
from .planning.placement import Workload, place
from .recipe import settle
from .records import History, RunSummary
from .settings.hardware import HardwareSettings
from .settings.keywords import section_of
from .settings.train import CheckpointSettings, RepairSettings, TrainSettings, ValidationSettings
from .user_code import code_digest, source_of

log = logging.getLogger(__name__)


class Trainer:
    """Trains a model on one device, or on all that torchrun started.

    With no `loss`, `model` is a transformers causal model and `data` comes from `load_tokens`.
    Otherwise `model` is any module, `data` has a length and an index, and `loss(model, batch)`
    gives the mean over a batch.

    Other keywords are the `train` settings of params.yaml (`steps`, `lr`, `batch_size`, ...), and
    `validation`, `checkpoint`, `repair` and `hardware` take those sections as dicts. With a
    `folder`, checkpoints are kept there, and the same program resumes from them.
    """

    def __init__(
        self,
        model: nn.Module,
        data: Data,
        validation_data: Data | None = None,
        *,
        loss: Callable[[Any, Any], Tensor] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        objective: Algorithm | str | None = None,
        optimizer: str | OptimizerChoice = None,
        callbacks: Sequence[Callback | str] = (),
        folder: str | Path | None = None,
        validation: Mapping[str, Any] | None = None,
        checkpoint: Mapping[str, Any] | None = None,
        repair: Mapping[str, Any] | None = None,
        hardware: Mapping[str, Any] | None = None,
        **train: Any,
    ) -> None:
        if isinstance(optimizer, str):
            train, optimizer = train | {"optimizer": optimizer}, None
        if isinstance(objective, str):
            train, objective = train | {"objective": objective}, None
        elif objective:
            kind = type(objective)
            train = train | {"objective": f"{kind.__module__}:{kind.__qualname__}"}
        if checkpoint and not folder:
            raise UserError("checkpoint settings need a place to save: pass folder too.")
        settings = RunSettings(
            section_of(TrainSettings, train),
            section_of(ValidationSettings, validation),
            section_of(CheckpointSettings, checkpoint if folder else {"every": "never"}),
            section_of(RepairSettings, repair),
            section_of(HardwareSettings, hardware),
        )
        _refuse_what_cannot_apply(settings, validation_data is not None)
        setup = Setup.of(settings, data, validation_data, objective)
        module, recipe = _with_loss(model, setup, loss, collate), setup.recipe
        shape = ModelShape.of(model) if loss is None else ModelShape.of_any(model)
        self.total_steps = setup.count_steps(shape.parameters)
        self._folder = Path(folder) if folder else None
        self._callbacks = [as_callback(callback) for callback in callbacks]

        longest, teacher = setup.examples.longest, teacher_shape(recipe)
        placement = place(Workload(settings.hardware, shape, recipe, longest, teacher=teacher))
        world = World.join(placement, settings.hardware.timeout_seconds)
        if world.is_main and kind_of(data) != "answers" and not settings.train.selects_algorithm:
            log.info("The data has %s, so the objective is %s.", kind_of(data), recipe.objective)
        may_differ = world.broadcast(random_weights(model))  # before sharding replaces them
        self.engine = Engine(
            module,
            setup,
            self.total_steps,
            placement,
            world,
            optimizer=optimizer,
            folder=self._folder,
            reference_folder=self._folder and self._folder / "reference",
        )
        canonical = partial(_with_defaults, setup, kind_of(data), objective)
        self._origin = Origin(self._facts(data, objective, loss), may_differ, canonical)
        self.history = History()

    @property
    def leads(self) -> bool:
        """True in the main process, which alone should print and write."""
        return self.engine.world.is_main

    def train(self, resume: str | Path | None = None) -> RunSummary:
        """Train to the end. The model is left with its best weights, in evaluation mode."""
        engine, folder = self.engine, self._folder
        with ExitStack() as held:
            if self.leads:
                folder = folder or Path(held.enter_context(TemporaryDirectory(prefix="fournee-")))
                held.enter_context(run_lock(folder))
            engine.references.fill(self.total_steps)
            callbacks = [ProgressLogger(), *self._callbacks]
            run = Run(engine, engine.world.broadcast(folder), self._origin, callbacks)
            try:
                return run.complete(resume=Path(resume) if resume else None)
            finally:
                self.history = run.state.history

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
        self.engine.world.barrier()

    def _facts(self, data: Data, objective: Algorithm | None, loss: Any) -> Facts:
        """What decides the weights. The settings count as they do in the pipeline's identity."""
        engine, settings = self.engine, self.engine.setup.settings
        train = settings.train.model_copy(update={"objective": None} if objective else {})
        facts = train.identity("train") | {
            "validation": settings.validation.identity("train"),
            "the data": data.digest if isinstance(data, TokenStore) else len(data),
            "the objective's class": objective and type(objective).__qualname__,
            WEIGHTS: engine.start.base,
            TRAINED_WEIGHTS: engine.start.trained,
            CODE: _code_digest(train, objective, loss),
        }
        if self._folder and (teacher := train.teacher_model):
            facts[TEACHER] = engine.world.broadcast(self.leads and teacher_version(teacher))
        return facts


def _with_defaults(setup: Setup, data_has: str, own: Algorithm | None, facts: Facts) -> Facts:
    """So that a default is the same whether it was written or not."""
    given = {key: value for key, value in facts.items() if key in TrainSettings.model_fields}
    others = {key: value for key, value in facts.items() if key not in given}
    train = TrainSettings.model_validate(
        given | ({"objective": setup.recipe.objective} if own else {})
    )
    return others | settle(train, None, setup.examples.mean_size, data_has, own).identity("train")


def _code_digest(train: TrainSettings, objective: Algorithm | None, loss: Any) -> str | None:
    """A named file or module with its imports. Of the program's own objective or loss, its text."""
    names = [name for name in (train.objective or "", *train.rewards) if source_of(name)]
    code = [code_digest(name) for name in names]
    if (own := type(objective) if objective else loss) and not _is_lambda(own):
        with suppress(OSError, TypeError):  # not everything that can be called has a source
            code.append(inspect.getsource(own))
    return digest_of(code, 12) if code else None


def _is_lambda(function: Any) -> bool:
    """Its source would be its whole line."""
    return getattr(function, "__name__", "") == "<lambda>"


def _with_loss(model: nn.Module, setup: Setup, loss: Any, collate: Any) -> ModelWithLoss:
    neftune = setup.recipe.neftune
    if loss is not None:
        if neftune or not setup.algorithm.is_cross_entropy:
            what = "neftune" if neftune else "objective"
            raise UserError(f"{what} is for language models trained with no loss function.")
        return CustomModelWithLoss(model, loss, collate)
    if collate or isinstance(setup.examples, Items) or not hasattr(model, "config"):
        raise UserError(
            "Pass loss=, a function of the model and a batch. Only a transformers causal model "
            "with data from load_tokens needs none."
        )
    return LanguageModelWithLoss(model, setup.algorithm, neftune)


def _refuse_what_cannot_apply(settings: RunSettings, validates: bool) -> None:
    for key in ("slurm", "accelerate_config", "rendezvous"):
        if getattr(settings.hardware, key):
            raise UserError(
                f"hardware.{key} is for the pipeline. Launch this program with torchrun."
            )
    if settings.train.after:
        raise UserError("after is for the pipeline: see `fournee extend`.")
    for key in ("replay", "best_by"):
        if getattr(settings.train, key):
            raise UserError(f"{key} needs a workspace's data. Set train.{key} in params.yaml.")
    if settings.train.schedule == "plateau" and not validates:
        raise UserError("schedule='plateau' watches the validation loss: pass validation_data.")
