"""Preflight checks of export and publishing, before training is paid for."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from ...training.data.tokens.tokenizer import load_tokenizer
from ...training.errors import TransientError, UserError
from ...training.evaluation.generation.suite import GenerationSuite
from ...training.exporting.exporter import ExportSource
from ...training.exporting.folder import complete_template
from ...training.exporting.formats import exporters
from ...training.exporting.ollama.checks import refuse_unfit_modelfile
from ...training.exporting.ollama.go_template import NoModelfile
from ...training.exporting.ollama.server import has_ollama
from ...training.models.classes import model_class
from ...training.models.configs import config_of
from ...training.publishing.access import check_license
from ..evaluation.generation_tests import generation_suite
from ..evaluation.serving import export_source, modelfile_of, refuse_exporting_images
from ..workspace.job import Job
from .later_stages import refuse_overlong_inputs
from .publishable import refuse_unpublishable

log = logging.getLogger(__name__)


def refuse_unshippable(job: Job) -> None:
    """The train stage calls this too, as a change to these settings does not repeat the dry run."""
    if "RANK" in os.environ:  # a compute node may have no network; its launcher has checked
        return
    refuse_unpublishable(job)
    refuse_overlong_inputs(job)
    with suppress(TransientError):  # no reason to hold up training: the push asks again
        check_license(job.settings.push)
    if exporters(job.settings.export):
        refuse_exporting_images(job)
        _refuse_unservable(job)


def _refuse_unservable(job: Job) -> None:
    trained, served = (load_tokenizer(job.layout.tokenizer) for _ in range(2))
    config = config_of(job.settings.model, len(trained), job.settings.data.max_length)
    config.architectures = [model_class(config).__name__]
    text = config.get_text_config()
    text.vocab_size = max(text.vocab_size, len(trained))
    with TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        source = export_source(job, Path(folder), served, trained)
        if source.kind == "chat":
            complete_template(served)
        for exporter in exporters(job.settings.export):
            exporter.refuse_unfit(source)
        if job.settings.export.modelfile is not False:
            _check_modelfile(job, source, generation_suite(job, trained))


def _check_modelfile(job: Job, source: ExportSource, suite: GenerationSuite) -> None:
    try:
        modelfile = modelfile_of(job, source, suite)
    except NoModelfile as reason:
        if job.settings.export.modelfile:
            raise UserError(
                f"No Modelfile can be written, because {reason}. Remove export.modelfile to get "
                "the GGUF files alone."
            ) from None
        log.warning("There will be no Modelfile for Ollama, because %s.", reason)
        return
    if source.kind == "chat" and has_ollama():
        refuse_unfit_modelfile(modelfile, source)
