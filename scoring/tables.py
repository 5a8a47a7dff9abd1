"""The two CSV files, in AlgoPerf's form, and the table for the terminal."""

import csv
import io
import math
from collections.abc import Sequence

from timetrial.scoring import speedups, text
from timetrial.scoring.board import Board, Column, Entry
from timetrial.scoring.results import Result
from timetrial.scoring.scores import Profile


def scores_csv(profiles: dict[str, Profile]) -> str:
    rows = [(name, profile.score) for name, profile in profiles.items()]
    return _csv([("submission", "score"), *rows])


def times_csv(board: Board) -> str:
    names = [column.name for column in board.columns]
    rows: list[list[str | float]] = [
        [entry.name, *(_time_sec(entry, name) for name in names)] for entry in board.entries
    ]
    return _csv([("submission", *names), *rows])


def _time_sec(entry: Entry, column: str) -> float:
    return entry.results[column].time_sec if column in entry.results else math.inf


def _csv(rows: Sequence[Sequence[str | float]]) -> str:
    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows([map(_inert, row) for row in rows])
    return out.getvalue()


def _inert(cell: str | float) -> str | float:
    """A leading apostrophe stops a spreadsheet from running a name as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def terminal_table(board: Board, profiles: dict[str, Profile], baseline: Entry) -> str:
    """One workload in full, or the times on several."""
    if len(board.columns) == 1:
        return _one_workload(board, board.columns[0], profiles, baseline)
    entries = {entry.name: entry for entry in board.entries}
    facts = _recorded_facts(board)
    rows = [["entry", *facts, "score", *(column.name for column in board.columns)]]
    for name, profile in profiles.items():
        entry = entries[name]
        results = [entry.results.get(column.name) for column in board.columns]
        times = [_time(result) if result else "not run" for result in results]
        rows.append([name, *map(entry.fact, facts), f"{profile.score:.4f}", *times])
    return f"Seconds to target, the median over studies\n\n{_align(rows)}"


def _one_workload(
    board: Board, column: Column, profiles: dict[str, Profile], baseline: Entry
) -> str:
    facts = _recorded_facts(board)
    rows = [["entry", *facts, "score", "reached", "seconds", "interval", "speedup"]]
    for entry, result in board.on(column):
        found = speedups.against_baseline(entry, baseline, column.name)
        level = result.doubt or text.confidence(result.interval_sec)
        rows.append(
            [
                entry.name,
                *map(entry.fact, facts),
                f"{profiles[entry.name].score:.4f}",
                f"{result.studies_reached} of {len(result.studies)}",
                _time(result),
                f"{text.time_range(result.interval_sec)} ({level})",
                _speedup(found) if found else "baseline",
            ]
        )
    target = board.on(column)[0][1].facts["target"]
    return f"{column.name}: time to validation {target}, the median over studies\n\n{_align(rows)}"


def _recorded_facts(board: Board) -> list[str]:
    facts = {key for e in board.entries for result in e.results.values() for key in result.facts}
    return [key for key in ("framework", "precision", "device") if key in facts]


def _time(result: Result) -> str:
    marks = ["incomplete"] * (not result.is_complete) + ["non-standard"] * (not result.is_standard)
    return text.number(result.time_sec) + (f" ({', '.join(marks)})" if marks else "")


def _speedup(found: speedups.Speedup) -> str:
    detail = found.doubt or f"{text.ratio_range(found.interval)}, {text.confidence(found.interval)}"
    ratio = "" if math.isnan(found.ratio) else f"{text.ratio(found.ratio)} "
    others = f"; differs in {', '.join(found.differences)}" if found.differences else ""
    return f"{ratio}{found.verdict} ({detail}{others})"


def _align(rows: list[list[str]]) -> str:
    rows = [[text.printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
