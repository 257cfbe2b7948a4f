"""Format a plan as text."""

import math
import textwrap
from collections.abc import Iterator

from ..display.units import duration, money, size
from ..records import Method
from .plan import Footprint, Plan


def describe(plan: Plan, spent: str = "") -> str:
    lines = [] if plan.measured else ["An estimate on paper: nothing was run or measured."]
    if not plan.fits:
        nothing = ["No single change is enough: take a smaller model, or more and larger cards."]
        lines += _bullets("It does not fit in memory. Make one change", plan.remedies or nothing)
    lines += [""] if lines else []
    lines += [f"{label:<10}{value}" for label, value in _rows(plan)]
    lines += [f"{'Spent':<10}{spent}"] if spent else []
    lines += _bullets("Warnings", plan.warnings)
    lines += _bullets("Assumptions", plan.assumptions)
    return "\n".join(lines)


def comparison_table(plans: dict[str, Plan]) -> list[list[str]]:
    """A row for each GPU: those that fit first, then the cheapest, then the fastest."""

    def rank(card: str) -> tuple[bool, float, float]:
        return (
            not plans[card].fits,
            plans[card].total_dollars or math.inf,
            plans[card].total_seconds,
        )

    def cells(plan: Plan) -> list[str]:
        if not plan.fits:
            return ["does not fit", "", "", "", ""]
        cost = money(plan.total_dollars) if plan.dollars else "no price"
        how = (size(plan.peak_memory_bytes), plan.method.placement.strategy)
        return [duration(plan.total_seconds), cost, f"{plan.steps:,}", *how]

    rows = ([card, *cells(plans[card])] for card in sorted(plans, key=rank))
    return [["Card", "Time", "Cost", "Steps", "Memory", "Strategy"], *rows]


def summary_line(plan: Plan) -> str:
    """One line, for a run that is about to start."""
    quickest, slowest = plan.seconds_range
    cost = f", {money(plan.total_dollars)}" if plan.dollars else ""
    return (
        f"Forecast: {_count(plan.steps, 'step')} in {duration(plan.seconds)} ({duration(quickest)} "
        f"to {duration(slowest)}), {size(plan.peak_memory_bytes)} of memory, "
        f"{size(plan.disk_bytes)} of disk. Still to pay, with the later stages: "
        f"{duration(plan.total_seconds)}{cost}."
    )


def _rows(plan: Plan) -> list[tuple[str, str]]:
    passes = "" if plan.passes is None else f", {plan.passes:,.2f} passes"
    mfu = "" if plan.mfu is None else f", {plan.mfu:.0%} MFU"
    host = plan.host_memory_bytes
    quickest, slowest = plan.seconds_range
    soonest, latest = plan.total_seconds_range
    least, most = (plan.dollars * seconds / plan.seconds for seconds in (soonest, latest))
    to_pay = f"{duration(plan.total_seconds)} ({duration(soonest)} to {duration(latest)})"
    cost = f"{money(plan.total_dollars)} ({money(least)} to {money(most)})"
    return [
        ("Length", f"{plan.steps:,} steps{passes}, {plan.tokens:,} tokens"),
        *_recipe_rows(plan),
        ("Strategy", _strategy(plan.method)),
        ("", plan.method.placement.reason),
        ("Kernel", f"{plan.method.attention}{', compiled' * plan.method.compiled}"),
        ("Speed", f"{plan.tokens_per_second:,.0f} tokens/s{mfu}"),
        ("Training", f"{duration(plan.seconds)} ({duration(quickest)} to {duration(slowest)})"),
        ("", f"{duration(plan.training_seconds)} in steps"),
        ("", f"{duration(plan.validation_seconds)} in {_count(plan.validations, 'validation')}"),
        ("", f"{duration(plan.saving_seconds)} in {_count(plan.saves, 'save')}"),
        ("", f"{duration(plan.overhead_seconds)} to start, to log and to export"),
        ("Memory", f"{size(plan.peak_memory_bytes)} at the peak, on each device"),
        *([("", f"{size(host)} on the host")] if host else []),
        ("Disk", f"{size(plan.disk_bytes)} at the peak, for the checkpoints and the export"),
        *(
            ("" if n else "By stage", f"{stage}: {_footprint(footprint)}")
            for n, (stage, footprint) in enumerate(plan.footprints.items())
        ),
        ("To pay", to_pay if plan.total_seconds else "nothing: every stage is done"),
        *(("", f"{duration(seconds)} {stage}") for stage, seconds in plan.stages.items()),
        ("Cost", cost if plan.dollars else "set cost.per_hour to see it"),
    ]


def _recipe_rows(plan: Plan) -> Iterator[tuple[str, str]]:
    method, seconds = plan.method, plan.lr_search_seconds
    if not (method.batch_size and plan.lr_reason):  # an earlier release made the plan
        return
    yield "Batch", f"{_count(method.batch_size, 'sample')} a step"
    if method.replay:
        yield "", f"{method.replay:.0%} of them replay the base's own answers against drift"
    if method.word_dropout and (plan.passes or 0) > 1:
        yield "", f"word dropout of {method.word_dropout:.0%} after the first pass"
    yield "LR", f"{method.lr:g}, {plan.lr_reason}"
    if trials := sorted(plan.lr_trials, key=lambda trial: trial.lr):
        yield "", "validation loss " + ", ".join(f"{t.loss:.4g} at {t.lr:g}" for t in trials)
    if seconds:
        cost = f", {money(plan.dollars * seconds / plan.seconds)}" if plan.dollars else ""
        yield "", f"{duration(seconds)}{cost} for the search, in the dry run"


def _footprint(footprint: Footprint) -> str:
    host, disk = size(footprint.host_memory_bytes), size(footprint.disk_bytes)
    return f"{host} of host memory, {disk} of disk"


def _strategy(method: Method) -> str:
    placement = method.placement
    machines = f" in {placement.nodes} machines" if placement.nodes > 1 else ""
    return (
        f"{placement.strategy} on {placement.devices} x {placement.device_name}{machines}, "
        f"{method.precision}, {'packed' if method.fast_path else 'padded'} micro-batches of "
        f"{method.micro_batch_tokens:,} tokens"
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _bullets(title: str, items: list[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(
        100, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
    )
    return [f"\n{title}:", *map(wrapper.fill, items)] if items else []
