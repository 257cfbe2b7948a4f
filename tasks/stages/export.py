"""The export stage: make the files that other engines serve, and test each in its engine."""

import gc
import logging
from typing import Any

import torch

from ...training.data.store import TokenStore
from ...training.data.tokens.tokenizer import load_tokenizer
from ...training.disk.digests import file_digest
from ...training.disk.files import write_atomically
from ...training.display.units import number, size
from ...training.evaluation.generation.results import Generations
from ...training.evaluation.generation.suite import GenerationSuite
from ...training.exporting.checks import FileChecker
from ...training.exporting.exporter import Exporter, ExportSource
from ...training.exporting.folder import folder_faults, merge_into, served_folder
from ...training.exporting.formats import exporters
from ...training.exporting.ollama.checks import check_modelfile
from ...training.exporting.ollama.go_template import NoModelfile
from ...training.exporting.ollama.server import has_ollama
from ...training.exporting.reference import ReferenceLoss, good_answers, own_answers
from ...training.exporting.results import CHECKS, MODELFILE, Exports
from ...training.models.classes import auto_class
from ...training.models.configs import config_of
from ...training.models.loading import is_adapter
from ...training.settings.model import ModelSettings
from ..evaluation.generation_tests import generation_suite
from ..evaluation.models import device_of, exported_model
from ..evaluation.results import export_digest
from ..evaluation.serving import (
    export_source,
    modelfile_of,
    refuse_exporting_images,
    replaced_files_of,
)
from ..launch.dispatch import launch_on_one_device
from ..workspace.job import Job

log = logging.getLogger(__name__)


def run(job: Job) -> None:
    refuse_exporting_images(job)
    if job.settings.export.variants:
        launch_on_one_device(job, "export", _export)  # an engine takes a GPU if it can
    else:
        _export(job)


def _export(job: Job) -> None:
    layout = job.layout
    layout.export.mkdir(parents=True, exist_ok=True)
    (layout.export / MODELFILE).unlink(missing_ok=True)
    trained = load_tokenizer(layout.tokenizer)
    replaced = replaced_files_of(job, trained)
    with served_folder(layout.model, replaced, layout.export) as folder:
        source = export_source(job, folder, load_tokenizer(folder), trained)
        found: dict[str, Any] = {"replaced": replaced, "faults": folder_faults(source)}
        found |= {"loader": _loader(job), "temperature": source.temperature}
        if chosen := exporters(job.settings.export):
            suite = generation_suite(job, trained)
            found |= _make_and_test(job, source, suite, chosen)
            if (gguf := Exports(**found).gguf) and job.settings.export.modelfile is not False:
                found |= _make_and_test_modelfile(job, source, suite, gguf[0].name)
    names = [*(file.name for file in found.get("files", [])), MODELFILE]
    sha256 = {n: file_digest(layout.export / n) for n in names if (layout.export / n).exists()}
    Exports(export=export_digest(layout), sha256=sha256, **found).write(layout.export / CHECKS)


def _loader(job: Job) -> str:
    folder = job.layout.model
    model = job.settings.model if is_adapter(folder) else ModelSettings(name=str(folder))
    return auto_class(config_of(model, None, None)).__name__


def _make_and_test(
    job: Job, source: ExportSource, suite: GenerationSuite, chosen: list[Exporter]
) -> dict[str, Any]:
    layout, generations = job.layout, Generations.read(job.layout.generations)
    stores = (TokenStore(layout.tokens / split) for split in ("test", "validation", "train"))
    samples = good_answers(stores) or own_answers(suite, generations)
    model = exported_model(job, layout.model)
    reference = ReferenceLoss.of(model, suite.tokenizer, samples, job.settings.export.tokens)
    del model
    gc.collect()
    merge_into(source.folder, job.settings.model.quantized, device_of(job))
    gc.collect()  # the converter and the server need the memory
    torch.cuda.empty_cache()
    stopped = [
        any(check.name == "stops" and check.passed for check in test.tuned.checks)
        for test in generations.tests
    ]
    checker = FileChecker(source, suite, reference, stopped)
    files = [
        checker.run(exporter, variant, file)
        for exporter in chosen
        for variant, file in exporter.write(source, layout.export).items()
    ]
    for file in files:
        log.info(
            "%s: %s, held-out loss %s (the model's: %s), %d of %d tests pass",
            *(file.name, size(file.size), number(file.loss), number(reference.loss)),
            *(file.passed, len(suite.cases)),
        )
    return {"loss": reference.loss, "tokens": len(reference.losses), "files": files}


def _make_and_test_modelfile(
    job: Job, source: ExportSource, suite: GenerationSuite, weights: str
) -> dict[str, Any]:
    try:
        modelfile = modelfile_of(job, source, suite)
    except NoModelfile as reason:
        log.warning("No Modelfile is written, because %s.", reason)
        return {"no_modelfile": str(reason)}
    write_atomically(file := job.layout.export / MODELFILE, modelfile.text(f"./{weights}"))
    if not has_ollama():
        log.info("Ollama is not installed, so the Modelfile was not run in it.")
        return {}
    checked = check_modelfile(file, source, suite)
    log.info("In Ollama, %d of %d tests pass", checked.passed, len(suite.cases))
    return {"modelfile": checked}
