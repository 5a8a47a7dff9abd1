"""Samples and comparisons in words, the same in the terminal, the report and a paper."""

import itertools
import math
from collections.abc import Iterable

from timetrial.scoring import text
from timetrial.scoring.findings import Findings
from timetrial.scoring.trials import LATE
from timetrial.scoring.verdicts import comparisons, measures
from timetrial.scoring.verdicts.comparisons import Comparison
from timetrial.scoring.verdicts.measures import Measure, Sample
from timetrial.scoring.verdicts.overall import MeanSpeedup

MARKS = ("incomplete", "non-standard", "emulated")


def value(measure: Measure, number: float) -> str:
    if measure.key in ("steps", "tokens"):
        return text.whole(number)
    if measure.is_ratio:
        return text.number(number)
    return f"{number:#.5g}".rstrip(".") if math.isfinite(number) else "-"


def median(sample: Sample) -> str:
    if math.isfinite(sample.median) or sample.measure.key in measures.TO_TARGET:
        return value(sample.measure, sample.median)
    diverged = any(trial.diverged for trial in sample.result.trials)
    return "diverged" if diverged and sample.is_complete else "unknown"


def marked_median(sample: Sample) -> str:
    found = marks(sample)
    return median(sample) + (f" ({', '.join(found)})" if found else "")


def marks(sample: Sample) -> list[str]:
    applies = (not sample.is_complete, not sample.is_standard, sample.is_emulated)
    return list(itertools.compress(MARKS, applies))


def spread(sample: Sample) -> str:
    """The least and the most among the studies, or "" if they are one."""
    values = sorted(sample.measure.sign * sample.studies[:, 0])
    if sample.measure.key not in measures.TO_TARGET and not all(map(math.isfinite, values)):
        return f"{sample.finite_count} of {len(values)} have a figure"
    least, most = (value(sample.measure, end) for end in (values[0], values[-1]))
    return f"{least} to {most}" if least != most else ""


def median_range(sample: Sample) -> str:
    found = sample.interval
    low, high = (value(sample.measure, end) for end in (found.low, found.high))
    has_low = math.isfinite(found.low) and (found.low > 0 or not sample.measure.is_ratio)
    if math.isfinite(found.high):
        return f"{low} to {high}" if math.isfinite(found.low) else f"under {high}"
    return f"over {low}" if has_low else "unknown"


def effect(found: Comparison, as_change: bool = False) -> str:
    """A speedup, a change in percent or a difference. "" if a side has no figure."""
    if not math.isfinite(found.effect):
        return ""
    if found.measure.is_ratio and not as_change:
        return text.ratio(found.speedup)
    return f"{shown(found, found.effect):+z.{_decimals(found)}f}{'%' * found.measure.is_ratio}"


def shown(found: Comparison, cost: float) -> float:
    """A change in cost as a percentage, or in the measure's own direction."""
    return 100 * math.expm1(cost) if found.measure.is_ratio else found.measure.sign * cost


def effect_range(found: Comparison, as_change: bool = False) -> str:
    """Rounded outwards, so that it never looks narrower than it is."""
    if found.measure.is_ratio and not as_change:
        return text.ratio_range(found.speedup_interval)
    decimals, percent = _decimals(found), "%" * found.measure.is_ratio
    ends = (found.interval.low, found.interval.high)
    low, high = sorted(
        shown(found, end) if math.isfinite(end) else found.measure.sign * end for end in ends
    )
    decimals = text.decimals_apart(low, high, decimals, null=0)
    low, high = text.outwards(low, high, decimals)
    texts = [f"{end:+z.{decimals}f}{percent}" for end in (low, high)]
    if math.isfinite(low):
        return " to ".join(texts) if math.isfinite(high) else f"over {texts[0]}"
    return f"under {texts[1]}" if math.isfinite(high) else "unknown"


