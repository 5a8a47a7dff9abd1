"""Reading one trial's `eval_measurements.csv`.

The rows are parsed with `csv`, not as a data frame, because a row that a crash cut short must be
told apart from one with empty cells, and a message must name its line.
"""

import csv
import dataclasses
import io
import math

from timetrial.common.errors import UsageError
from timetrial.common.metrics import Metric
from timetrial.common.storage import Folder
from timetrial.common.trial_folders import EVAL_LOG
from timetrial.scoring import files

#: The metric of a log that nothing else describes. Such a log need not have the column.
LOSS = Metric("loss", higher_is_better=False)

_LOSSES = (LOSS.column, "train/loss")


@dataclasses.dataclass(frozen=True)
class Eval:
    """One row. `value` is the metric's. All but the time are NaN where the log lacks them."""

    time_sec: float
    step: float
    tokens: float
    value: float
    loss: float
    train_loss: float


@dataclasses.dataclass(frozen=True)
class EvalLog:
    """`cut_line` is the number of a last line that was left out as incomplete."""

    evals: tuple[Eval, ...] = ()
    cut_line: int | None = None


def read_eval_log(folder: Folder, metric: Metric, writer_finished: bool = False) -> EvalLog:
    """Reads a log. With `writer_finished`, a missing final line break is no sign of a crash."""
    path = str(folder / EVAL_LOG)
    text = files.read_text(folder, EVAL_LOG)
    rows = _rows(path, text)
    ends_mid_line = not writer_finished and not text.endswith(("\n", "\r"))
    if not rows:
        return EvalLog()
    header = _header(rows.pop(0)[1], metric.column)
    columns = ("score", "global_step", "tokens", metric.column)
    if not rows and ends_mid_line:
        return EvalLog()
    _check_header(path, header, ["score"] if metric is LOSS else ["score", metric.column])
    for name in (*columns, *_LOSSES):
        if header.count(name) > 1:
            raise UsageError(f"{path} has the column {name!r} twice. Remove one.")
    cut_line = None
    if rows and _is_cut(header, rows[-1][1], columns, ends_mid_line):
        cut_line = rows.pop()[0]
    elif rows and ends_mid_line and header[-1] in _LOSSES:
        rows[-1][1][-1] = ""  # The row still gives a time, but this number may lack digits.
    evals: list[Eval] = []
    for line, cells in rows:
        where = f"{path}, line {line}"
        row = _parse_row(where, header, cells, (*columns, *_LOSSES))
        if evals and row.time_sec < evals[-1].time_sec:
            raise UsageError(
                f"{where}: 'score' goes back from {evals[-1].time_sec} to {row.time_sec}. "
                "The rows must be one trial's, in the order of time."
            )
        evals.append(row)
    return EvalLog(tuple(evals), cut_line)


def _rows(path: str, text: str) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, each with its line number."""
    reader = csv.reader(io.StringIO(text, newline=""), skipinitialspace=True, strict=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {reader.line_num}: not comma-separated values ({error})."
        ) from None
    return [(line, cells) for line, cells in rows if any(cells)]


def _header(cells: list[str], column: str) -> list[str]:
    """A spreadsheet may have changed the case, and yet `F1` and `f1` may be two metrics."""
    folded = [cell.lower().replace(" ", "_") for cell in cells]
    return [
        name if name != column.lower() else cell if column in cells else column
        for cell, name in zip(cells, folded, strict=True)
    ]


def _check_header(path: str, header: list[str], required: list[str]) -> None:
    for name in required:
        if name in header:
            continue
        if any(separator in cell for cell in header for separator in ";\t|"):
            raise UsageError(
                f"{path} is not separated by commas. Save it with commas between the columns "
                "and points for decimals."
            )
        raise UsageError(f"{path} has no column {name!r} in its first row, the header.")


def _is_cut(
    header: list[str], cells: list[str], columns: tuple[str, ...], ends_mid_line: bool
) -> bool:
    if any(header[len(cells) :]):
        return True
    if not ends_mid_line or header[-1] not in columns:
        return False
    # A perplexity of 22.4 cut to "2" would meet any target. The loss beside it can vouch for it.
    row = dict(zip(header, cells, strict=False))
    try:
        ppl = math.exp(float(row["validation/loss"]))
        whole = math.isclose(float(row["validation/ppl"]), ppl, rel_tol=1e-6)
    except (KeyError, ValueError, OverflowError):
        return True
    return not (whole and header[-1] == "validation/ppl")


def _parse_row(where: str, header: list[str], cells: list[str], columns: tuple[str, ...]) -> Eval:
    if any(header[len(cells) :]) or any(cells[len(header) :]):
        raise UsageError(f"{where} has {len(cells)} values, but the header has {len(header)}.")
    row = dict(zip(header, cells, strict=False))
    numbers = []
    for name in columns:
        try:
            numbers.append(float(row.get(name) or "nan"))
        except ValueError:
            raise UsageError(
                f"{where}: {name!r} is {row[name][:40]!r}, not a plain number such as 1234.5."
            ) from None
    if not 0 <= numbers[0] < math.inf:
        raise UsageError(f"{where}: 'score' is {row['score']!r}, not a time in seconds.")
    return Eval(*numbers)
