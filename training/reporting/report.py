"""A run's report: one page that needs nothing else."""

from collections.abc import Iterator
from importlib.metadata import version

from ..diagnosis.verdict import Verdict, as_specialist
from ..display.units import change, count, duration, money, percent, size
from ..evaluation.generation.results import GenerationOutcome
from ..evaluation.results.answers import Answers, EvalRow, Reply
from ..evaluation.results.conclusion import conclude, goes_by_length, tfidf_caveat
from ..evaluation.results.intervals import paired
from ..evaluation.results.metrics import label
from ..evaluation.results.mistakes import find_mistakes
from ..planning.plan import Plan
from ..records import Event, History, RunSummary
from ..settings.cost import CostSettings
from .curves import rounds_chart, training_charts
from .page import render, spelled
from .results import Results

_MAX_TESTS = 50
_MAX_EVENTS = 100
_EXAMPLES = 3  # at each end
_SHOWCASE_CHARACTERS = 400
# Other events quote an exception, which may name folders, buckets and the user's code.
_PUBLIC_EVENTS = ("non_finite", "out_of_memory", "paused", "resized", "resumed", "rollback")


def report_page(
    run: Results,
    verdict: Verdict,
    history: History,
    plan: Plan,
    answers: Answers,
    spent: dict[str, float],
) -> str:
    """`spent` has the seconds of each stage, over all its attempts."""
    tests = run.generations.tests
    if len(tests) > _MAX_TESTS:
        tests = sorted(tests, key=lambda test: test.tuned.passed)[:_MAX_TESTS]
    return render(
        "report.html.jinja",
        run=run,
        verdict=verdict,
        conclusion=conclude(run.metrics, run.settings),
        goes_by_length=goes_by_length(run.metrics),
        tfidf_caveat=tfidf_caveat(run.metrics),
        mistakes=find_mistakes(answers),
        as_specialist=as_specialist,
        plan=plan,
        answers=answers,
        examples=_examples(answers),
        tests_change=_tests_change(run.generations.tests),
        label=label,
        tests=tests,
        sampled_steps=[record for record in history.steps if record.answers],
        showcase=_showcase(run),
        events=[_public(event) for event in history.events[-_MAX_EVENTS:]],
        earlier_events=max(0, len(history.events) - _MAX_EVENTS),
        forecasts=list(_forecast_against_actual(plan, run.summary)),
        bill=_bill(plan, spent, run.settings.cost),
        charts=training_charts(history, run.recipe.algorithm.loss_shows_progress),
        reward_chart=rounds_chart(run.generations.rounds),
        settings={key: spelled(value) for key, value in run.chosen_settings().items()},
        version=version("fournee"),
    )


def _public(event: Event) -> Event:
    if event.kind in _PUBLIC_EVENTS:
        return event
    message = f"{event.kind.replace('_', ' ').capitalize()}. history.json has the message."
    return event.model_copy(update={"message": message})


def _examples(answers: Answers) -> list[tuple[EvalRow, Reply, float, Reply, float]]:
    """Rows with the base's and the trained model's reply and score: the worst and the best."""
    if answers.classifier or not (name := next(iter(answers.tuned.tasks), None)):
        return []
    base, tuned = answers.base, answers.tuned
    rows = [
        (row, before, base.tasks[name][row.key], after, tuned.tasks[name][row.key])
        for row, before, after in zip(answers.rows, base.replies, tuned.replies, strict=True)
        if row.key in tuned.tasks[name]
    ]
    rows.sort(key=lambda row: (row[4] - row[2], row[4]))
    return rows if len(rows) <= 2 * _EXAMPLES else rows[:_EXAMPLES] + rows[-_EXAMPLES:]


def _tests_change(tests: list[GenerationOutcome]) -> str:
    passes = [test.tuned.passed for test in tests], [test.base.passed for test in tests]
    return paired(*passes).interval if tests else "–"


def _showcase(run: Results) -> GenerationOutcome | None:
    """The first test that training has fixed, and that is short enough to take in at a glance."""
    for test in run.generations.tests:
        if run.metrics.answer_form and _differs_from_data(test):
            continue  # a wrong label or number passes the built-in checks too
        is_short = len(test.prompt + test.base.text + test.tuned.text) <= _SHOWCASE_CHARACTERS
        if is_short and test.tuned.passed and not (test.base.passed or test.seen_in_training):
            return test
    return None


def _differs_from_data(test: GenerationOutcome) -> bool:
    return test.reference is not None and test.tuned.text.strip() != test.reference.strip()


def _forecast_against_actual(plan: Plan, summary: RunSummary) -> Iterator[tuple[str, ...]]:
    for what, key, spell in (
        ("Time", "seconds", duration),
        ("Training", "training_seconds", duration),
        ("Validation", "validation_seconds", duration),
        ("Saving", "saving_seconds", duration),
        ("Peak memory", "peak_memory_bytes", size),
        ("Peak disk", "disk_bytes", size),
        ("Cost", "dollars", money),
        ("Tokens a second", "tokens_per_second", count),
        ("MFU", "mfu", percent),
    ):
        forecast, actual = getattr(plan, key), getattr(summary, key)
        if forecast is not None and actual is not None and (forecast or actual):
            yield what, spell(forecast), spell(actual), change(actual, forecast)


def _bill(plan: Plan, spent: dict[str, float], cost: CostSettings) -> list[tuple[str, ...]]:
    """For the stages that have both a forecast and an end."""
    ended = [stage for stage in plan.stages if stage in spent and stage not in ("report", "push")]
    if not ended:
        return []
    forecast, actual = (sum(seconds[stage] for stage in ended) for seconds in (plan.stages, spent))
    times = [(stage, plan.stages[stage], spent[stage]) for stage in ended]
    times.append(("Together", forecast, actual))
    rows = [(what, duration(a), duration(b), change(b, a)) for what, a, b in times]
    if cost.per_hour:
        costs = money(cost.dollars(forecast)), money(cost.dollars(actual))
        rows.append(("Cost", *costs, change(actual, forecast)))
    return rows
