"""Which of several runs is best, if the noise lets anyone tell."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..evaluation.results.answers import Answers, ModelResults, against
from ..evaluation.results.conclusion import in_words
from ..evaluation.results.intervals import Comparison
from ..evaluation.results.metrics import label
from .past_run import PastRun

LOSS, BITS = "Held-out loss", "Bits per byte"


@dataclass(frozen=True)
class Ranking:
    winner: str | None
    explanation: str


def between(ours: ModelResults, theirs: ModelResults) -> dict[str, Comparison]:
    """By label, all that both were scored on with the same rows. What says most comes first."""
    tasks = against(ours.all_tasks, theirs.all_tasks)
    found = {label(name): change for name, change in tasks.items()}
    losses = {LOSS: ours.loss_against(theirs), BITS: ours.loss_against(theirs, in_bits=True)}
    found |= {name: change for name, change in losses.items() if change}
    return found | against(ours.benchmarks, theirs.benchmarks)


def rank_runs(runs: Sequence[PastRun]) -> Ranking:
    """A winner is better than each of the others, beyond the interval."""
    if missing := [run.name for run in runs if not run.answers]:
        return Ranking(None, f"No winner: `fournee run {missing[0]}` has yet to evaluate it.")
    findings = {run.name: run.answers.tuned for run in runs if run.answers}
    tables = {
        name: {other: between(ours, theirs) for other, theirs in findings.items() if other != name}
        for name, ours in findings.items()
    }
    everything = [table for row in tables.values() for table in row.values()]
    shared = [what for what in everything[0] if all(what in table for table in everything)]
    if not shared:
        return Ranking(None, "No winner: these runs were not scored on the same held-out rows.")
    what = shared[0]
    leads = {name: {o: table[what] for o, table in row.items()} for name, row in tables.items()}
    leader = max(leads, key=lambda name: min(change.gain for change in leads[name].values()))
    rival = min(leads[leader], key=lambda other: leads[leader][other].least_gain)
    closest = leads[leader][rival]
    said = in_words(what, closest, rival)
    if closest.outcome == "better":
        return Ranking(leader, f"{leader} is best. {said}")
    return Ranking(None, f"No winner: {leader} and {rival} cannot be told apart. {said}")


def not_beaten(leader: Answers | None, others: Mapping[str, Answers | None]) -> list[str]:
    """The others that are not worse beyond the interval, at what the leader was trained for."""

    def is_beaten(other: Answers | None) -> bool:
        if not (leader and other):
            return False
        found = between(leader.tuned, other.tuned)
        by_loss = found.get(LOSS) or found.get(BITS)
        change = by_loss if leader.learnt_answers else next(iter(found.values()), None)
        return change is not None and change.outcome == "better"

    return [name for name, other in others.items() if not is_beaten(other)]
