"""Why a model missed a gate, and what to change. Such a run is never healthy."""

import math

from ..evaluation.results.gates import Gate, failed_checks
from .learning import lr_range_of, rounded
from .past_run import Diagnosis, PastRun

_OF_LEARNING = (
    *("beats_base", "beats_commonest", "writes_labels", "min_tests", "min_gains"),
    *("min_scores", "max_scores", "min_core", "max_loss", "max_perplexity", "max_bits_per_byte"),
)
_OF_FILES = ("export.", "min_tests.")
_AMPLE_STEPS, _AMPLE_PASSES = 500, 3
_STILL_FALLING = 0.05  # of the validation loss, over the second half of the run

_BY_CHECK = {
    "stops": ("do not stop", "Check that the data's answers end, and are not cut short."),
    "no loop": ("repeat themselves", "Look for answers in the data that repeat themselves."),
    "no leak": ("hold special tokens", "Check that the chat template is the model's own."),
    "not empty": ("are empty", "Check which tokens are learnt."),
}
_OF_OWN_TESTS = "fail your tests", "Read them in the report, and add rows that teach them."


def not_finite(run: PastRun) -> Diagnosis | None:
    """Training's own steps were finite, or `learning.not_finite` would have said so."""
    if not (missed := _missed(run, "finite_loss")):
        return None
    if run.method.precision == "fp16":
        remedy = "Use bf16, which has the range of fp32."
        command = run.command("train.precision", "bf16")
    else:
        rate = _lower_rate(run)
        remedy, command = f"Lower the rate to {rate}.", run.command("train.lr", rate)
    return Diagnosis(
        kind="not_finite",
        problem="The exported model's loss is not finite: its weights overflow",
        evidence=f"{_findings(missed)} {_training(run)}",
        remedy=remedy,
        command=command,
    )


def undertrained(run: PastRun) -> Diagnosis | None:
    """It has not learnt enough, training does it no harm, and there is room for more."""
    missed = _missed(run, *_OF_LEARNING)
    if not _more_training_mends_tests(run):
        missed = [gate for gate in missed if gate.name != "min_tests"]
    if not missed or _is_harmed(run):
        return None
    last, rate = run.history.steps[-1], run.train.lr
    higher = rounded(min(max(5 * rate, run.default_lr), lr_range_of(run)[1] / 2))
    if run.lr_was_chosen:  # it suits this model and data, so only more steps can help
        higher = rate
    is_short = last.step < _AMPLE_STEPS and last.passes < _AMPLE_PASSES
    if not (is_short or higher >= 5 * rate or _is_still_falling(run)):
        return None
    if higher >= 2 * rate:
        remedy, command = f"Raise the rate to {higher:g}.", run.command("train.lr", f"{higher:g}")
    else:
        steps = 3 * last.step
        remedy, command = f"Train for {steps:,} steps.", run.command("train.steps", steps)
    return Diagnosis(
        kind="undertrained",
        problem="The model is undertrained",
        evidence=f"{_findings(missed)} {_training(run)}",
        remedy=remedy,
        command=command,
    )


def broken_answers(run: PastRun) -> Diagnosis | None:
    """Answers that loop or never end also raise the loss and the drift, so they are named first."""
    is_built_in = _commonest_failure(run) in _BY_CHECK
    return failed_tests(run) if is_built_in and not _scores_fell(run) else None


def worse_than_base(run: PastRun) -> Diagnosis | None:
    if not (missed := _missed(run, "beats_base")):
        return None
    rate = _lower_rate(run)
    return Diagnosis(
        kind="worse_than_base",
        problem="Training made the model worse, so it is not undertrained",
        evidence=f"{_findings(missed)} {_training(run)}",
        remedy=f"Check with `fournee preview {run.name}` that the data teaches what the metric "
        f"rewards. If it does, lower the rate to {rate}.",
        command=run.command("train.lr", rate),
    )


