"""`fournee plan --gpu`: from params.yaml to a plan on paper. It changes nothing on the way."""

import gc
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...training.data.row import Row
from ...training.disk.files import expand_home
from ...training.errors import FourneeError, UserError
from ...training.network import hub
from ...training.planning.data_size import DataSize
from ...training.planning.paper import Rental, plan_on_paper
from ...training.planning.plan import Plan
from ...training.settings.data import LARGEST_DEFAULT_VOCABULARY, DataSettings, StatedSize
from ...training.settings.experiment import Experiment
from ..config.ancestry import check_ancestry
from ..config.params import Params

log = logging.getLogger(__name__)


def paper_plans(
    root: Path, name: str, overrides: Sequence[str], rentals: Sequence[Rental]
) -> list[Plan]:
    params = Params.read(root)
    settings = params.load(name, overrides)
    if settings.model.experiment:
        check_ancestry(params, settings.model.experiment)
    origin = settings  # an export that may not exist yet has the dimensions of its first ancestor
    while origin.model.experiment:
        origin = params.load(origin.model.experiment)

    start, train = origin.model, settings.train
    found = {"name": _resolved_name(start.name, start.revision), "lora": settings.model.lora}
    model = start.model_copy(update=found)
    train = train.model_copy(
        update={"teacher": _resolved_name(train.teacher, train.teacher_revision)}
    )
    with _gc_disabled():
        from ...training.models.shape import shape_of, teacher_shape

        shape = shape_of(model, _vocabulary(origin), settings.data.max_length)
        teacher = teacher_shape(train)
    data = _data_size(settings, origin)
    return [plan_on_paper(settings, shape, data, rental, teacher) for rental in rentals]


def _resolved_name(name: str | None, revision: str | None) -> str | None:
    """A folder with `~` expanded, or a Hub id that exists."""
    if not name:
        return name
    if Path(folder := expand_home(name)).is_dir():
        return folder
    hub.pin(name, revision, "model")  # fails at once; transformers would retry
    return name


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """Garbage collection is a third of the time that torch takes to import."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _vocabulary(settings: Experiment) -> int | None:
    """None leaves it to the model's config."""
    tokenizer, model = settings.tokenizer, settings.model
    if tokenizer.is_trained(model.name):
        return tokenizer.vocab_size or LARGEST_DEFAULT_VOCABULARY
    return None if model.name else len(_tokenizer(settings) or ())


def _tokenizer(settings: Experiment) -> Any | None:
    from ...training.data.tokens.tokenizer import load_tokenizer

    if settings.tokenizer.is_trained(settings.model.name):
        return None
    owner = settings.tokenizer if settings.tokenizer.name else settings.model
    return load_tokenizer(owner.name or "", owner.revision)


def _sampled_size(data: DataSettings, origin: Experiment) -> DataSize:
    """A model may be only a config. Then characters are counted, unless the size is stated."""
    from ...training.data.tokens.tokenizer import context_of
    from ...training.planning.data_sample import sampled_size

    model = origin.model
    try:
        tokenizer = _tokenizer(origin)
    except UserError as error:
        if data.size:
            raise
        log.warning("Tokens are estimated from characters: %s", error)
        tokenizer = None
    known = model.name and not origin.tokenizer.is_trained(model.name)
    context = context_of(tokenizer, model.name, model.revision) if known else None
    return sampled_size(data, tokenizer, context, _has_narrow_form)


def _has_narrow_form(rows: list[Row]) -> bool:
    from ...training.evaluation.held_out.answer_form import SAMPLED_ROWS, answer_form
    from ...training.evaluation.held_out.examples import example_of

    spread = rows[:: 1 + len(rows) // SAMPLED_ROWS]
    return bool(answer_form(list(filter(None, map(example_of, spread)))))


def _data_size(settings: Experiment, origin: Experiment) -> DataSize | None:
    """Local files take precedence over a stated size, which may be a preset's."""
    data = settings.data
    is_local = all(source.place == "local" for _, source in data.sources())
    if is_local or data.size is None:
        try:
            return _sampled_size(data, origin)
        except FourneeError as error:
            log.warning("The data is not sampled: %s", error)
    return _stated_size(data.size, settings, origin) if data.size else None


def _stated_size(stated: StatedSize, settings: Experiment, origin: Experiment) -> DataSize:
    """Answers that cannot be read are taken to be an assistant's, whose replay costs more."""
    data, rows, length = settings.data, stated.rows, stated.tokens_per_row
    description = f"The data has {rows:,} rows of {length:,.0f} tokens, as data.size states."
    is_text = settings.model.from_scratch or bool(data.columns.text) or isinstance(data.format, str)
    if not is_text:
        data = data.with_max_length(max(data.max_length, math.ceil(length)))
    return replace(
        DataSize.of_rows(data, rows, length, is_text, description),
        max_length=data.max_length,
        trains_an_assistant=not (is_text or data.classification) and _can_chat(origin),
    )


def _can_chat(settings: Experiment) -> bool:
    try:
        return bool(getattr(_tokenizer(settings), "chat_template", None))
    except UserError:  # a model may be only a config
        return False
