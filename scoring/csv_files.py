"""AlgoPerf's two CSV files, and the frames as CSV."""

import csv
import io
import math
from collections.abc import Sequence

import pandas as pd

from timetrial.scoring.board import Board, Entry
from timetrial.scoring.scores import Profile


def scores_csv(profiles: dict[str, Profile]) -> str:
    rows = [(name, profile.score) for name, profile in profiles.items()]
    return _csv([("submission", "score"), *rows])


def times_csv(board: Board) -> str:
    names = [column.name for column in board.timed.columns]
    rows: list[list[str | float]] = [
        [entry.name, *(_time_sec(entry, name) for name in names)] for entry in board.timed.entries
    ]
    return _csv([("submission", *names), *rows])


def frame_csv(frame: pd.DataFrame) -> str:
    frame = frame.copy()
    for name in frame.select_dtypes(exclude="number"):
        frame[name] = frame[name].map(_inert)
    header = [_inert(name) for name in frame]
    return frame.to_csv(index=False, header=header, lineterminator="\n")


def _time_sec(entry: Entry, column: str) -> float:
    return entry.results[column].time_sec if column in entry.results else math.inf


def _csv(rows: Sequence[Sequence[str | float]]) -> str:
    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows([map(_inert, row) for row in rows])
    return out.getvalue()


def _inert(cell: object) -> object:
    """A leading apostrophe stops a spreadsheet from running a name as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
