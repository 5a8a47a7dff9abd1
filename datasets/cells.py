"""What a table's cell means, however a spreadsheet spelled it. No cell has spaces around it."""

import collections
import math
import re
import unicodedata
from collections.abc import Iterable

#: In lower case, as R, pandas, Arrow, databases and spreadsheets write a missing value.
MISSING = frozenset(
    {"", "na", "n/a", "<na>", "#n/a", "#na", "#n/a n/a", "nan", "-nan", "null", "none"}
    | {"1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan"}
)
_TRUTHS = {"false": 0.0, "true": 1.0, "no": 0.0, "yes": 1.0}
#: The categories that are other words for one. `None` is often a category of its own.
SPELLINGS = dict.fromkeys(MISSING - {"none"}, "") | {"false": "0", "true": "1"}
_GAPS = " '\u2019\u00a0\u202f"
#: By decimal mark: what separates thousands.
_SEPARATORS = {".": f",{_GAPS}", ",": f".{_GAPS}"}
_NUMBER = {
    mark: re.compile(
        rf"[-+\u2212]?((\d+|[1-9]\d?\d?([{gaps}]\d\d\d)+)([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?",
        re.ASCII | re.IGNORECASE,
    )
    for mark, gaps in _SEPARATORS.items()
}
_TO_PLAIN = {mark: str.maketrans(f"{mark}\u2212", ".-", gaps) for mark, gaps in _SEPARATORS.items()}
_NO_FRACTION = re.compile(r"(?<=\d)\.0*$")


def label(cell: str) -> float:
    """0, 1, or NaN for a missing one. Anything else raises ValueError."""
    if (lower := _bare(cell).lower()) in MISSING:
        return math.nan
    try:
        value = _TRUTHS[lower] if lower in _TRUTHS else float(lower.replace(",", "."))
    except ValueError:
        value = math.nan
    if value not in (0, 1):
        raise ValueError("A label is 0 or 1, or false or true")
    return abs(value)


def number(cell: str, mark: str | None) -> float:
    """NaN for a missing one. `mark` is the file's decimal mark, if that is known."""
    if not (readings := _readings(cell := _bare(cell), mark)):
        if (lower := cell.lower()) in MISSING or lower in _TRUTHS:
            return _TRUTHS.get(lower, math.nan)
        if _readings(cell):
            raise ValueError(f"The file's other numbers have the decimal mark {mark!r}")
        raise ValueError("That isn't a finite number")
    if len(readings) > 1:
        raise ValueError(
            f'That may be {" or ".join(sorted(readings))}. Set `data.decimal` to "." or ","'
        )
    if math.isinf(value := float(readings.pop())):
        raise ValueError("That isn't a finite number")
    return value


def is_number(cell: str) -> bool:
    return bool(_readings(_bare(cell))) or cell.lower() in _TRUTHS


def category(cell: str, mark: str | None) -> str:
    """One spelling for `3`, `3.0` and `3,0`, for `1` and `True`, and for `NA` and nothing."""
    cell = unicodedata.normalize("NFC", _bare(cell))
    if (known := SPELLINGS.get(cell.lower())) is not None:
        return known
    if cell.isalnum():  # Such as `007` or `1E5`.
        return cell
    readings = _readings(cell, mark) or _readings(cell)
    return _NO_FRACTION.sub("", readings.pop()) if len(readings) == 1 else cell


def decimal_mark(numbers: Iterable[str]) -> str | None:
    """The one that most of the cells need, as `1,5` and `1.234,0` do and `1,234` doesn't."""
    fitting = ([m for m in _NUMBER if _NUMBER[m].fullmatch(_bare(cell))] for cell in numbers)
    votes = collections.Counter(marks[0] for marks in fitting if len(marks) == 1)
    return max(votes, key=votes.__getitem__, default=None)


def _readings(cell: str, mark: str | None = None) -> set[str]:
    """The numbers that it may be, as `float` reads them."""
    return {cell.translate(_TO_PLAIN[m]) for m in mark or _NUMBER if _NUMBER[m].fullmatch(cell)}


def _bare(cell: str) -> str:
    """Between tabs, a spreadsheet quotes a cell that has a comma."""
    return cell[1:-1] if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell
