"""The report: one HTML file that needs no network and runs no script."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import jinja2

from timetrial.common.metrics import PERPLEXITY
from timetrial.scoring import plots, speedups, text
from timetrial.scoring.board import Board, Column, Entry
from timetrial.scoring.results import Result
from timetrial.scoring.scores import Profile
from timetrial.scoring.trials import Trial


@dataclasses.dataclass(frozen=True)
class Row:
    """`speedup` is over `reference`, and None if that is this entry or didn't run the workload."""

    entry: Entry
    result: Result
    reference: Entry
    speedup: speedups.Speedup | None


@dataclasses.dataclass(frozen=True)
class Section:
    """One workload. Each row of `modes` is keyed by precision."""

    column: Column
    rows: list[Row]
    unit: str
    curves_svg: str
    longest_sec: float
    modes: list[dict[str, list[Row]]]
    mode_names: list[str]


def render(
    board: Board, profiles: dict[str, Profile], baseline: Entry, warnings: Sequence[str]
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    entries = {entry.name: entry for entry in board.entries}
    order = sorted(entries, key=lambda name: name != baseline.name)
    pens = {name: plots.Pen(index) for index, name in enumerate(order)}
    environment.globals.update(text=text, finite=math.isfinite, pens=pens)
    return environment.get_template("report.html").render(
        board=board,
        baseline=baseline,
        warnings=warnings,
        ranking=[
            (entries[name], profile, speedups.mean_speedup(board, entries[name], baseline))
            for name, profile in profiles.items()
        ],
        sections=[_section(board, c, baseline, pens) for c in board.columns if board.on(c)],
        profile_svg=plots.profile([(pens[name], one) for name, one in profiles.items()]),
    )


def _section(board: Board, column: Column, baseline: Entry, pens: dict[str, plots.Pen]) -> Section:
    rows = [_row(entry, baseline, column) for entry, _ in board.on(column)]
    ends = [end for row in rows for bracket in row.result.brackets_sec for end in bracket]
    modes = _modes([row.entry for row in rows], baseline, column)
    unit = _unit([trial for row in rows for trial in row.result.trials])
    return Section(
        column=column,
        rows=rows,
        unit=unit,
        curves_svg=plots.curves([(pens[row.entry.name], row.result) for row in rows], unit),
        longest_sec=max(filter(math.isfinite, ends)) or 1.0,
        modes=modes,
        mode_names=[mode for mode in speedups.PRECISIONS if any(mode in row for row in modes)],
    )


def _unit(trials: Sequence[Trial]) -> str:
    """What the logs' `tokens` count. Without any record, only the metric can tell."""
    otherwise = "tokens" if trials[0].target.metric == PERPLEXITY else "examples"
    return next((trial.record.unit for trial in trials if trial.record), otherwise)


def _row(entry: Entry, reference: Entry, column: Column) -> Row:
    speedup = speedups.against_baseline(entry, reference, column.name)
    return Row(entry, entry.results[column.name], reference, speedup)


def _modes(entries: Sequence[Entry], baseline: Entry, column: Column) -> list[dict[str, list[Row]]]:
    """A row for each plug-in that ran in several modes, with speedups over its highest precision.

    If there is none, one row sets the entries side by side without speedups.
    """
    known = [entry for entry in entries if entry.fact("precision") in speedups.PRECISIONS]
    known.sort(
        key=lambda e: (speedups.PRECISIONS.index(e.fact("precision")), e is not baseline, e.name)
    )
    alike = defaultdict(list)
    for entry in known:
        alike[entry.fact("plug-in"), entry.fact("framework"), entry.fact("device")].append(entry)
    paired = [_by_mode([_row(e, group[0], column) for e in group]) for group in alike.values()]
    unpaired = [_by_mode([_row(entry, entry, column) for entry in known])]
    return [row for row in paired if len(row) > 1] or [row for row in unpaired if len(row) > 1]


def _by_mode(rows: Sequence[Row]) -> dict[str, list[Row]]:
    cells = defaultdict(list)
    for row in rows:
        cells[row.entry.fact("precision")].append(row)
    return dict(cells)
