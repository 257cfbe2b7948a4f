"""Numbers as people read them. What was not measured shows as a dash."""

import math

_NOTHING = "–"


def number(value: float | None) -> str:
    """Four significant digits."""
    if value is None:
        return _NOTHING
    if 1e3 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    return f"{value:.4f}" if 1e-3 <= abs(value) < 1 else f"{value:.4g}"


def count(value: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if value >= size:
            return f"{value / size:.3g}{suffix}"
    return f"{value:,.0f}"


def percent(share: float | None) -> str:
    return _NOTHING if share is None else f"{share:.1%}"


def change(value: float | None, start: float | None) -> str:
    if value is None or not start or not math.isfinite(value / start):
        return _NOTHING
    return f"{value / start - 1:+.0%}".replace("-", "−")


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def size(total: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB")):
        if total >= 2**power:
            return f"{total / 2**power:.1f} {unit}"
    return f"{total / 1024:.0f} KiB"


def dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.1 else f"${amount:.2g}"


FILTERS = {f.__name__: f for f in (number, count, percent, change, duration, size, dollars)}
