"""What `timetrial correlate` prints and writes."""

import dataclasses
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from timetrial.scoring import studies, text
from timetrial.scoring.paper.formats import Table
from timetrial.scoring.rankings import OUTCOMES, Match, Ranking
from timetrial.scoring.verdicts import correlation

Row = dict[str, Any]

_NOTES = {
    "correlation": "The correlation is Spearman's, of the median studies. Intervals are at 95%.",
    "ceiling": "The ceiling is the mean correlation between two studies of the real workload.",
    "repeatability": "The repeatability is the same between two studies of the small workload.",
}


@dataclasses.dataclass(frozen=True)
class Pair:
    """A small workload and the real one. Each `group` has its own mean."""

    workload: str
    stands_for: str
    group: str
    match: Match


def correlations(pairs: Sequence[Pair]) -> list[Row]:
    """A row for each pair, and after each group of several its mean."""
    rows = []
    for group, own in studies.grouped(pairs, lambda pair: pair.group).items():
        found = [*map(_correlation, own)]
        rows += found
        if len(own) > 1:
            ranks = [pair.match.ranks for pair in own]
            interval = correlation.mean_interval(ranks)
            rows.append(
                {"workload": f"mean of {len(own)} ({group})", "entries": len(set().union(*ranks))}
                | {key: statistics.mean(row[key] for row in found) for key in _NOTES}
                | {"low": interval.low, "high": interval.high}
            )
    return rows


def _correlation(pair: Pair) -> Row:
    ranks = pair.match.ranks
    value = correlation.spearman(ranks)
    interval = correlation.interval(value, len(ranks))
    return {
        "workload": pair.workload,
        "stands_for": pair.stands_for,
        "entries": len(ranks),
        "correlation": value,
        "low": interval.low,
        "high": interval.high,
        "ceiling": pair.match.real.agreement(),
        "repeatability": pair.match.small.agreement(),
    }


def summary(rows: Sequence[Row]) -> Table:
    """Of the rows of `correlations`."""
    shown = [key for key in _NOTES if any(math.isfinite(row[key]) for row in rows)]
    cells = []
    for row in rows:
        value, *others = ("-" if math.isnan(row[key]) else f"{row[key]:z.2f}" for key in shown)
        names = row["workload"], row.get("stands_for", ""), str(row["entries"])
        cells.append([*names, value, correlation.spelled(row["low"], row["high"]), *others])
    header = ["workload", "stands for", "entries", "correlation", "interval", *shown[1:]]
    title = "How well each workload ranks the entries as the real one does"
    return Table(title, header, cells, [_NOTES[key] for key in shown])


def rankings(pair: Pair) -> Iterator[Row]:
    """A row for each entry, in the real order."""
    for name, ranks in sorted(pair.match.ranks.items(), key=lambda item: item[1]):
        row: Row = {"workload": pair.workload, "stands_for": pair.stands_for, "entry": name}
        sides = {"real": pair.match.real, "small": pair.match.small}
        for (side, ranking), rank in zip(sides.items(), ranks, strict=True):
            found = {"rank": rank, **_result(ranking, name), "studies": len(ranking.studies(name))}
            row |= {f"{side}_{key}": value for key, value in found.items()}
        yield row


def _result(ranking: Ranking, name: str) -> Row:
    outcome, best = OUTCOMES[ranking.median(name).outcome], f"best {ranking.trials[0].metric.name}"
    measure = {"reached": ranking.unit, "missed": best}.get(outcome, "")
    return {"outcome": outcome, "measure": measure, "value": ranking.value(name)}


def side_by_side(pair: Pair) -> Table:
    def cells(row: Row, side: str) -> tuple[str, str]:
        outcome, measure, value = (row[f"{side}_{key}"] for key in ("outcome", "measure", "value"))
        told = {"reached": f"{text.number(value)} {measure}", "missed": f"{measure} {value:#.5g}"}
        return f"{row[f'{side}_rank']:g}", told.get(outcome, outcome)

    rows = [[row["entry"], *cells(row, "real"), *cells(row, "small")] for row in rankings(pair)]
    header = ["entry", "rank", pair.stands_for, "rank", pair.workload]
    return Table(f"{pair.workload} beside {pair.stands_for}: the median studies", header, rows)


def warnings(pairs: Sequence[Pair]) -> Iterator[str]:
    """What is left out, and what makes a ranking unfair."""
    gaps = [(*item, pair.workload) for pair in pairs for item in pair.match.left_out.items()]
    where = {
        key: "" if len(own) == len(pairs) else f" of {', '.join(gap[2] for gap in own)}"
        for key, own in studies.grouped(gaps, lambda gap: gap[:2]).items()
    }
    for (place, why), keys in studies.grouped(where, lambda key: (where[key], key[1])).items():
        yield f"left out{place}, as {why}: {', '.join(name for name, _ in keys)}."
    for pair in pairs:
        if pair.match.problem:
            yield f"{pair.workload} has no correlation to {pair.stands_for}: {pair.match.problem}."
        results = pair.match.small.results
        if partial := [name for name, result in results.items() if not result.is_complete]:
            yield f"{pair.workload}: only the complete studies count for {', '.join(partial)}."
        if pair.match.has_unequal_budgets:
            yield (
                f"{pair.workload}: an entry missed with less data than another had. Give all one "
                "--budget_tokens, or one --batch_size and --budget_steps."
            )
