"""`fournee predict`: an experiment's export, applied to each row of a file."""

import logging
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING

from ...training.data.sources.locations import list_files
from ...training.data.splits.rows import read_summary
from ...training.data.store import TokenStore
from ...training.disk.csv_files import BOM
from ...training.disk.digests import digest_of
from ...training.disk.files import replacing
from ...training.display.progress import Progress
from ...training.display.terminal import printable
from ...training.errors import UserError
from ...training.prediction.inputs import InputTable, read_inputs
from ...training.prediction.output import Format, ResultSummary, lines
from ...training.prediction.prompts import PromptBuilder, prompt_formats
from ...training.settings.data import Source
from ...training.system.locks import file_lock
from ..workspace.job import Job
from .new_data import FILE_SETTINGS, data_settings, require_model

if TYPE_CHECKING:
    from ...training.prediction.predictor import Predictor

log = logging.getLogger(__name__)

# Rows that are saved together: the most that a kill loses, and enough to keep the device busy.
CHUNK_ROWS = {"cpu": 64, "cuda": 1024}
_MIN_NEW_TOKENS = 256
_FORMATS: dict[str, Format] = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}


def predict(
    job: Job,
    file: str,
    out: Path | None,
    overrides: Sequence[str] = (),
    max_new_tokens: int | None = None,
    temperature: float | None = None,
) -> None:
    """Write to `out`, or else to standard output. Bad input fails before the model is loaded."""
    require_model(job)
    given = data_settings(file, overrides, ("columns", "documents", "fetch_images", *FILE_SETTINGS))
    source = Source.model_validate({"documents": "line"} | given)
    file_format = _output_format(job, source, out)
    formats = prompt_formats(job.layout.rows, job.settings.data)
    trained = read_summary(job.layout.rows)
    builder = PromptBuilder(formats, source.columns, trained.has_images)
    with TemporaryFile(dir=job.layout.state) as spool:
        inputs = read_inputs(source, builder, spool)
        shows_delimiter = len(inputs.columns) > 1 or source.delimiter
        if trained.dialect == "excel-semicolon" and not shows_delimiter:
            inputs.dialect = trained.dialect
        with _predictor(job, inputs, max_new_tokens, temperature) as predictor:
            summary = ResultSummary()
            with Progress("Predicting", inputs.count) as progress:
                for row, result in predictor.predict(inputs, progress.advance):
                    summary.add(row, result)
            # The header depends on every row, so the saved chunks are read a second time.
            names = summary.column_names(inputs)
            _write(lines(predictor.predict(inputs), inputs, names, file_format), out)
    for default, name in names.items():
        if name != default:
            log.warning("The file has its own column %r, so the new one is %r.", default, name)
    if summary.errors:
        log.warning(
            "%s of %s rows have no complete prediction; see the column %r. The first is %s.",
            *(f"{summary.errors:,}", f"{inputs.count:,}", names["error"], summary.first_error),
        )


def _output_format(job: Job, source: Source, out: Path | None) -> Format:
    files = list_files(source)
    if out is None:
        return "csv" if re.search(r"\.([ct]sv|xlsx)\b", files[0].name, re.I) else "jsonl"
    if out.suffix.lower() not in _FORMATS or out.is_dir():
        raise UserError(f"--out {out}: name a file that ends in .csv or .jsonl.")
    if out.exists():
        for _, trained_on in job.settings.data.sources():
            with suppress(UserError):  # it may have been deleted since
                files += list_files(trained_on) if trained_on.place == "local" else []
        if any(not file.filesystem and out.samefile(file.path) for file in files):
            raise UserError(f"--out {out} would overwrite input data. Name another file.")
    if not os.access(next(filter(Path.exists, out.parents)), os.W_OK):
        raise UserError(f"--out {out}: its folder cannot be written to. Name another.")
    return _FORMATS[out.suffix.lower()]


@contextmanager
def _predictor(
    job: Job, inputs: InputTable, max_new_tokens: int | None, temperature: float | None
) -> Iterator["Predictor"]:
    """Holds a device. The saved chunks are deleted only if the block succeeds."""
    from ...training.data.tokens.tokenizer import load_tokenizer
    from ...training.prediction.predictor import Predictor
    from ..evaluation.cached_models import cached
    from ..evaluation.classification import labels_of, load_classifier
    from ..evaluation.models import exported_model
    from ..evaluation.results import export_digest
    from ..launch.gpu_locks import one_device

    layout, train = job.layout, TokenStore(job.layout.tokens / "train")
    if labels_of(job) and (max_new_tokens or temperature):
        raise UserError(
            f"{layout.name} is a classifier, which scores its labels and generates nothing. "
            "Remove --max-new-tokens and --temperature."
        )
    key = digest_of([export_digest(layout), inputs.digest, job.settings.data.system_prompt])
    folder = layout.state / "predictions" / key
    waiting = f"Waiting for another `fournee predict {layout.name}` to finish."
    with (
        file_lock(layout.lock("predict"), waiting),
        one_device(job.settings.hardware.device) as device,
    ):
        hardware = job.settings.hardware.model_copy(update={"device": device})
        job = replace(job, settings=job.settings.model_copy(update={"hardware": hardware}))
        if folder.exists():
            log.info("Resuming: the rows that were predicted before are not predicted again.")
        tokenizer = load_tokenizer(layout.model)
        yield Predictor(
            cached(job, layout.name, lambda: exported_model(job, layout.model), tokenizer, folder),
            train.kind,
            lambda model: load_classifier(job, model, tokenizer),
            max_new_tokens or _default_new_tokens(job, train),
            temperature or 0.0,
            CHUNK_ROWS[device.partition(":")[0]],
        )
        shutil.rmtree(folder)


def _default_new_tokens(job: Job, train: TokenStore) -> int:
    """Generous, since an answer that ends sooner costs no more."""
    if train.kind == "text":
        return _MIN_NEW_TOKENS
    longest = int(train.supervised.max(initial=0))
    if train.learn_from == "prompts":
        longest = max(longest, job.settings.train.sampling.max_new_tokens)
    return max(_MIN_NEW_TOKENS, 2 * longest, job.settings.evaluate.max_new_tokens or 0)


def _write(text: Iterable[str], out: Path | None) -> None:
    if out is None:
        if sys.stdout.isatty():
            text = (printable(line.rstrip("\r\n")) + "\n" for line in text if line != BOM)
        sys.stdout.buffer.writelines(line.encode("utf-8", "backslashreplace") for line in text)
        sys.stdout.buffer.flush()
        return
    with replacing(out) as temporary, temporary.open("wb") as file:
        file.writelines(line.encode("utf-8", "backslashreplace") for line in text)
