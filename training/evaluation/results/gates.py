"""What a model must reach to be published. Each gate is one reason to hold it back."""

import math
import operator
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...display.units import number
from ...errors import did_you_mean
from ...settings.evaluation import GateSettings
from ..generation.results import Generations, Round
from .conclusion import beats_commonest, over_commonest
from .metrics import Metrics, label

_UNAIDED_LOSS = 0.03  # of accuracy, beside scoring the labels
_INVENTED_SHARE = 0.1


@dataclass(frozen=True)
class Gate:
    name: str
    passed: bool
    finding: str
    binds: bool = True
    """The user asked for it, so its failure fails the run even with nowhere to publish."""
    overruled: bool = False
    """The user turned it off. Its finding is still reported."""
    measured: bool = True

    @property
    def holds_back(self) -> bool:
        return not (self.passed or self.overruled)

    @property
    def sentence(self) -> str:
        return f"{self.finding[:1].upper()}{self.finding[1:]}".removesuffix(".") + "."


def check_gates(
    settings: GateSettings,
    metrics: Metrics,
    generations: Generations | None,
    drift_limit: float | None = None,
) -> list[Gate]:
    """`generations` is None for a run that has not come as far as its tests."""
    gates = []
    if metrics.loss is not None:
        finite = math.isfinite(metrics.loss)
        finding = f"held-out loss is {'finite' if finite else metrics.loss}"
        gates.append(Gate("finite_loss", finite, finding, binds=False))
    rounds = generations.rounds if generations else []
    if len(rounds) > 1:
        gates += _switched(_higher_reward(rounds), settings.beats_base)
    else:
        gates += _switched(_beats_base(metrics), settings.beats_base)
        gates += _switched(_beats_commonest(metrics), settings.beats_commonest)
        gates += _switched(_writes_labels(metrics), settings.writes_labels)
    if generations and settings.min_tests != 0:
        gates.append(_enough_tests(settings, generations))
    if settings.max_drift is None and drift_limit is not None and metrics.drift is not None:
        gate = _limit("max_drift", "drift on general prompts", metrics.drift, drift_limit)
        gates.append(replace(gate, binds=False))
    return [*gates, *_limits(settings, metrics)]


def tests_needed(settings: GateSettings, generations: Generations) -> int:
    # Nobody chose the held-out prompts, so one of them must not stop a sound model.
    usual = 0.5 if generations.held_out else 1.0
    share = usual if settings.min_tests is None else settings.min_tests
    return math.ceil(round(share * generations.total, 9))


def _switched(gate: Gate, switch: bool | None) -> list[Gate]:
    """A default gate as the user's true or false leaves it."""
    # Most runs have no commonest answer and no labels, and that is no fault of the model's.
    is_optional = switch is False or (switch is None and gate.name != "beats_base")
    if is_optional and not gate.measured:
        return []
    overruled = switch is False and not gate.passed
    return [replace(gate, binds=switch is True, overruled=overruled)]


def _unmeasured(name: str, finding: str, binds: bool = True) -> Gate:
    return Gate(name, False, finding, binds, measured=False)


def _beats_base(metrics: Metrics) -> Gate:
    """A lower loss does not excuse worse answers. One score may fall within its noise."""
    tasks = metrics.tasks
    fallen = {name: task for name, task in tasks.items() if task.outcome == "worse"}
    if fallen or (tasks and not metrics.learnt_answers):
        finding = "; ".join(
            f"held-out {label(name).replace('Preference', 'preference')} is {number(task.value)}, "
            f"and the base model's is {number(task.base)}"
            for name, task in (fallen or tasks).items()
        )
        passed = not fallen and any(task.gain >= 0 for task in tasks.values())
        return Gate("beats_base", passed, finding)
    if not metrics.learnt_answers:
        finding = "no held-out score was measured: set evaluate.metrics or evaluate.judge"
        return _unmeasured("beats_base", finding)
    loss, base = metrics.loss, metrics.base_loss
    if loss is None or base is None:
        return _unmeasured("beats_base", "no data was held out, so no loss was measured")
    finding = f"held-out loss is {number(loss)}; the base model's is {number(base)}"
    return Gate("beats_base", loss <= base, finding)


def _beats_commonest(metrics: Metrics) -> Gate:
    if not (changes := over_commonest(metrics)):
        return _unmeasured("beats_commonest", "no metric scored the data's commonest answer")
    finding = "; ".join(
        f"held-out {label(name)} is {number(change.value)}, and always giving the commonest "
        f"answer scores {number(change.base)}"
        for name, change in changes.items()
    )
    passed = beats_commonest(metrics)
    if not passed and any(change.gain > 0 for change in changes.values()):
        finding += ", a gap that may be chance"
    return Gate("beats_commonest", passed, finding)


