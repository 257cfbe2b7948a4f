"""Format numbers, sizes, durations and money. A missing value shows as a dash."""

import math

_MISSING = "–"


def number(value: float | None) -> str:
    """Four significant digits, or fewer for a value near zero."""
    if value is None:
        return _MISSING
    if 1e3 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    if 1e-6 <= abs(value) < 1e-3:
        return f"{value:.{1 - math.floor(math.log10(abs(value)))}f}"
    return f"{value:.4f}" if 1e-3 <= abs(value) < 1 else f"{value:.4g}"


def count(value: float) -> str:
    for scale, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if value >= scale:
            return f"{value / scale:.3g}{suffix}"
    return f"{value:,.0f}"


def percent(share: float | None) -> str:
    return _MISSING if share is None else f"{share:.1%}"


def change(value: float | None, start: float | None) -> str:
    if value is None or not start or not math.isfinite(value / start):
        return _MISSING
    hundredths = round(100 * (value / start - 1))
    return f"{hundredths:+}%".replace("-", "−") if hundredths else "0%"


def size(count: float) -> str:
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count / 1024:.0f} KiB"


def duration(seconds: float) -> str:
    if 0.001 <= seconds < 0.1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    if seconds < 100 * 60:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:,.1f} h"


def money(dollars: float) -> str:
    return f"${dollars:.2g}" if 0.0001 <= dollars < 0.1 else f"${dollars:,.2f}"
