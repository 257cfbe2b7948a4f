"""The tokenizer stage: train a BPE on the training split, for a model that has no tokenizer."""

import logging
from pathlib import Path

from ...training.data.tokens.bpe import train_bpe
from ...training.data.tokens.tokenizer import save_tokenizer
from ...training.disk.files import write_atomically
from ..workspace.job import Job
from ..workspace.results.prepared_data import build_once

log = logging.getLogger(__name__)


def run(job: Job) -> None:
    layout, settings = job.layout, job.settings.tokenizer
    if not settings.is_trained(job.settings.model.name):
        note = "This experiment trains no tokenizer. The one that it uses is in tokens/tokenizer.\n"
        write_atomically(layout.trained_tokenizer / "README.txt", note)  # DVC wants an output
        return

    def build(folder: Path) -> None:
        tokenizer = train_bpe(layout.rows, settings)
        save_tokenizer(tokenizer, folder)
        log.info("Trained a tokenizer of %s tokens.", f"{len(tokenizer):,}")

    build_once(layout, "tokenizer", layout.trained_tokenizer, build)