def _writes_labels(metrics: Metrics) -> Gate:
    """A server scores no labels: it returns what the model writes. One odd row decides nothing."""
    if not (found := metrics.classification):
        return _unmeasured("writes_labels", "no held-out row was classified")
    unaided = found.unaided
    is_worse = unaided.outcome == "worse" and -unaided.gain > _UNAIDED_LOSS
    invents = found.invented > max(1, _INVENTED_SHARE * found.rows)
    finding = (
        f"writing unaided, as in a server, it has accuracy {number(unaided.value)} against "
        f"{number(unaided.base)} with its labels scored, and {found.invented:,} of "
        f"{found.rows:,} answers are no label"
    )
    return Gate("writes_labels", not (is_worse or invents), finding)


def _higher_reward(rounds: list[Round]) -> Gate:
    """A round holds out only the model's own answers, so its loss says little."""
    first, last = rounds[0].mean_reward, rounds[-1].mean_reward
    if first is None or last is None:
        return Gate("beats_base", False, "no sampled answer was valid")
    finding = f"mean reward is {number(last)}; it was {number(first)} before the rounds"
    return Gate("beats_base", last >= first, finding)


def _enough_tests(settings: GateSettings, generations: Generations) -> Gate:
    binds = settings.min_tests is not None
    if not generations.total:
        return _unmeasured("min_tests", "no generation test ran: set generate.tests", binds)
    needed = tests_needed(settings, generations)
    passed = generations.passed >= needed
    finding = f"{generations.passed} of {generations.total} generation tests pass; {needed} must"
    if not passed and (failures := failed_checks(generations)):
        finding += f" ({', '.join(f'{n} fail “{name}”' for name, n in failures.most_common())})"
    return Gate("min_tests", passed, finding, binds)


def failed_checks(generations: Generations) -> Counter[str]:
    """For each check, the tests in which the trained model fails it."""
    return Counter(
        name
        for test in generations.tests
        for name in dict.fromkeys(check.name for check in test.tuned.checks if not check.passed)
    )


def _limits(settings: GateSettings, metrics: Metrics) -> Iterator[Gate]:
    for name, what, value, limit in (
        ("max_loss", "held-out loss", metrics.loss, settings.max_loss),
        ("max_perplexity", "perplexity", metrics.perplexity, settings.max_perplexity),
        ("max_bits_per_byte", "bits per byte", metrics.bits_per_byte, settings.max_bits_per_byte),
        (
            "min_core",
            f"the {metrics.core_label.replace('Centred', 'centred')}",
            metrics.core,
            settings.min_core,
        ),
        ("max_drift", "drift on general prompts", metrics.drift, settings.max_drift),
    ):
        if limit is not None:
            yield _limit(name, what, value, limit)
    for key, limits in (("min_scores", settings.min_scores), ("max_scores", settings.max_scores)):
        for task, limit in limits.items():
            yield _score_limit(key, task, limit, metrics)
    changes = {"loss": metrics.loss_change} | metrics.score_changes | metrics.tasks
    for task, limit in settings.min_gains.items():
        change, name = changes.get(task), f"min_gains.{task.rpartition('/')[2]}"
        what = f"the least gain in {label(task)} that its 95% interval allows"
        gain = change.least_gain if change and change.has_interval else None
        yield _limit(name, what, gain, limit)


def _score_limit(key: str, task: str, limit: float, metrics: Metrics) -> Gate:
    name = f"{key}.{task.rpartition('/')[2]}"
    if task in metrics.tasks:
        return _limit(name, label(task), metrics.tasks[task].value, limit)
    if not (score := metrics.scores.get(task)):
        return _unmeasured(name, f"no such benchmark ran.{did_you_mean(task, metrics.scores)}")
    if fault := wrong_direction(key, task, score.higher_is_better):
        return Gate(name, False, fault, measured=False)
    return _limit(name, f"{task}'s {score.metric}", score.value, limit)


def wrong_direction(key: str, task: str, higher_is_better: bool) -> str | None:
    """A floor under a perplexity would pass the worst models, and stop the best."""
    right, better = ("min_scores", "higher") if higher_is_better else ("max_scores", "lower")
    if key == right:
        return None
    return f"gates.{key} names {task}, on which {better} is better: move it to gates.{right}"


def _limit(name: str, what: str, value: float | None, limit: float) -> Gate:
    if value is None:
        return _unmeasured(name, f"{what} was not measured")
    within, word = (operator.le, "most") if name.startswith("max") else (operator.ge, "least")
    finding = f"{what} is {number(value)}; it must be at {word} {limit:g}"
    return Gate(name, within(value, limit), finding)
