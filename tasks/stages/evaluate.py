"""The evaluate stage: held-out loss and benchmarks, for the trained model and for its base."""

import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...training.checkpoints.folder import list_checkpoints
from ...training.data.store import TokenStore
from ...training.data.tokenizer import load_tokenizer
from ...training.errors import UserError
from ...training.evaluation.measures import measure
from ...training.evaluation.metrics import Measures, Metrics
from ...training.evaluation.questions import read_benchmarks
from ...training.units import number
from ..runs.models import base_model, checkpoint_model, trained_model
from ..runs.past_runs import run_folder
from ..runs.results import export_digest
from ..workspace.job import Job

log = logging.getLogger(__name__)


def run(job: Job) -> None:
    metrics = _compare_with_base(job, lambda: trained_model(job))
    metrics.model_copy(update={"export": export_digest(job.layout)}).write(job.layout.metrics)
    for what, base, tuned in metrics.side_by_side():
        log.info("%s: %s (base model: %s)", what, number(tuned), number(base))


def evaluate_checkpoint(job: Job, checkpoint: Path) -> Metrics:
    """Evaluate a checkpoint outside the pipeline, where no gate reads the result."""
    metrics = _compare_with_base(job, lambda: checkpoint_model(job, checkpoint))
    metrics.write(job.layout.outputs / "evaluations" / f"{checkpoint.name}.json")
    return metrics


def choose_checkpoint(job: Job, named: str | None) -> Path:
    """A checkpoint by its path or its step, or else the run's newest."""
    if named and (Path(named) / "checkpoint.json").is_file():
        return Path(named).resolve()
    saved = {path.name: path for path in list_checkpoints(run_folder(job.layout))}
    wanted = re.sub(r"^(?=\d+$)", "step-", named or next(reversed(saved), ""))
    if wanted not in saved:
        missing = f"There is no checkpoint {named}. " if named else ""
        raise UserError(
            f"{missing}{job.layout.name} has {', '.join(saved) or 'no checkpoint yet'}."
        )
    return saved[wanted]


def _compare_with_base(job: Job, load_trained: Callable[[], Any]) -> Metrics:
    settings = job.settings.evaluate
    benchmarks = read_benchmarks(settings)
    tokenizer = load_tokenizer(job.layout.tokenizer)
    split = "test" if len(TokenStore(job.layout.tokens / "test")) else "validation"
    held_out = TokenStore(job.layout.tokens / split)
    if not len(held_out):
        log.warning("No data is held out, so no loss is measured. Set data.test_size.")

    def measured(which: str, model: Any) -> Measures:
        log.info("Evaluating the %s model", which)
        return measure(model, tokenizer, held_out, benchmarks, settings)

    # Neither model outlives its call, so only one is in memory at a time.
    trained = measured("trained", load_trained())
    base = measured("base", base_model(job, tokenizer))
    return Metrics.comparing(trained, base, split if len(held_out) else None)
