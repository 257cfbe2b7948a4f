"""The tokenize stage: from clean rows to the token stores that training memory-maps."""

import logging
from pathlib import Path
from typing import Any

from ...training.data.shapes.cleaning import refuse_too_many
from ...training.data.splits.rows import SKIPPED, SUMMARY, read_summary, some_images
from ...training.data.summary import DataSummary, reasons
from ...training.data.tokens.tokenizer import context_of, fit_tokenizer, load_tokenizer
from ...training.data.tokens.tokenizing import tokenize_rows
from ..workspace.job import Job
from ..workspace.layout import Layout
from ..workspace.results.prepared_data import build_once

log = logging.getLogger(__name__)


def run(job: Job) -> None:
    layout, settings = job.layout, job.settings

    def build(folder: Path) -> None:
        tokenizer, kind = _chosen_tokenizer(job), read_summary(layout.rows).kind
        special, images = settings.tokenizer.special_tokens, some_images(layout.rows)
        fit_tokenizer(tokenizer, settings.data, kind, special, images)
        model = settings.model
        context = context_of(tokenizer, model.name, model.revision) if model.name else None
        tokenize_rows(layout.rows, tokenizer, settings.data, folder, context)

    build_once(layout, "tokenize", layout.tokens, build)
    summary = DataSummary.read(layout.tokens / SUMMARY)
    saved_in = str((layout.tokens / SKIPPED).relative_to(layout.root))
    refuse_too_many(summary.dropped.get("bad row", 0), summary.records, settings.data, saved_in)
    _tell(summary, layout)


def _chosen_tokenizer(job: Job) -> Any:
    own, model = job.settings.tokenizer, job.settings.model
    if own.is_trained(model.name):
        return load_tokenizer(job.layout.trained_tokenizer)
    owner = own if own.name else model
    return load_tokenizer(owner.name or "", owner.revision)


def _tell(summary: DataSummary, layout: Layout) -> None:
    train = summary.splits["train"]
    log.info(
        "Training data: %s tokens, %.0f%% of them supervised",
        *(f"{train.tokens:,}", 100 * train.supervised / train.tokens),
    )
    for source in summary.sources:
        if source.repeats > 1:
            log.info(
                "For its weight, a pass shows each row of %s %.3g times.",
                *(source.source, source.repeats),
            )
    if summary.kind == "chat":
        log.info(
            "The longest sample has %s tokens, and data.max_length is %s.",
            *(f"{train.lengths.longest:,}", f"{summary.max_length:,}"),
        )
    if summary.truncated:
        log.warning(
            "Rows cut at %s tokens (data.max_length): %s",
            *(f"{summary.max_length:,}", f"{summary.truncated:,}"),
        )
    if (skipped := layout.tokens / SKIPPED).stat().st_size:
        saved_in = skipped.relative_to(layout.root)
        log.warning("Rows left out (%s). See %s", reasons(summary.dropped), saved_in)
    if summary.notes:
        log.warning("Rows adapted (%s)", reasons(summary.notes))
    for split, overlap in summary.overlap.items():
        if overlap.near_copies:
            log.info(
                "%s of the %s %s rows nearly copy a training row%s.",
                *(f"{overlap.near_copies:,}", f"{summary.splits[split].rows:,}", split),
                "'s prompt" * (summary.kind == "chat"),
            )
