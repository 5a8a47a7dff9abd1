"""A paper's tables. Cells hold numbers and intervals, and the notes go beneath."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from timetrial.scoring import proxies, studies, text, wording
from timetrial.scoring.paper.formats import Table
from timetrial.scoring.paper_report.inputs import Tried
from timetrial.scoring.paper_report.results import Results, Row, is_budget
from timetrial.scoring.trial_facts import spelled
from timetrial.scoring.verdicts import scaling_law

_METHODS = {
    "descent": "Coordinate descent from the middle of each list",
    "grid": "A grid, and then coordinate descent",
    "halton": "Halton points",
}
_EDGE = "*"
_EDGE_NOTE = f"{_EDGE} A best value is at the edge of those tried, so a better one may lie beyond."


def measure_name(results: Results, rows: Sequence[Row]) -> str:
    """Such as `final validation loss` or `steps to the target`."""
    if (metric := results.given.metric) == "loss":
        return "final validation loss"
    name = next((row.sample.measure.name for row in rows if row.sample), metric)
    return f"{name} to the target"


def main(results: Results) -> Iterator[Table]:
    given = results.given
    for workload, rows in _by_workload(results).items():
        found = [row.comparison for row in rows if row.comparison]
        levels = sorted({wording.level(each) for each in found if not each.doubt})
        effect = "Difference" if given.metric == "loss" else "Speedup"
        notes = [
            f"The median and the range of {text.count(given.seeds, 'seed')}, none of which was "
            f"used for tuning. Each setting is compared with its {given.optimizers[0].label} runs."
        ]
        notes += [f"Intervals are those of a rank test, at {' or '.join(levels)}."] * bool(levels)
        if any(row.setting.is_for_fit for row in rows):
            notes.append(f"A budget with {given.optimizers[0].label} alone serves its loss curve.")
        notes += [f"No verdict: {d}." for d in dict.fromkeys(c.doubt for c in found if c.doubt)]
        notes += [_EDGE_NOTE] * any(row.tuned.edges for row in rows)
        notes += wording.notes(row.sample for row in rows if row.sample)
        notes += proxies.notes(workload) * all(row.setting.is_built_in for row in rows)
        header = ["Parameters", "Optimizer", "Median", "Range", effect, "Interval", "Verdict"]
        title = f"{workload}: {measure_name(results, rows)}"
        yield _with_settings(title, header, [(row, _result(row)) for row in rows], notes)


def _result(row: Row) -> list[str]:
    size = text.whole(row.parameters) if row.is_baseline else ""
    cells, sample, found = [size, _label(row)], row.sample, row.comparison
    cells += [wording.marked_median(sample), wording.spread(sample)] if sample else ["-", ""]
    if not found:
        return [*cells, "", "", ""]
    interval = "" if found.doubt else wording.effect_range(found)
    return [*cells, wording.effect(found), interval, wording.verdict(found)]


def scaling(results: Results) -> Iterator[Table]:
    for workload, rows in _by_workload(results).items():
        if not (rivals := [row for row in rows if row.fit and not row.is_baseline]):
            continue
        baseline = results.given.optimizers[0].label
        notes = [
            f"A speedup is the data that {baseline} would need for the same mean loss, over the "
            "data used. It comes from a fit to its losses: a power of the budget, with the "
            "exponent -b, plus a floor c. "
            "Intervals are at 95%, and allow for the seeds' noise."
        ]
        if any(row.fitted and row.fitted.is_extrapolated for row in rivals):
            notes.append(f"Extrapolated: the loss is outside the range of {baseline}'s losses.")
        for name, group in results.groups(is_budget).items():
            if group[0].setting.workload == workload and (fit := group[0].fit):
                notes.append(f"For {name}, {_quality(fit)}.")
        header = ["Optimizer", "Speedup", "Interval", "Caution"]
        cells = [(row, [_label(row), *_fitted(row)]) for row in rivals]
        notes += [_EDGE_NOTE] * any(row.tuned.edges for row in rivals)
        yield _with_settings(
            f"{workload}: speedup from the fitted loss curve", header, cells, notes
        )


def cautions(row: Row) -> list[str]:
    """Why a fitted speedup deserves less trust."""
    found = {
        "extrapolated": row.fitted and row.fitted.is_extrapolated,
        "poor fit": isinstance(row.fit, scaling_law.Fit) and row.fit.is_poor,
        "unequal tuning": bool(row.tuned.space) != bool(row.setting.optimizers[0].space),
    }
    return [caution for caution, applies in found.items() if applies]


def _fitted(row: Row) -> list[str]:
    found = row.fitted
    if not found or math.isnan(found.ratio):
        return ["-", "", "no fit" if isinstance(row.fit, str) else "no final loss"]
    ratio = text.ratio(found.ratio) if math.isfinite(found.ratio) else "below the curve's floor"
    interval = text.ratio_range(found.interval) if found.interval else ""
    return [ratio, interval, ", ".join(cautions(row))]


def _quality(fit: scaling_law.Fit | str) -> str:
    if isinstance(fit, str):
        return f"there is no fit: {fit}"
    if len(fit.tokens) == 2:
        usual, least, most = scaling_law.ASSUMED_EXPONENTS
        return (
            f"two budgets can't show b: the speedup takes {usual:g}, and the interval allows "
            f"{least:g} to {most:g}"
        )
    shape = f"b is {fit.b:.2g} and c is {fit.c:.4g}"
    if len(fit.tokens) == 3 and not fit.is_poor:
        return f"{shape}, and three budgets are too few to test the fit"
    return f"{shape}, and the curve misses a mean loss by up to {abs(fit.residuals).max():.2g}"


def search_spaces(results: Results) -> Table:
    given, rows = results.given, []
    for optimizer in given.optimizers:
        values = {name: _axis(axis) for name, axis in optimizer.space.items()}
        values |= {name: f"{_value(value)} (fixed)" for name, value in optimizer.fixed.items()}
        for number, pair in enumerate(values.items() or [("-", "its defaults")]):
            rows.append(["" if number else optimizer.label, *pair])
    note = (
        f"{_METHODS[given.method]}, with at most {text.count(given.budget, 'trial')} for each "
        "optimizer in each setting, on one seed. A search widens if its best value is at an edge."
    )
    return Table("Search spaces", ["Optimizer", "Hyperparameter", "Values"], rows, [note])


def chosen(results: Results) -> Iterator[Table]:
    for workload, rows in _by_workload(results).items():
        rows = [row for row in rows if row.tuned.space]
        names = list(dict.fromkeys(name for row in rows for name in row.tuned.space))
        cells = []
        for row in rows:
            tuned, best = row.tuned, row.tuned.best or {}
            values = (
                _value(best[n]) + _EDGE * (n in tuned.edges) if n in best else "" for n in names
            )
            count = f"{len(tuned.tried)}{'+' * tuned.was_cut_short}"
            cells.append((row, [tuned.label, count, *values]))
        notes = [_EDGE_NOTE] * any(row.tuned.edges for row in rows)
        if any(row.tuned.was_cut_short for row in rows):
            notes.append("+ The budget ran out before every change of one value had been tried.")
        if rows:
            header = ["Optimizer", "Trials", *names]
            yield _with_settings(f"{workload}: the chosen hyperparameters", header, cells, notes)


def ablations(results: Results) -> Iterator[Table]:
    for name, rows in results.groups(lambda key: False).items():
        cells = []
        for tuned in (row.tuned for row in rows if row.tuned.changes_of_one()):
            best = next(trial for trial in tuned.tried if trial.point == tuned.best)
            cells.append([tuned.label, "none", *_against(best, None)])
            for key, trial in sorted(tuned.changes_of_one(), key=_in_order):
                cells.append(["", f"{key} = {_value(trial.point[key])}", *_against(trial, best)])
        if cells:
            header = ["Optimizer", "Change", measure_name(results, rows).capitalize(), "Difference"]
            note = "Each row changes one value of the best point. All are on the one tuning seed."
            yield Table(f"{name}: ablation", header, cells, [note])


def _in_order(change: tuple[str, Tried]) -> tuple[str, float]:
    name, trial = change
    return name, value if isinstance(value := trial.point[name], int | float) else math.inf


def _against(trial: Tried, best: Tried | None) -> list[str]:
    if math.isinf(trial.value):
        return [trial.status if trial.status in ("failed", "diverged") else "miss", ""]
    form = ",.0f" if type(trial.value) is int else "#.5g"
    difference = trial.value - best.value if best else math.nan
    shown = format(difference, "+,.0f" if type(trial.value) is int else "+.3g")
    return [format(trial.value, form), shown if math.isfinite(difference) else ""]


def _with_settings(
    title: str, header: list[str], cells: Sequence[tuple[Row, list[str]]], notes: Iterable[str]
) -> Table:
    """With a column for each key of [vary] in front, and without the columns that are empty."""
    keys = list(dict.fromkeys(key for row, _ in cells for key in row.setting.varied))
    rows, last = [], None
    for row, own in cells:
        values = [_value(row.setting.varied.get(key, "")) for key in keys]
        rows.append([*(values if row.setting is not last else [""] * len(keys)), *own])
        last = row.setting
    header = [*(key.removeprefix("model.") for key in keys), *header]
    kept = [place for place in range(len(header)) if any(row[place] for row in rows)]
    header, *rows = ([row[place] for place in kept] for row in (header, *rows))
    return Table(title, header, rows, list(notes))


def _by_workload(results: Results) -> dict[str, list[Row]]:
    return studies.grouped(results.rows, lambda row: row.setting.workload)


def _label(row: Row) -> str:
    return row.tuned.label + _EDGE * bool(row.tuned.edges)


def _axis(axis: Any) -> str:
    if isinstance(axis, dict):
        return f"{_value(axis['min'])} to {_value(axis['max'])}, {axis['scaling']} scale"
    return ", ".join(map(_value, axis))


def _value(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else spelled(value)
