"""Line charts as inline SVG. The plot stretches to its container while the text keeps its size."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from markupsafe import Markup

from .page import render

Point = tuple[float, float]

_MAX_POINTS = 400  # about one for every two pixels


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]
    dots: bool = False
    """Mark each point."""
    line: bool = True


def line_chart(
    title: str,
    series: Sequence[Series],
    x_label: str = "step",
    *,
    log_x: bool = False,
    log_y: bool = False,
    from_zero: bool = False,
) -> Markup:
    """A figure for a page. Points that are not finite are left out; with none left, it is empty."""
    drawn = [(one, _thin(_drawable(one.points, log_x, log_y))) for one in series]
    everything = [point for _, points in drawn for point in points]
    if not everything:
        return Markup()
    across = _Axis.over([x for x, _ in everything], log_x, padded=False)
    up = _Axis.over(
        [y for _, y in everything] + [0.0] * (from_zero and not log_y), log_y, padded=True
    )
    lines = [
        (one, [(across.percent(x), round(100 - up.percent(y), 2)) for x, y in points])
        for one, points in drawn
        if points
    ]
    return Markup(
        render("chart.html.jinja", title=title, x_label=x_label, lines=lines, across=across, up=up)
    )


def _drawable(points: Iterable[Point], log_x: bool, log_y: bool) -> list[Point]:
    finite = ((x, y) for x, y in points if math.isfinite(x) and math.isfinite(y))
    return [(x, y) for x, y in finite if (x > 0 or not log_x) and (y > 0 or not log_y)]


def _thin(points: list[Point]) -> list[Point]:
    """Average neighbours, so that a run of a million steps still makes a small page."""
    size = max(1, math.ceil(len(points) / _MAX_POINTS))
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in group), fmean(y for _, y in group)) for group in groups]


@dataclass(frozen=True)
class _Axis:
    """On a logarithmic axis, `low` and `high` are exponents."""

    low: float
    high: float
    step: float
    log: bool

    @classmethod
    def over(cls, values: list[float], log: bool, padded: bool) -> "_Axis":
        low, high = (math.log10(end) if log else end for end in (min(values), max(values)))
        if math.isclose(low, high):
            low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
        step = _round_step((high - low) / 5)
        if not padded and not log and all(value == int(value) for value in values):
            step = max(step, 1)  # there is no step 2.5
        if padded:
            low, high = math.floor(low / step) * step, math.ceil(high / step) * step
        return cls(low, high, step, log)

    def percent(self, value: float) -> float:
        place = math.log10(value) if self.log else value
        return round(100 * (place - self.low) / (self.high - self.low), 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        first, last = math.ceil(self.low / self.step - 1e-6), int(self.high / self.step + 1e-6)
        places = (number * self.step for number in range(first, last + 1))
        values = (10**place if self.log else place for place in places)
        return [(self.percent(value), _label(value, 3 if self.log else 6)) for value in values]


def _round_step(least: float) -> float:
    power = 10 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)


def _label(value: float, digits: int) -> str:
    if value and not 1e-3 <= abs(value) < 1e12:
        mantissa, exponent = f"{value:.2e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.{digits}g}{suffix}"
    return f"{value:.{digits}g}"
