"""The evaluate stage: is the trained model better than its base, and how far has it moved?"""

import logging
import re
from pathlib import Path

from ...training.checkpoints.folder import list_checkpoints
from ...training.data.splits.rows import read_summary
from ...training.data.tokens.tokenizer import load_tokenizer
from ...training.display.units import number
from ...training.errors import UserError
from ...training.evaluation.results.answers import Answers
from ...training.evaluation.results.conclusion import conclude, drift_limit, forgets
from ...training.evaluation.results.metrics import BASELINE_NAMES, Metrics, label
from ...training.evaluation.results.mistakes import write_mistakes, write_suspects
from ...training.records import RunSummary
from ..evaluation.cached_models import cached, cached_export
from ..evaluation.classification import with_suspects
from ..evaluation.held_out import answers_beside_base, scored
from ..evaluation.results import export_digest
from ..launch.dispatch import launch_on_one_device
from ..launch.rank import is_launched_rank
from ..runs.past_runs import run_folder
from ..runs.training import model_at
from ..workspace.inputs.contents import Contents
from ..workspace.job import Job

log = logging.getLogger(__name__)


def run(job: Job) -> None:
    layout = job.layout
    launch_on_one_device(job, "evaluate", _answer)
    if is_launched_rank():  # scoring needs no device, and a judge needs the network
        return
    answers = scored(job, Answers.read(layout.answers), layout.answers)
    dialect = read_summary(layout.rows).dialect
    write_mistakes(answers, layout.mistakes, dialect)
    write_suspects(answers, layout.suspects, dialect)
    metrics = answers.metrics()
    metrics.model_copy(update={"export": export_digest(layout)}).write(layout.metrics)
    _log_results(job, metrics)
    if answers.classifier and (suspects := answers.classifier.suspects):
        saved_in = layout.suspects.relative_to(layout.root)
        log.info("Rows whose label may be wrong: %s. See %s", f"{len(suspects):,}", saved_in)


def evaluate_checkpoint(job: Job, checkpoint: Path) -> Metrics:
    """Evaluate a checkpoint outside the pipeline, where no gate reads the result."""
    layout, results = job.layout, job.layout.outputs / "evaluations"
    folder = layout.state / "answers" / Contents(layout.root).digest(str(checkpoint))
    tokenizer = load_tokenizer(layout.tokenizer)
    model = cached(job, checkpoint.name, lambda: model_at(job, checkpoint), tokenizer, folder)
    answers = answers_beside_base(job, model)
    model.unload()
    metrics = scored(job, answers, results / "answers" / f"{checkpoint.name}.json").metrics()
    metrics.write(results / f"{checkpoint.name}.json")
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


def _answer(job: Job) -> None:
    model = cached_export(job, load_tokenizer(job.layout.tokenizer))
    with_suspects(job, answers_beside_base(job, model), model).write(job.layout.answers)
    model.unload()


def _log_results(job: Job, metrics: Metrics) -> None:
    for what, base, tuned in metrics.side_by_side():
        log.info("%s: %s (base model: %s)", what, number(tuned), number(base))
    for name, task in metrics.tasks.items():
        for baseline, score in task.baselines.items():
            log.info("%s of %s: %s", label(name), BASELINE_NAMES[baseline], number(score))
    if found := metrics.classification:
        log.info("Macro F1 over %s labels: %s", len(found.per_label), number(found.macro_f1))
    elif metrics.chosen_metric:
        log.info(
            "evaluate.metrics names none, so %s was chosen to suit the data.", metrics.chosen_metric
        )
    if conclusion := conclude(metrics, job.settings):
        log.info("%s", conclusion)
    parameters = RunSummary.read(job.layout.summary).method.parameters
    limit = drift_limit(job.settings, parameters, metrics.answer_form)
    if forgets(metrics, limit):
        log.warning(
            "Drift is %s, above %g: the model answers general prompts very differently from its "
            "base. `fournee doctor %s` has the remedy.",
            *(number(metrics.drift), limit, job.layout.name),
        )
    elif metrics.drift is not None:
        log.info("Drift from the base on general prompts: %s", number(metrics.drift))