def _decimals(found: Comparison) -> int:
    """Enough for two digits of the interval's width, and three of a large effect."""
    if found.measure.is_ratio:
        return 1
    sizes = (found.interval.high - found.interval.low, abs(found.effect) / 10)
    size = max((size for size in sizes if 0 < size < math.inf), default=1e-3)
    return min(max(1 - math.floor(math.log10(size)), 0), 12)


def verdict(found: Comparison, is_interaction: bool = False) -> str:
    if found.verdict == comparisons.OPEN:
        return "not resolved"
    if found.verdict == comparisons.SAME:
        percent = max(100 * found.within, 0.01)
        return f"the same within {text.outwards(0, percent, 1 if percent > 1 else 2)[1]:g}%"
    words = ("faster", "slower") if found.measure.is_ratio else ("better", "worse")
    words = ("costs less", "costs more") if is_interaction else words
    return words[found.verdict == comparisons.WORSE]


def full_verdict(found: Comparison, is_interaction: bool = False) -> str:
    reason = found.doubt or found.advice
    return verdict(found, is_interaction) + (f": {reason}" if reason else "")


def level(found: Comparison) -> str:
    return text.confidence(found.interval) + ", paired" * found.is_paired


def summary(found: Comparison) -> str:
    """All of it on one line."""
    details = [
        found.doubt or f"{effect_range(found)}, {level(found)}",
        found.advice,
        f"differs in {', '.join(found.differences)}" if found.differences else "",
    ]
    return f"{effect(found)} {verdict(found)} ({'; '.join(filter(None, details))})".lstrip()


def score(findings: Findings, name: str) -> str:
    profile = findings.profiles.get(name)
    return f"{profile.score:.4f}" if profile else "none: emulated"


def score_range(findings: Findings, name: str) -> str:
    if not (interval := findings.score_intervals.get(name)):
        is_biased = name in findings.profiles and findings.board.is_tuned_unequally
        return comparisons.UNEQUAL_TUNING * is_biased
    low, high = text.outwards(interval.low, interval.high, 2)
    return f"{low:.2f} to {high:.2f} ({text.confidence(interval)})"


def mean(found: MeanSpeedup) -> tuple[str, str]:
    """The mean speedup and its interval, or why it has none."""
    if math.isnan(found.ratio):
        return f"none: {found.doubt}", ""
    size, interval = f"{text.ratio(found.ratio)} on {found.count}", found.interval
    if interval is None:
        return size, f"not resolved: {found.doubt}"
    return size, f"{text.ratio_range(interval)} ({text.confidence(interval)})"


def notes(samples: Iterable[Sample]) -> list[str]:
    """What a table of these samples leaves unsaid."""
    found = []
    for sample in samples:
        key, trials = sample.measure.key, sample.result.trials
        if key in ("steps", "loss") and (most := max(t.batches_per_call for t in trials)) > 1:
            found.append(
                f"{trials[0].place.submission} draws up to {most:.3g} batches a call, and each "
                "counts as a step."
            )
        if key == "loss" and sample.measure.basis.endswith("the first run ended"):
            found.append(
                "These are not final losses: the runs ended at different points, so all are read "
                "at the earliest, interpolated between evals. --budget_steps gives final ones."
            )
        if key == "seconds" and any(t.outcome == LATE and t.has_fixed_length for t in trials):
            found.append(
                f"In seconds, a trial of {trials[0].place.submission} on {trials[0].workload} is a "
                "miss: it met the target only after the time budget."
            )
        counts = [trial.record.skipped_steps for trial in trials if trial.record]
        if any(counts):
            known = sorted(count for count in counts if count is not None)
            extent = " to ".join(dict.fromkeys(map(text.whole, (known[0], known[-1]))))
            found.append(
                f"fp16's loss scaling skipped {extent} of the steps in a trial of "
                f"{trials[0].place.submission}. A skipped step counts as a step."
            )
    return list(dict.fromkeys(found))
