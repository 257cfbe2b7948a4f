"""The pipeline's engine, for use from Python."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock
from safetensors.torch import save_model
from torch import Tensor, nn

from .callbacks import Callback
from .data.store import TokenStore
from .engine.assembly import Engine, RunSettings
from .engine.examples import Indexable, examples_of
from .engine.language import LanguageObjective
from .engine.ledger import Ledger
from .engine.loop import Run
from .engine.objective import CustomObjective, Objective
from .engine.observers import Narrator, named_callback
from .engine.optimizers import OptimizerChoice
from .errors import UserError
from .models.export import save
from .models.shape import ModelShape
from .parallel.world import World
from .planning.placement import place
from .recipe import count_steps, settle
from .records import History, RunSummary
from .settings.hardware import HardwareSettings
from .settings.keywords import section_of
from .settings.train import CheckpointSettings, RepairSettings, TrainSettings, ValidationSettings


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
        data: TokenStore | Indexable,
        validation_data: TokenStore | Indexable | None = None,
        *,
        loss: Callable[[Any, Any], Tensor] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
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
        if checkpoint and not folder:
            raise UserError("checkpoint settings need a place to save: pass folder too.")
        asked = section_of(TrainSettings, train)
        examples = examples_of(data, asked.seed)
        settings = RunSettings(
            settle(asked, None, float(examples.sizes.mean()) if len(examples) else 1.0),
            section_of(ValidationSettings, validation),
            section_of(CheckpointSettings, checkpoint if folder else {"every": "never"}),
            section_of(RepairSettings, repair),
            section_of(HardwareSettings, hardware),
        )
        _refuse_what_cannot_apply(settings, validation_data is not None)
        objective = _objective(model, data, loss, collate, asked.neftune)
        shape = ModelShape.of(model) if loss is None else ModelShape.of_any(model)
        placement = place(
            settings.hardware, shape, settings.recipe, int(examples.sizes.max(initial=1))
        )
        world = World.join(placement, settings.hardware.timeout_seconds)

        self._folder = Path(folder) if folder else None
        held_out = None if validation_data is None else examples_of(validation_data)
        self._engine = Engine(
            objective,
            examples,
            held_out,
            settings,
            placement,
            world,
            optimizer=optimizer,
            folder=self._folder,
        )
        tokens = int(examples.sizes.sum())
        self._steps = count_steps(settings.recipe, len(examples), tokens, shape.parameters)
        self._callbacks = [named_callback(c) if isinstance(c, str) else c for c in callbacks]
        self._origin = asked.identity("train") | {
            "validation": settings.validation.identity("train"),
            "the data": data.digest if isinstance(data, TokenStore) else len(data),
        }
        self.history = History()

    @property
    def leads(self) -> bool:
        """True in the one process that should print and write."""
        return self._engine.world.leads

    def train(self, resume: str | Path | None = None) -> RunSummary:
        """Train to the end. The model is left with its best weights, in evaluation mode."""
        engine = self._engine
        with ExitStack() as held:
            folder = self._folder
            if self.leads:
                folder = folder or Path(held.enter_context(TemporaryDirectory(prefix="fournee-")))
                folder.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(folder / ".lock"))
            callbacks = [Narrator(), *self._callbacks]
            ledger = Ledger(engine, engine.world.follow(folder), self._origin, callbacks)
            run = Run(engine, ledger, self._steps)
            try:
                run.train(resume=Path(resume) if resume else None)
            finally:
                self.history = run.state.history
            summary = run.summary(ledger.restore_best(), run.state.seconds)
        engine.objective.eval().zero_grad()
        return summary

    def save(self, folder: str | Path, tokenizer: Any = None) -> None:
        """Write the whole model, also when it is sharded. Every process must call this."""
        if (model := self._engine.whole_model()) is not None:
            if tokenizer is not None:
                save(model, tokenizer, folder)
            elif hasattr(model, "save_pretrained"):
                model.save_pretrained(folder)
            else:
                Path(folder).mkdir(parents=True, exist_ok=True)
                save_model(model, str(Path(folder, "model.safetensors")))
        self._engine.world.follow()


def _objective(model: nn.Module, data: Any, loss: Any, collate: Any, neftune: float) -> Objective:
    if loss is not None:
        if neftune:
            raise UserError("neftune is for language models trained with no loss function.")
        return CustomObjective(model, loss, collate)
    if collate or not (isinstance(data, TokenStore) and hasattr(model, "config")):
        raise UserError(
            "Pass loss=, a function of the model and a batch. Only a transformers causal model "
            "with data from load_tokens needs none."
        )
    return LanguageObjective(model, neftune)


def _refuse_what_cannot_apply(settings: RunSettings, validates: bool) -> None:
    for key in ("slurm", "accelerate_config", "rendezvous"):
        if getattr(settings.hardware, key):
            raise UserError(
                f"hardware.{key} is for the pipeline. Launch this program with torchrun."
            )
    if settings.recipe.schedule == "plateau" and not validates:
        raise UserError("schedule='plateau' watches the validation loss: pass validation_data.")
