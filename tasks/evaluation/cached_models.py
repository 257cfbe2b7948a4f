"""The models that an experiment compares, each with the folder that keeps its results."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ...training.data.splits.rows import some_images
from ...training.data.store import TokenStore
from ...training.data.tokens.tokenizer import fit_tokenizer, load_tokenizer, prompt_ids
from ...training.disk.digests import digest_of
from ...training.errors import UserError
from ...training.evaluation.cached_model import CachedModel
from ...training.models.loading import is_adapter
from ...training.network import hub
from ...training.settings.model import ModelSettings
from ..workspace.inputs.contents import Contents
from ..workspace.job import Job
from .models import (
    base_model,
    base_runs_in_four_bits,
    exported_model,
    is_on_gpu,
    model_in,
    other_model,
    runs_in_four_bits,
)
from .results import export_digest


def cached_base(job: Job, tokenizer: Any) -> CachedModel:
    """Experiments that start from the same weights share its results."""
    settings, contents = job.settings, Contents(job.layout.root)
    model = settings.model.model_dump(mode="json", exclude={"lora"}, exclude_defaults=True)
    if settings.model.name and not settings.model.revision:
        model["name"] = contents.digest(settings.model.name)
    if settings.model.from_scratch:
        model |= {"seed": settings.train.seed, "max_length": settings.data.max_length}
    if base_runs_in_four_bits(job):
        model["bits"] = 4
    identity = digest_of([model, contents.digest(str(job.layout.tokenizer))])
    load = partial(base_model, job, tokenizer)
    return cached(job, "Base model", load, tokenizer, job.layout.shared_answers / identity)


def cached_export(job: Job, tokenizer: Any) -> CachedModel:
    folder = job.layout.state / "answers" / export_digest(job.layout)
    if runs_in_four_bits(job, job.layout.model):
        folder /= "4-bit"
    load = partial(exported_model, job, job.layout.model)
    return cached(job, "Trained model", load, tokenizer, folder)


def cached_other(job: Job, name: str) -> CachedModel:
    """Any model, in a folder or on the Hub, with its own tokenizer and template."""
    is_folder = Path(name).is_dir()
    if not is_folder and (
        Path(name).exists() or name.startswith((".", "/")) or name.count("/") > 1
    ):
        raise UserError(f"--model: {name} is not a folder. Name a model's folder, or a Hub id.")
    revision = None if is_folder else hub.pin(name, None, "model")
    tokenizer = load_tokenizer(name, revision)
    own = {"separator": None} | ({"template": None} if tokenizer.chat_template else {})
    kind = TokenStore(job.layout.tokens / "test").kind
    fit_tokenizer(
        tokenizer,
        job.settings.data.model_copy(update=own),
        kind,
        images=some_images(job.layout.rows),
    )

    def load() -> Any:
        if is_adapter(Path(name)):
            return model_in(job, Path(name))
        return other_model(job, ModelSettings(name=name, revision=revision), tokenizer)

    identity = digest_of([revision or Contents(job.layout.root).digest(name), tokenizer.eos_token])
    return cached(job, name, load, tokenizer, job.layout.shared_answers / identity)


def cached(
    job: Job, label: str, load: Callable[[], Any], tokenizer: Any, folder: Path
) -> CachedModel:
    """A GPU computes in another precision, so its results are kept apart from a CPU's."""
    own = folder / ("gpu" if is_on_gpu(job) else "cpu")
    return CachedModel(label, load, tokenizer, encoder(job, tokenizer), own)


def encoder(job: Job, tokenizer: Any) -> Callable[..., list[int]]:
    kind = TokenStore(job.layout.tokens / "test").kind
    return partial(prompt_ids, tokenizer, settings=job.settings.data, kind=kind)