def failed_tests(run: PastRun) -> Diagnosis | None:
    if not ((missed := _missed(run, "min_tests")) and (tests := run.generations)):
        return None
    problem, remedy = _BY_CHECK.get(_commonest_failure(run), _OF_OWN_TESTS)
    command = f"fournee preview {run.name}"
    if not run.algorithm.imitates_answers and tests.base_passed > tests.passed:
        rate = _lower_rate(run)
        remedy, command = f"Lower the rate to {rate}.", run.command("train.lr", rate)
    elif not run.algorithm.imitates_answers:
        remedy = "Fine-tune the base on good answers first, and start from that model."
    return Diagnosis(
        kind="failed_tests",
        problem=f"The model's answers {problem}, and it is not undertrained",
        evidence=f"{_findings(missed)} The base passes {tests.base_passed}.",
        remedy=remedy,
        command=command,
    )


def not_learnt(run: PastRun) -> Diagnosis | None:
    if not (missed := _missed(run, *_OF_LEARNING)):
        return None
    return Diagnosis(
        kind="not_learnt",
        problem="The model has not learnt the task, and is not undertrained",
        evidence=f"{_findings(missed)} {_training(run)}",
        remedy="Check that each prompt holds what its answer follows from. If it does, add rows "
        "or start from a larger model.",
        command=f"fournee preview {run.name}",
    )


def unfit_file(run: PastRun) -> Diagnosis | None:
    missed = [gate for gate in run.gates if gate.holds_back and gate.name.startswith(_OF_FILES)]
    if not missed:
        return None
    is_f16 = any(gate.name.endswith(".f16") for gate in missed)
    return Diagnosis(
        kind="unfit_file",
        problem="An exported file does not behave as the model does",
        evidence=_findings(missed),
        remedy="Publish the model without it." if is_f16 else "Export it without quantization.",
        command=run.command("export.gguf", "[]" if is_f16 else "[f16]"),
    )


def unmeasured(run: PastRun) -> Diagnosis | None:
    """The last resort, so it takes any gate that is left."""
    if not (missed := [gate for gate in run.gates if gate.holds_back]):
        return None
    return Diagnosis(
        kind="unmeasured",
        problem="Nothing shows that the model is fit to publish",
        evidence=_findings(missed),
        remedy="Give the gate what it lacks, or turn it off. Of the settings for that, only "
        "data.test_size trains the model again.",
        command=f"fournee run {run.name}",
    )


def _missed(run: PastRun, *names: str) -> list[Gate]:
    """Overruled gates too: a setting lets a model be published, and does not make it well."""
    return [
        gate
        for gate in run.gates
        if gate.measured and not (gate.passed or gate.name.startswith(_OF_FILES))
        if gate.name.partition(".")[0] in names
    ]


def _findings(gates: list[Gate]) -> str:
    return " ".join(gate.sentence for gate in gates)


def _lower_rate(run: PastRun) -> str:
    return f"{max(rounded(run.train.lr / 3), run.train.final_lr):g}"


def _more_training_mends_tests(run: PastRun) -> bool:
    """Not those that training itself has broken."""
    tests, teaches = run.generations, run.algorithm.imitates_answers
    return teaches and tests is not None and tests.passed >= tests.base_passed


def _commonest_failure(run: PastRun) -> str:
    failures = failed_checks(run.generations).most_common() if run.generations else []
    return failures[0][0] if failures else ""


def _scores_fell(run: PastRun) -> bool:
    tasks = run.metrics.tasks.values() if run.metrics else ()
    return any(task.outcome == "worse" for task in tasks)


def _is_harmed(run: PastRun) -> bool:
    if not (metrics := run.metrics):
        return False
    if _scores_fell(run):
        return True
    loss, base = metrics.loss, metrics.base_loss
    by_loss = metrics.learnt_answers and not run.learns_own_answers
    return by_loss and loss is not None and base is not None and not loss <= 1.01 * base


def _losses(run: PastRun) -> list[float]:
    losses = [record.loss for record in run.history.validations if math.isfinite(record.loss)]
    return [] if run.learns_own_answers else losses


def _is_still_falling(run: PastRun) -> bool:
    losses = _losses(run)
    return len(losses) > 2 and losses[-1] < (1 - _STILL_FALLING) * losses[len(losses) // 2]


def _training(run: PastRun) -> str:
    last, losses = run.history.steps[-1], _losses(run)
    said = (
        f"It had {last.step:,} steps ({last.passes:.1f} passes) at a peak rate of {run.train.lr:g}"
    )
    if len(losses) > 1:
        said += f", and the validation loss went from {losses[0]:.3f} to {losses[-1]:.3f}"
    return f"{said}."
