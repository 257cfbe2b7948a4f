"""The download stage: read every source, keep its clean rows, and split them three ways."""

import logging
from functools import partial

from ...training.data.shapes.cleaning import refuse_too_many
from ...training.data.splits.classes import read_labels
from ...training.data.splits.download import gather_rows
from ...training.data.splits.rows import SKIPPED, read_summary
from ...training.data.splits.tool_results import lacks_tool_results
from ...training.data.summary import columns_named, reasons
from ..workspace.job import Job
from ..workspace.results.prepared_data import build_once

log = logging.getLogger(__name__)


def run(job: Job) -> None:
    layout = job.layout
    build_once(layout, "download", layout.rows, partial(gather_rows, job.settings.data))
    summary = read_summary(layout.rows)
    for source in summary.sources:
        log.info("%s holds %s.", source.source, source.shape)
    for source, columns in zip(summary.sources, summary.left_out, strict=False):
        if columns:
            fate = "Only for rewards" if summary.learn_from == "prompts" else "Left out"
            log.info("%s: %s of %s.", fate, columns_named(columns), source.source)
    log.info("Rows: %s", ", ".join(f"{count:,} {split}" for split, count in summary.rows.items()))
    if labels := read_labels(layout.rows, job.settings.data):
        log.info("The answers are %s labels, so this is a classifier.", f"{len(labels):,}")
    for shortage in summary.shortages:
        log.warning("%s", shortage)
    if lacks_tool_results(layout.rows):
        log.warning(
            "The training rows call tools, but none answers from a tool's result, so the model is "
            "likely to reply to a result with another call. If it should use results, continue "
            "about a quarter of these chats with a `tool` turn and the assistant's answer to it."
        )
    if summary.dropped:
        log.info("Left out (%s)", reasons(summary.dropped))
    if (skipped := layout.rows / SKIPPED).stat().st_size:
        bad, saved_in = summary.dropped["bad row"], str(skipped.relative_to(layout.root))
        refuse_too_many(bad, summary.records, job.settings.data, saved_in)
        log.warning("Bad rows are left out (%s), and saved with their reasons in %s", bad, saved_in)
