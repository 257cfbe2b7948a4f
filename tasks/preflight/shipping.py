"""What would stop a later stage, found before training is paid for."""

import os
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from fournee.training.data.store import TokenStore
from fournee.training.data.tokens.tokenizer import load_tokenizer, prompt_ids
from fournee.training.errors import TransientError
from fournee.training.exporting.exporter import Source
from fournee.training.exporting.formats import exporters
from fournee.training.models.configs import config_of
from fournee.training.publishing.access import check_license

from ..workspace.job import Job
from .later_stages import refuse_overlong_inputs
from .publishable import refuse_unpublishable

_QUESTION = "What's in 12 crème brûlées?\n\n1. Eggs,  2. sugar (40%)"


def refuse_unshippable(job: Job) -> None:
    """Training asks too, since a change to these settings does not repeat the dry run."""
    if "RANK" in os.environ:  # a compute node may have no network; its launcher has checked
        return
    refuse_unpublishable(job)
    refuse_overlong_inputs(job)
    with suppress(TransientError):  # no reason to hold up training: the push asks again
        check_license(job.settings.push)
    for exporter in exporters(job.settings.export):
        tokenizer = load_tokenizer(job.layout.tokenizer)
        config = config_of(job.settings.model, len(tokenizer), job.settings.data.max_length)
        config.architectures = [cast(type, MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]).__name__]
        text = config.get_text_config()
        text.vocab_size = max(text.vocab_size, len(tokenizer))
        with TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            source = source_of(job, Path(folder), tokenizer)
            ids = prompt_ids(tokenizer, _QUESTION, job.settings.data, source.kind)
            exporter.refuse_unfit(source, _QUESTION, ids)


def source_of(job: Job, folder: Path, tokenizer: Any) -> Source:
    kind = TokenStore(job.layout.tokens / "test").kind
    prompt = prompt_ids(load_tokenizer(job.layout.tokenizer), "a", job.settings.data, kind)
    return Source.of(folder, tokenizer, kind, prompt)


def is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").exists()
