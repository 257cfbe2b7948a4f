"""From typed settings and data to what an engine is built from.

`Trainer` makes these settings from keywords, and the pipeline takes them from params.yaml.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from ..algorithms.base import Algorithm
from ..algorithms.registry import load_algorithm
from ..batching.examples import Examples, Indexable, Preferences, Prompts, examples_of
from ..batching.order import count_steps
from ..batching.word_dropout import ChatsWithWordDropout
from ..data.store import TokenStore
from ..data.tokens.tokenizer import load_tokenizer
from ..errors import UserError
from ..recipe import Recipe, settle, validation_tokens
from ..settings.hardware import HardwareSettings
from ..settings.model import ModelSettings
from ..settings.train import CheckpointSettings, RepairSettings, TrainSettings, ValidationSettings

Data = TokenStore | Indexable | Examples


@dataclass(frozen=True)
class RunSettings:
    train: TrainSettings = field(default_factory=TrainSettings)
    validation: ValidationSettings = field(default_factory=ValidationSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    repair: RepairSettings = field(default_factory=RepairSettings)
    hardware: HardwareSettings = field(default_factory=HardwareSettings)
    model: ModelSettings | None = None  # None for a model that a program built


@dataclass(frozen=True)
class Setup:
    """What a run trains on, and how. It depends on neither the model's weights nor the devices."""

    settings: RunSettings
    recipe: Recipe  # `settings.train`, with every default filled in
    algorithm: Algorithm
    examples: Examples
    held_out: Examples | None
    is_classifier: bool = False  # then accuracy chooses the best step

    @classmethod
    def of(
        cls,
        settings: RunSettings,
        data: Data,
        validation_data: Data | None = None,
        algorithm: Algorithm | None = None,
        labels: int = 0,
    ) -> Self:
        """`algorithm` is a program's own instance, and `labels` counts a classifier's."""
        train, data_has = settings.train, kind_of(data)
        algorithm = load_algorithm(train, data_has, algorithm)
        examples = _examples(data, algorithm, train.seed)
        has_images = getattr(data, "has_images", False)
        if settings.model and settings.model.train_tower and not has_images:
            raise UserError(
                "model.train_tower is set, and no training row has an image. Remove it."
            )
        if not len(examples):
            raise UserError("There is nothing to train on: the training data is empty.")
        held_out = None if validation_data is None else _examples(validation_data, algorithm)
        facts = examples.mean_size, data_has, algorithm, len(examples), labels, has_images
        recipe = settle(train, settings.model, *facts)
        is_classifier = bool(labels) and algorithm.is_cross_entropy
        if recipe.word_dropout:
            if not (is_classifier and isinstance(data, TokenStore)) or has_images:
                raise UserError(
                    "train.word_dropout is for a classifier of texts, and this run is not one. "
                    "Remove it."
                )
            examples = ChatsWithWordDropout(data, _tokenizer(data), recipe.word_dropout, train.seed)
        return cls(settings, recipe, algorithm.configure(recipe), examples, held_out, is_classifier)

    def with_recipe(self, **changes: Any) -> Self:
        return replace(self, recipe=self.recipe.model_copy(update=changes))

    @cached_property
    def tokenizer(self) -> Any:
        """The one that is stored with the data."""
        examples: Any = self.examples
        return _tokenizer(examples.store)

    def count_steps(self, parameters: int) -> int:
        sizes = self.examples.sizes
        return count_steps(self.recipe, len(sizes), max(1, int(sizes.sum())), parameters)

    def validation_tokens(self, total_steps: int) -> int:
        mean_size = self.examples.mean_size
        return validation_tokens(self.settings.validation, self.recipe, total_steps, mean_size)


def kind_of(data: Data) -> str:
    return data.learn_from if isinstance(data, TokenStore) else "answers"


def _tokenizer(store: TokenStore) -> Any:
    return load_tokenizer(store.folder.parent / "tokenizer")


def _examples(data: Data, algorithm: Algorithm, seed: int | None = None) -> Examples:
    """The data as the algorithm takes it."""
    if isinstance(data, Examples):
        return data
    if isinstance(data, TokenStore):
        if data.has_images and (algorithm.samples_answers or algorithm.needs_reference):
            raise UserError(
                "The rows have images, and this objective cannot take them yet. Remove "
                "train.objective, train.rewards and train.teacher to learn the rows' answers."
            )
        if algorithm.samples_answers:
            return Prompts(data, algorithm.train.sampling.max_new_tokens)
        if data.learn_from == "prompts":
            raise UserError(
                "The data was read as prompts, which need train.rewards or train.teacher. To learn "
                "its answers, remove data.learn_from."
            )
        if algorithm.learns_from in ("pairs", "labels"):
            return Preferences(data, algorithm.learns_from)
    return examples_of(data, seed)
