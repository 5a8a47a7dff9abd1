"""`timetrial compare`: the ratio of two speeds, its confidence interval, and the verdict."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from absl import flags
from scipy import stats

from timetrial.benchmarks.compare import records
from timetrial.benchmarks.compare.records import Series
from timetrial.common import flags as common_flags
from timetrial.common import tables
from timetrial.common.errors import UsageError

_USAGE = """
Usage: timetrial compare A B [--tolerance=0.03]

Tells whether the training step is slower in B than in A, and what changed. Each is a folder of
`timetrial bench` records, or one record. The exit status is 1 if a row is slower, or ran in A and
failed in B.
"""
_CONFIDENCE = 0.95
_TOLERANCE = 0.03


@dataclasses.dataclass(frozen=True)
class Ratio:
    """B's speed over A's. With too few samples the interval is from 0 to infinity."""

    estimate: float
    low: float
    high: float


def speed_ratio(
    a: Sequence[float], b: Sequence[float], confidence: float, paired: bool = False
) -> Ratio:
    """Student's t interval on the logarithms: Welch's, or with `paired` that of the differences.

    A sample is one process. Steps within a process share its memory layout, its kernels and its
    luck, so counting them would give an interval that is far too narrow.
    """
    logs_a, logs_b = np.log(a), np.log(b)
    difference = float(logs_b.mean() - logs_a.mean())
    if min(len(a), len(b)) < 2:
        return Ratio(math.exp(difference), 0.0, math.inf)
    groups = [logs_b - logs_a] if paired else [logs_a, logs_b]
    variances = np.array([group.var(ddof=1) / len(group) for group in groups])
    margin = 0.0
    if variance := variances.sum():
        freedom = variance**2 / (variances**2 / [len(group) - 1 for group in groups]).sum()
        margin = stats.t.ppf((1 + confidence) / 2, freedom) * math.sqrt(variance)
    with np.errstate(over="ignore"):
        return Ratio(*map(float, np.exp([difference, difference - margin, difference + margin])))


def verdict(ratio: Ratio, tolerance: float) -> str:
    """Speeds within a factor of 1 + `tolerance` count as the same."""
    floor, ceiling = 1 / (1 + tolerance), 1 + tolerance
    if floor <= ratio.low and ratio.high <= ceiling:
        return "the same"
    if ratio.high < 1 and ratio.estimate < floor:
        return "slower"
    if ratio.low > 1 and ratio.estimate > ceiling:
        return "faster"
    return "inconclusive"


def main(argv: Sequence[str]) -> int:
    values = flags.FlagValues()
    tolerance = flags.DEFINE_float(
        "tolerance", _TOLERANCE, "Speeds within this share count as the same.", flag_values=values
    )
    a, b = common_flags.parse(values, argv, _USAGE, positional=("A", "B"))
    if not 0 <= tolerance.value < 1:
        raise UsageError(f"--tolerance is a share, such as 0.03 for 3%, not {tolerance.value:g}.")
    return report(records.read(a), records.read(b), tolerance.value)


def report(
    a: Sequence[Mapping[str, Any]], b: Sequence[Mapping[str, Any]], tolerance: float = _TOLERANCE
) -> int:
    """Prints the comparison, and returns the exit status."""
    pairs = records.pair(a, b)
    several_sizes = len({str(s.size) for pair in pairs for s in pair if s}) > 1
    names = [_name(next(filter(None, pair)), several_sizes) for pair in pairs]
    measured = {
        name: (one, other)
        for name, (one, other) in zip(names, pairs, strict=True)
        if one and other and one.speeds and other.speeds
    }
    # Bonferroni's correction, or a long table would raise a false alarm most nights.
    confidence = 1 - (1 - _CONFIDENCE) / max(1, len(measured))
    lines = [
        {"row": name} | _cells(*measured[name], confidence, tolerance)
        if name in measured
        else {"row": name, "verdict": _absence(*pair)}
        for name, pair in zip(names, pairs, strict=True)
    ]
    order = sorted(lines, key=lambda line: line["row"] not in measured)
    blocks = [tables.columns(order, 1), _notes(measured, tolerance), _changes(measured)]
    text = "\n\n".join(filter(None, blocks))
    # Records may come from anywhere, and their text must not steer the terminal.
    print("".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text))
    return int(any(line["verdict"] in ("slower", "failed in B") for line in lines))


def _name(series: Series, with_size: bool) -> str:
    size = " ({workload}, layers {layers}, batch {batch_size}, devices {devices}, {data})"
    return series.name + size.format(**series.size) * with_size


def _shared_rounds(one: Series, other: Series) -> list[tuple[str, int]]:
    """The rounds in which both ran back to back, if they come from the same calls."""
    same_calls = {call for call, _ in one.speeds} == {call for call, _ in other.speeds}
    return sorted(one.speeds.keys() & other.speeds.keys()) if same_calls else []


def _cells(one: Series, other: Series, confidence: float, tolerance: float) -> dict[str, str]:
    rounds = _shared_rounds(one, other)
    a, b = ([side.speeds[key] for key in rounds or side.speeds] for side in (one, other))
    ratio = speed_ratio(a, b, confidence, paired=bool(rounds))
    interval = "unknown"
    if ratio.high < 1000:
        # Rounded outwards, so that it never looks narrower than it is.
        low, high = math.floor(ratio.low * 1000) / 1000, math.ceil(ratio.high * 1000) / 1000
        interval = f"{low:.3f} to {high:.3f}"
    return {
        "processes": f"{len(a)} + {len(b)}",
        "speed of B / A": f"{ratio.estimate:.3f}",
        "interval": interval,
        "verdict": verdict(ratio, tolerance),
    }


def _absence(one: Series | None, other: Series | None) -> str:
    if one and one.speeds and other and other.record["status"] in ("failed", "out_of_memory"):
        return "failed in B"
    lacking = [label for label, side in (("A", one), ("B", other)) if not (side and side.speeds)]
    return f"not measured in {' or '.join(lacking)}"


def _notes(measured: Mapping[str, tuple[Series, Series]], tolerance: float) -> str:
    if not measured:
        return ""
    notes = [
        f"The intervals hold together with {_CONFIDENCE:.0%} confidence. "
        f"Speeds within {100 * tolerance:g}% count as the same."
    ]
    if any(len(side.speeds) < 2 for pair in measured.values() for side in pair):
        notes.append("An interval needs two processes on each side: raise bench's --repeats.")
    if not all(_shared_rounds(*pair) for pair in measured.values()):
        notes.append(
            "A and B didn't take turns, so a machine whose speed drifted looks like a change. "
            "bench's --other_python rules that out."
        )
    return "\n".join(notes)


def _changes(measured: Mapping[str, tuple[Series, Series]]) -> str:
    rows_by_change, steps = collections.defaultdict(list), []
    for name, (one, other) in measured.items():
        for change in records.changed_settings(one.record, other.record):
            rows_by_change[change].append(name)
        found = records.changed_costs(one.record, other.record)
        summary = ["not counted"] if found is None else found or ["unchanged"]
        steps += [f"  {name}: {line}" for line in summary]
    settings = [
        f"  {change}" + (f" ({', '.join(rows)})" if len(rows) < len(measured) else "")
        for change, rows in rows_by_change.items()
    ]
    lines = ["What changed, from A to B:", *(settings or ["  no version, flag or variable"])]
    return "\n".join([*lines, "", "The step's costs:", *steps]) if measured else ""
