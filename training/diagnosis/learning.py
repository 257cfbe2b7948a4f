"""Diagnoses of the loss: divergence, overfitting, forgetting and no progress."""

import math
from statistics import fmean
from textwrap import shorten

from ..planning.lr_search import is_untrained, typical_lr_range
from ..recipe import DEFAULT_REPLAY
from .curve import Curve
from .past_run import Diagnosis, PastRun

_MIN_STEPS = 10  # a shorter run may be flat with nothing wrong
_EXTREME_LR_FACTOR = 10  # an LR this far outside the typical range is a fault, whatever the loss
_MAX_REPLAY = 0.5


def not_finite(run: PastRun) -> Diagnosis | None:
    steps = run.history.steps
    bad = {s.step for s in steps if s.tokens and not math.isfinite(s.loss + s.grad_norm)}
    bad |= {event.step for event in run.history.events if event.kind == "non_finite"}
    fp16 = run.method.precision == "fp16"
    # fp16's scaler overflows on purpose now and then, to find its scale.
    if len(bad) <= (10 + len(steps) // 100 if fp16 else 0):
        return None
    bf16 = "Use bf16, which has the range of fp32.", run.command("train.precision", "bf16")
    remedy, command = bf16 if fp16 else _stabilize(run)
    return Diagnosis(
        kind="not_finite",
        problem="The loss is not finite" + ("" if fp16 else ": the learning rate is too high"),
        evidence=f"{len(bad)} step(s) gave NaN or infinity, from step {min(bad)} on, at a peak "
        f"rate of {run.train.lr:g}{' in fp16' if fp16 else ''}.",
        remedy=remedy,
        command=command,
    )


def unstable(run: PastRun) -> Diagnosis | None:
    evidence = _instability(run)
    if evidence is None:
        return None
    remedy, command = _stabilize(run)
    return Diagnosis(
        kind="rate_too_high",
        problem="The learning rate is too high",
        evidence=f"{evidence} The peak rate is {run.train.lr:g}; {_describe_lr_range(run)}.",
        remedy=remedy,
        command=command,
    )


def overfitting(run: PastRun) -> Diagnosis | None:
    validations = [record for record in run.history.validations if math.isfinite(record.loss)]
    if len(validations) < 2 or run.learns_own_answers:
        return None
    best, last = min(validations, key=lambda record: record.loss), validations[-1]
    curve = Curve.of(run.history)
    then, now = curve.around(best.step), curve.around(last.step)
    passes = run.history.steps[-1].passes
    if last.loss - best.loss < max(0.03, 0.03 * best.loss) or now >= then or passes <= 1:
        return None
    if best.step and run.train.export == "best" and run.stops_early_by_design:
        return None
    steps = best.step or max(1, validations[1].step // 2)
    exported = "the best" if run.train.export == "best" else "the last"
    return Diagnosis(
        kind="overfitting",
        problem="The model overfits: the validation loss rises",
        evidence=f"It was lowest at step {best.step} ({best.loss:.3f}) and is {last.loss:.3f} at "
        f"step {last.step}, while the training loss fell from {then:.3f} to {now:.3f}, over "
        f"{passes:.1f} passes. The export holds {exported} weights.",
        remedy=f"Make fewer passes: {steps} steps, with the rate annealed by then.",
        command=run.command("train.steps", steps),
    )


def forgetting(run: PastRun) -> Diagnosis | None:
    metrics = run.metrics
    gate = next((gate for gate in run.gates if gate.name == "max_drift" and gate.measured), None)
    if not (metrics and gate and gate.holds_back):
        return None
    evidence = gate.sentence
    if run.answers and run.answers.general:
        most = run.answers.general[0]
        base, tuned = (
            shorten(text or "", 100, placeholder="…") for text in (most.base, most.tuned)
        )
        evidence += f" To “{most.prompt}” the base says “{base}”, and this model “{tuned}”."
    replay = run.train.replay
    if (
        metrics.drift_kind == "chat"
        and "replay" in run.algorithm.train_keys
        and replay < _MAX_REPLAY
    ):
        share = min(_MAX_REPLAY, max(DEFAULT_REPLAY, 2 * replay))
        remedy = f"Make {share:.0%} of the samples the base's own answers to general prompts."
        command = run.command("train.replay", share)
    else:
        lr = max(rounded(run.train.lr / 3), run.train.final_lr)
        remedy, command = f"Lower the rate to {lr:g}.", run.command("train.lr", f"{lr:g}")
    return Diagnosis(
        kind="high_drift",
        problem="Drift is high: the model forgets how to answer general prompts",
        evidence=evidence,
        remedy=f"{remedy} If it is meant for this task alone, raise gates.max_drift.",
        command=command,
    )


def flat(run: PastRun) -> Diagnosis | None:
    curve, lr = Curve.of(run.history), run.train.lr
    if (
        len(curve.losses) < _MIN_STEPS
        or run.learns_own_answers
        or not run.algorithm.is_cross_entropy
    ):
        return None
    what, start, end, noise = _progress(run, curve)
    low, high = lr_range_of(run)
    untrained = is_untrained(run.settings.model, run.method.parameters)
    middle = rounded(math.sqrt(low * high))
    # A low LR has to show more of a gain than one that is known to work.
    expected = 0.05 if lr < (middle if untrained else low) else 0.01 if untrained else 0.003
    stalled = start - end + noise < expected * start
    if not stalled and lr > low / _EXTREME_LR_FACTOR:
        return None
    evidence = (
        f"The {what} loss went from {start:.3f} to {end:.3f} in {curve.steps[-1]} steps. "
        f"The peak rate is {lr:g}; {_describe_lr_range(run)}."
    )
    too_high = lr > high / 2 or (lr > low and end - noise > 1.01 * start)
    if run.train.optimizer == "muon" and not stalled:
        evidence += " The embeddings and the head have rates of their own, and did the learning."
    higher = max(3 * lr, middle, run.default_lr)
    better = max(rounded(lr / 10 if too_high else higher), run.train.final_lr)
    verdict = f"learning rate is too {'high' if too_high else 'low'}"
    return Diagnosis(
        kind="rate_too_high" if too_high else "rate_too_low",
        problem=f"The loss is flat: the {verdict}" if stalled else f"The {verdict}",
        evidence=evidence,
        remedy=f"{'Lower' if too_high else 'Raise'} the rate to {better:g}. If the loss stays "
        "flat, check the labels with `fournee preview`.",
        command=run.command("train.lr", f"{better:g}"),
    )


def _instability(run: PastRun) -> str | None:
    rollbacks = [event.step for event in run.history.events if event.kind == "rollback"]
    if rollbacks:
        return f"Training rolled back {len(rollbacks)} time(s), first at step {rollbacks[0]}."
    if not run.algorithm.loss_shows_progress:
        return None
    curve = Curve.of(run.history)
    if rise := curve.sustained_rise():
        return f"The loss climbed from {rise.low:.3g} to {rise.high:.3g} around step {rise.step}."
    spikes, high = curve.spikes(), lr_range_of(run)[1]
    lr = run.train.lr
    if len(spikes) >= (1 if lr > high else 3):
        worst = max(spikes, key=lambda spike: spike.high)
        return (
            f"The loss spiked {len(spikes)} time(s), most at step {worst.step}, from "
            f"{worst.low:.3g} to {worst.high:.3g}."
        )
    if lr >= _EXTREME_LR_FACTOR * high and curve.losses:
        return (
            f"The loss held, from {curve.start:.3g} to {curve.around(curve.steps[-1]):.3g}, but at "
            f"{lr / high:,.0f} times the highest usual rate."
        )
    return None


def _progress(run: PastRun, curve: Curve) -> tuple[str, float, float, float]:
    """The most informative loss: its name, its first and last values, and their gap's noise."""
    validations = run.history.validations
    if len(validations) > 1 and validations[0].step == 0:
        return "validation", validations[0].loss, validations[-1].loss, 0.0
    width = curve.window
    first, last = fmean(curve.losses[:width]), fmean(curve.losses[-width:])
    return "training", first, last, 2 * curve.noise * math.sqrt(2 / width)


def _stabilize(run: PastRun) -> tuple[str, str]:
    """The one change that is most likely to stabilize a run, and its command."""
    lr, high = run.train.lr, lr_range_of(run)[1]
    if lr <= high and not run.train.clip:
        return "Clip the gradient norm at 1.0.", run.command("train.clip", 1.0)
    if lr <= high and not run.train.warmup:
        return "Warm the rate up over 5% of the run.", run.command("train.warmup", 0.05)
    better = max(rounded(min(lr / 10, high / 3)), run.train.final_lr)
    return f"Lower the rate to {better:g}.", run.command("train.lr", f"{better:g}")


def lr_range_of(run: PastRun) -> tuple[float, float]:
    return typical_lr_range(run.train, run.settings.model, run.method.parameters)


def _describe_lr_range(run: PastRun) -> str:
    return "runs of this kind usually take {:g} to {:g}".format(*lr_range_of(run))


def rounded(lr: float) -> float:
    return float(f"{lr:.0e}")
