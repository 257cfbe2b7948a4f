"""`fournee evaluate --data`: the experiment as it is, with a new file as its test split."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ...training.data.shapes.advice import listed
from ...training.data.shapes.fields import find_column
from ...training.data.splits.download import gather_rows
from ...training.data.splits.rows import ENTRY, INDEX, ROWS, SKIPPED, SUMMARY, read_summary
from ...training.data.summary import SPLITS, RowsSummary, reasons
from ...training.data.tokens.tokenizer import load_tokenizer
from ...training.data.tokens.tokenizing import tokenize_split
from ...training.errors import UserError
from ...training.evaluation.results.metrics import Metrics
from ...training.evaluation.results.mistakes import write_mistakes
from ...training.images.store import open_images
from ...training.prediction.inputs import first_columns
from ...training.prediction.prompts import PromptBuilder, prompt_formats
from ...training.settings.data import Columns, DataSettings, Reading, Source
from ..evaluation.cached_models import cached_export
from ..evaluation.held_out import answers_beside_base, scored
from ..evaluation.results import export_digest
from ..workspace.job import Job
from ..workspace.layout import Layout
from .new_data import FILE_SETTINGS, data_settings, require_data, require_model

log = logging.getLogger(__name__)

_SETTABLE = (*(key for key in Reading.model_fields if key != "source"), "on_bad_row", "deduplicate")


@dataclass(frozen=True)
class _Redirected(Layout):
    """Three folders lie elsewhere. The model and the experiment's own results do not move."""

    rows: Path = Path()  # pyright: ignore[reportIncompatibleVariableOverride]
    tokens: Path = Path()  # pyright: ignore[reportIncompatibleVariableOverride]
    outputs: Path = Path()  # pyright: ignore[reportIncompatibleVariableOverride]


@contextmanager
def with_test_rows(
    job: Job, file: str, overrides: Sequence[str] = (), max_rows: int | None = None
) -> Iterator[Job]:
    """Baselines and the search for near copies still use the rows that were trained on."""
    layout = job.layout
    require_data(job)
    with TemporaryDirectory(dir=layout.state) as scratch:
        new, rows, tokens = (Path(scratch, name) for name in ("new", "rows", "tokens"))
        summary = _download(job, data_settings(file, overrides, _SETTABLE), new)
        _join_rows(layout.rows, new, rows)
        open_images(layout.rows)
        tokens.mkdir()
        for entry in layout.tokens.iterdir():
            if entry.name != "test":
                (tokens / entry.name).symlink_to(entry.absolute())
        tokenizer, count = load_tokenizer(layout.tokenizer), summary.rows["train"]
        store = tokenize_split(rows, "test", tokenizer, job.settings.data, tokens / "test")
        if (kept := int(store.rows.max(initial=-1)) + 1) < count:
            why = "do not fit data.max_length or the chat template"
            if not kept:
                raise UserError(f"The rows of {file} {why}. Shorten them.")
            log.warning("%s of %s rows %s, and are left out.", count - kept, count, why)
        folder = layout.outputs / "evaluations" / f"{Path(file).stem[:80]}-{summary.digest[:6]}"
        own = job.settings.evaluate
        changes = {
            "rows": max_rows or (own.rows if own.judge else count),  # a judge is paid by the row
            **{"benchmarks": [], "harness": [], "core": None},
        }
        yield replace(
            job,
            layout=_Redirected(**vars(layout), rows=rows, tokens=tokens, outputs=folder),
            settings=job.settings.model_copy(update={"evaluate": own.model_copy(update=changes)}),
        )


def evaluate_export(job: Job) -> Metrics:
    """For a job that `with_test_rows` gave: write its answers, metrics and mistakes."""
    require_model(job)
    layout, folder = job.layout, job.layout.outputs
    model = cached_export(job, load_tokenizer(layout.tokenizer))
    answers = scored(job, answers_beside_base(job, model), folder / "answers.json")
    metrics = answers.metrics().model_copy(update={"export": export_digest(layout)})
    metrics.write(folder / "metrics.json")
    write_mistakes(answers, folder / "mistakes.csv", read_summary(layout.rows).dialect)
    if metrics.classification and (unknown := metrics.classification.unknown):
        log.warning("No training row has the labels %s, so they count as wrong.", listed(unknown))
    return metrics


def _download(job: Job, given: dict[str, Any], folder: Path) -> RowsSummary:
    """All of the file's rows, as the train split of `folder`."""
    data, trained = job.settings.data, read_summary(job.layout.rows)
    inherited = {*Reading.model_fields, "on_bad_row", "deduplicate"} - {*FILE_SETTINGS, "limit"}
    first = dict(data) | dict(data.sources()[0][1])
    fields = {key: first[key] for key in inherited} | _trained_columns(job, given)
    if given.keys() & {"columns", "format"}:
        fields |= {"columns": Columns(), "format": None}
    folder.mkdir()
    summary = gather_rows(DataSettings(**fields | given, validation_size=0, test_size=0), folder)
    holds, expected = (
        "plain text" if one.kind == "text" else one.learn_from for one in (summary, trained)
    )
    if holds != expected and (holds, expected) != ("answers", "labels"):
        raise UserError(
            f"{given['source']} holds {holds}, and {job.layout.name} was trained on {expected}. "
            "Give rows like its training data. For rows without answers, use `fournee predict`."
        )
    if summary.has_images and not trained.has_images:
        raise UserError(f"{given['source']} has images, and {job.layout.name} was trained on none.")
    if summary.dropped:
        log.info("Left out (%s)", reasons(summary.dropped))
    return summary


def _trained_columns(job: Job, given: dict[str, Any]) -> dict[str, Any]:
    """What training worked out from its values, which a small file could not tell again."""
    trained = prompt_formats(job.layout.rows, job.settings.data)[0]
    if trained.options:
        return {"first_option": trained.first_option}
    if not trained.is_classification or not trained.answer or "columns" in given:
        return {}
    source = Source(**{key: value for key, value in given.items() if key in Reading.model_fields})
    builder = PromptBuilder([trained], Columns())
    names = first_columns(source, builder)
    text = (trained.locate(names, Columns()) or {}).get(trained.required["prompt"])
    label = find_column(names, trained.answer)
    image = trained.source.columns.image
    return {"columns": Columns(text=text, label=label, image=image)} if text and label else {}


def _join_rows(own: Path, new: Path, folder: Path) -> None:
    folder.mkdir()
    for name in (ROWS, SKIPPED):
        shutil.copyfile(own / name, folder / name)
    summary = read_summary(own).model_copy(update={"dialect": read_summary(new).dialect})
    summary.write(folder / SUMMARY)
    kept, added = (np.fromfile(rows / INDEX, ENTRY) for rows in (own, new))
    added["offset"] += np.uint64((folder / ROWS).stat().st_size)
    added["split"] = SPLITS.index("test")
    added["source"] = len(summary.sources)  # a training source's labels count as learnt
    np.concatenate([kept[kept["split"] != SPLITS.index("test")], added]).tofile(folder / INDEX)
    with (folder / ROWS).open("ab") as joined, (new / ROWS).open("rb") as rows:
        shutil.copyfileobj(rows, joined)
