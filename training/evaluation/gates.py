"""Whether a model may be published. The push stage and the report share this one judgement."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..errors import did_you_mean
from ..generation.results import Generations, Round
from ..settings.evaluation import GateSettings
from ..units import number
from .metrics import Metrics, label


@dataclass(frozen=True)
class Gate:
    name: str
    passed: bool
    finding: str
    binds: bool = True
    """False for one that only advises, such as a default gate with nowhere to publish."""


@dataclass(frozen=True)
class Verdict:
    gates: list[Gate]

    @property
    def failed(self) -> list[Gate]:
        return [gate for gate in self.gates if not gate.passed]

    @property
    def blocking(self) -> list[Gate]:
        return [gate for gate in self.failed if gate.binds]

    def as_advice(self) -> "Verdict":
        return Verdict([replace(gate, binds=False) for gate in self.gates])


def check_gates(
    settings: GateSettings, metrics: Metrics, generations: Generations, publishing: bool
) -> Verdict:
    return Verdict(
        [*_default_gates(settings, metrics, generations, publishing), *_limits(settings, metrics)]
    )


def tests_needed(settings: GateSettings, generations: Generations) -> int:
    # Nobody chose the held-out prompts, so one of them must not stop a sound model.
    usual = 0.5 if generations.held_out else 1.0
    share = usual if settings.min_tests is None else settings.min_tests
    return math.ceil(round(share * generations.total, 9))


def _default_gates(
    settings: GateSettings, metrics: Metrics, generations: Generations, publishing: bool
) -> Iterator[Gate]:
    if metrics.loss is not None:
        finite = math.isfinite(metrics.loss)
        finding = f"held-out loss is {'finite' if finite else metrics.loss}"
        yield Gate("finite_loss", finite, finding, publishing)
    if settings.beats_base is not False:
        binds, rounds = publishing or settings.beats_base is True, generations.rounds
        if len(rounds) > 1:
            yield _higher_reward(rounds, binds)
        else:
            yield (_lower_loss if metrics.learnt_answers else _higher_scores)(metrics, binds)
    if settings.min_tests != 0:
        yield _enough_tests(settings, generations, publishing or settings.min_tests is not None)


def _lower_loss(metrics: Metrics, binds: bool) -> Gate:
    loss, base = metrics.loss, metrics.base_loss
    if loss is None or base is None:
        return Gate("beats_base", False, "no data was held out, so no loss was measured", binds)
    finding = f"held-out loss is {number(loss)}; the base model's is {number(base)}"
    return Gate("beats_base", loss <= base, finding, binds)


def _higher_scores(metrics: Metrics, binds: bool) -> Gate:
    """Of several scores, one may fall within its noise while another rises."""
    tasks = metrics.tasks
    if not tasks:
        finding = "no held-out score was measured: set evaluate.metrics or evaluate.judge"
        return Gate("beats_base", False, finding, binds)
    holds = any(task.gain >= 0 for task in tasks.values())
    falls = any(task.outcome == "worse" for task in tasks.values())
    finding = "; ".join(
        f"held-out {label(name).replace('Preference', 'preference')} is {number(task.value)}, and "
        f"the base model's is {number(task.base)}"
        for name, task in tasks.items()
    )
    return Gate("beats_base", holds and not falls, finding, binds)


def _higher_reward(rounds: list[Round], binds: bool) -> Gate:
    """A round holds out only the model's own answers, so its loss says little."""
    first, last = rounds[0].mean_reward, rounds[-1].mean_reward
    if first is None or last is None:
        return Gate("beats_base", False, "no sampled answer was valid", binds)
    finding = f"mean reward is {number(last)}; it was {number(first)} before the rounds"
    return Gate("beats_base", last >= first, finding, binds)


def _enough_tests(settings: GateSettings, generations: Generations, binds: bool) -> Gate:
    if not generations.total:
        return Gate("min_tests", False, "no generation test ran: set generate.tests", binds)
    needed = tests_needed(settings, generations)
    finding = f"{generations.passed} of {generations.total} generation tests pass; {needed} must"
    return Gate("min_tests", generations.passed >= needed, finding, binds)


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
        ("max_drift", "drift", metrics.drift, settings.max_drift),
    ):
        if limit is not None:
            yield _limit(name, what, value, limit)
    for task, limit in settings.min_scores.items():
        name = f"min_scores.{task}"
        if task in metrics.tasks:
            yield _limit(name, label(task), metrics.tasks[task].value, limit)
        elif score := metrics.scores.get(task):
            yield _limit(name, score.metric, score.value, limit)
        else:
            yield Gate(name, False, f"no such benchmark ran.{did_you_mean(task, metrics.scores)}")
    changes = {"loss": metrics.loss_change} | metrics.score_changes | metrics.tasks
    for task, limit in settings.min_gains.items():
        change = changes.get(task)
        what = f"the least gain in {label(task)} that its 95% interval allows"
        yield _limit(f"min_gains.{task}", what, change.least_gain if change else None, limit)


def _limit(name: str, what: str, value: float | None, limit: float) -> Gate:
    if value is None:
        return Gate(name, False, f"{what} was not measured")
    within, word = (operator.le, "most") if name.startswith("max") else (operator.ge, "least")
    return Gate(
        name, within(value, limit), f"{what} is {number(value)}; it must be at {word} {limit:g}"
    )
