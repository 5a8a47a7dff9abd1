"""Numbers and names as the terminal and the report show them."""

import math
import re
from collections.abc import Collection

import numpy as np

from timetrial.scoring.intervals import Interval

_HASH = re.compile(r"([0-9a-f]{8})[0-9a-f]{16,}")


def printable(text: str) -> str:
    """Spells out control characters, and the bytes of a file name that aren't text."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def short_hashes(text: str) -> str:
    return _HASH.sub(r"\1", text)


def distinctive(value: str, among: Collection[str]) -> str:
    """A short form of `value` that none of the others has: `layers=4`, not the whole model."""

    def shorten(one: str) -> str:
        parts = [p for p in one.split(", ") if not all(p in o.split(", ") for o in among)]
        return short_hashes(", ".join(parts) or one)

    return shorten(value) if len(set(map(shorten, among))) == len(among) else value


def count(number: int, noun: str) -> str:
    plural = f"{noun[:-1]}ies" if noun.endswith("y") else f"{noun}s"
    return f"{number} {noun if number == 1 else plural}"


def number(value: float) -> str:
    """At least three significant digits. Infinity is a miss, and NaN is unknown."""
    if not math.isfinite(value):
        return "-" if math.isnan(value) else "miss"
    return f"{value:,.0f}" if value >= 99.95 or value == 0 else f"{value:#.3g}"


def whole(value: float) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M")):
        if size <= value < math.inf:
            return number(value / size) + suffix
    return f"{value:,.0f}" if math.isfinite(value) else number(value)


def size(count: float) -> str:
    """Of bytes."""
    for unit, name in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if abs(count) >= unit:
            return f"{'-' if count < 0 else ''}{number(abs(count) / unit)} {name}"
    return "-" if math.isnan(count) else f"{count:z.0f} B"


def ratio(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.2f}x"


def share(value: float) -> str:
    """Rounded down, so that only the whole is 100%."""
    return f"{math.floor(round(value * 1000, 9)) / 10:g}%"


def outwards(low: float, high: float, decimals: int) -> tuple[float, float]:
    """An interval's ends, rounded so that it never looks narrower than it is."""
    scale = 10**decimals
    low, high = round(low * scale, 9), round(high * scale, 9)
    return float(np.floor(low)) / scale, float(np.ceil(high)) / scale


def decimals_apart(low: float, high: float, decimals: int, null: float) -> int:
    """Or more, so that an interval that excludes `null` doesn't look as if it reached it."""
    while not low <= null <= high and null in outwards(low, high, decimals) and decimals < 12:
        decimals += 1
    return decimals


def ratio_range(interval: Interval) -> str:
    decimals = decimals_apart(interval.low, interval.high, 2, null=1)
    low, high = outwards(interval.low, interval.high, decimals)
    if math.isinf(low) or not high:  # One side diverged every time.
        return "unknown"
    if math.isinf(high):
        return f"over {low:.{decimals}f}" if low else "unknown"
    return f"{low:.{decimals}f} to {high:.{decimals}f}" if low else f"under {high:.{decimals}f}"


def confidence(interval: Interval) -> str:
    return f"{math.floor(round(interval.confidence * 100, 9))}%"
