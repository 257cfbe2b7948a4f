"""Diagnoses of preference training, whose faults a falling loss would hide."""

from .past_run import Diagnosis, PastRun

_COLLAPSE_SHARE = 0.5  # the chosen answers' log-probability has fallen by this share of its start
_MIN_COLLAPSE_NATS = 5


def wrong_reference(run: PastRun) -> Diagnosis | None:
    """Before any update the model equals its reference, which fixes the first loss."""
    first, expected = run.history.steps[0], run.algorithm.first_loss
    if expected is None or first.step != 1 or not abs(first.loss - expected) > 0.02:
        return None
    return Diagnosis(
        kind="wrong_reference",
        problem="The reference does not agree with the starting model",
        evidence=f"The first loss is {first.loss:.3f}, and must be {expected:.3f}. Rounding "
        f"in {run.method.precision} can set the two apart on long answers.",
        remedy="Train in fp32. If the first loss stays off, report it with `fournee selftest`.",
        command=run.command("train.precision", "fp32"),
    )


def collapsing_chosen(run: PastRun) -> Diagnosis | None:
    figures = [v.figures for v in run.history.validations if "chosen_log_prob" in v.figures]
    if len(figures) < 2:
        return None
    start, end = figures[0]["chosen_log_prob"], figures[-1]["chosen_log_prob"]
    if start - end < max(_COLLAPSE_SHARE * -start, _MIN_COLLAPSE_NATS):
        return None
    weight = 2 * (run.settings.train.sft_weight or 0.25)
    return Diagnosis(
        kind="collapsing_chosen",
        problem="The chosen answers become less likely too",
        evidence=f"On the validation data their log-probability fell from {start:.1f} to "
        f"{end:.1f}. The model may prefer them to the rejected ones, and yet write neither.",
        remedy="Also learn the chosen answers themselves.",
        command=run.command("train.sft_weight", weight),
    )


def length_shortcut(run: PastRun) -> Diagnosis | None:
    figures = run.history.validations[-1].figures if run.history.validations else {}
    if not {"prefers_shorter", "shorter_wins"} <= figures.keys():
        return None
    model, data = figures["prefers_shorter"], figures["shorter_wins"]
    if abs(model - 0.5) < 0.45 or abs(model - 0.5) <= abs(data - 0.5):
        return None
    if not (fairer := run.algorithm.length_bias_remedy):
        return None
    return Diagnosis(
        kind="length_shortcut",
        problem="The model ranks answers by their length",
        evidence=f"It prefers the shorter answer in {model:.0%} of the validation pairs, and the "
        f"data does in {data:.0%}.",
        remedy=f"Add pairs in which the {'longer' if model > 0.5 else 'shorter'} answer is the "
        f"better one, or set {fairer[0]} to {fairer[1]}.",
        command=run.command(*fairer),
    )
