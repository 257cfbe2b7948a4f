"""The export stage: make the files that other engines serve, and test each in its engine."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from transformers import GenerationConfig

from fournee.training.data.tokens.tokenizer import load_tokenizer
from fournee.training.disk.digests import file_digest
from fournee.training.disk.files import write_atomically
from fournee.training.display.units import number, size
from fournee.training.evaluation.generation.results import Generations
from fournee.training.sampling.sampler import temperature_for

from ...training.data.store import TokenStore
from ...training.exporting.checks import Trial
from ...training.exporting.exporter import Exporter, Source
from ...training.exporting.formats import exporters
from ...training.exporting.modelfile import modelfile
from ...training.exporting.reference import Reference, good_answers, own_answers
from ...training.exporting.results import CHECKS, MODELFILE, Exports
from ...training.models.export import save
from ...training.models.loading import open_model
from ..evaluation.generation_tests import generation_suite
from ..evaluation.results import export_digest
from ..launch.dispatch import launch_on_one_device
from ..preflight.shipping import is_adapter, source_of
from ..workspace.job import Job

log = logging.getLogger(__name__)


def run(job: Job) -> None:
    if job.settings.export.variants:
        launch_on_one_device(job, "export", _export)  # an engine takes a GPU if it can
    else:
        _export(job)


def _export(job: Job) -> None:
    layout = job.layout
    layout.export.mkdir(parents=True, exist_ok=True)
    source = source_of(job, layout.model, load_tokenizer(layout.model))
    exports = Exports(export=export_digest(layout))
    if chosen := exporters(job.settings.export):
        exports = _make_and_test(job, source, chosen, exports)
    names = [file.name for file in exports.files]
    if exports.gguf:
        names += _write_modelfile(job, source, f"./{exports.gguf[0].name}")
    elif not is_adapter(layout.model):
        _write_modelfile(job, source, "../model")  # for this workspace, so it is not published
    sha256 = {name: file_digest(layout.export / name) for name in names}
    exports.model_copy(update={"sha256": sha256}).write(layout.export / CHECKS)


def _make_and_test(job: Job, source: Source, chosen: list[Exporter], exports: Exports) -> Exports:
    with _trial(job, source) as trial:
        files = [
            trial.run(exporter, variant, file)
            for exporter in chosen
            for variant, file in exporter.write(trial.source, job.layout.export).items()
        ]
    reference = trial.reference
    for file in files:
        log.info(
            "%s: %s, held-out loss %s (the model's: %s), %d of %d tests pass",
            *(file.name, size(file.size), number(file.loss), number(reference.loss)),
            *(file.passed, len(trial.suite.cases)),
        )
    measured = {"loss": reference.loss, "tokens": len(reference.losses), "files": files}
    return exports.model_copy(update=measured)


@contextmanager
def _trial(job: Job, source: Source) -> Iterator[Trial]:
    """What the files must match. An adapter is merged for as long as the trial lasts."""
    layout, tokenizer = job.layout, load_tokenizer(job.layout.tokenizer)
    suite, generations = generation_suite(job, tokenizer), Generations.read(layout.generations)
    stores = (TokenStore(layout.tokens / split) for split in ("test", "validation", "train"))
    samples = good_answers(stores) or own_answers(suite, generations)
    model = open_model(layout.model, "cpu")
    reference = Reference.of(model, tokenizer, samples, job.settings.export.tokens)
    stopped = [
        any(check.name == "stops" and check.passed for check in test.tuned.checks)
        for test in generations.tests
    ]
    with TemporaryDirectory(prefix=".merged-", dir=layout.export) as merged:
        if is_adapter(layout.model):
            save(model, source.tokenizer, Path(merged))
            source = replace(source, folder=Path(merged))
        del model
        gc.collect()  # the converter and the server need the memory
        yield Trial(source, suite, reference, stopped)


def _write_modelfile(job: Job, source: Source, weights: str) -> list[str]:
    """Returns its name, if the model can have one."""
    declared = np.atleast_1d(GenerationConfig.from_pretrained(source.folder).eos_token_id or [])
    ids = dict.fromkeys([source.tokenizer.eos_token_id, *declared.tolist()])
    stops = [stop for stop in source.tokenizer.convert_ids_to_tokens(list(ids)) if stop]
    temperature = temperature_for(source.kind, job.settings.generate.temperature)
    if text := modelfile(weights, source, stops, temperature):
        write_atomically(job.layout.export / MODELFILE, text)
    return [MODELFILE] if text else []
