"""Which columns of a user's tables are the label, the numbers and the categories."""

import collections
import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from timetrial.common.errors import UsageError
from timetrial.datasets import cells, tables
from timetrial.datasets.clicks.parsing import Columns, Own
from timetrial.datasets.tables import Table

_LABELS = ("label", "labels", "target", "click", "clicked", "is_click")
_SAMPLED_ROWS = 1000
#: A number with a unit, a currency or an accountant's sign, which mustn't pass for a category.
_DRESSED = re.compile(r"(\W{0,3}|[A-Z]{3} )\d[\d., ]*\D{0,12}")

#: The first rows' cells that aren't missing, by column.
_Sample = Mapping[str, Sequence[str]]


def choose(paths: Sequence[Path], shape: Columns, keys: Mapping[str, Any]) -> dict[Path, Own]:
    """The first file with a header decides. `keys` are those under [data]."""
    width, labels = 1 + shape.numbers + shape.categories, tables.names_in(keys.get("label", ()))
    found = [_table(path, width, labels or _LABELS) for path in paths]
    first = next((table for table in found if table.has_header), None)
    if not first and (named := sorted(set(keys) - {"decimal"})):
        raise UsageError(f"`data.{named[0]}` names columns, and {paths[0]} has no header.")
    header = first.header if first else ("label", *(f"column {n}" for n in range(2, width + 1)))
    while header and not header[-1].strip():
        header = header[:-1]
    found = [
        each if each.has_header else dataclasses.replace(each, header=header) for each in found
    ]
    samples = {table.path: _sample(table) for table in found}
    names = _chosen(first, samples[first.path], shape, keys) if first else list(header)
    chosen, marks = {}, dict[str, str | None]()
    for table in found:
        numbers = (cell for n in names[1 : 1 + shape.numbers] for cell in samples[table.path][n])
        mark = keys.get("decimal") or _decimal_mark(table, [*numbers], marks.get(table.delimiter))
        marks[table.delimiter] = mark
        chosen[table.path] = Own(table, tuple(names), shape, mark)
        for name in names:
            table.column(name)
    return chosen


def _table(path: Path, width: int, labels: Sequence[str]) -> Table:
    def is_no_title(names: list[str]) -> bool:
        is_wide = sum(map(bool, names)) > max(width // 2, 1)
        has_label = len(names) > 1 and bool({*labels} & {*names})
        return is_wide or has_label or any(map(_is_label, names[:1]))

    table = tables.read(path, is_no_title)
    names = [name for name in table.names if name]
    if len(names) > 2 and names in ([str(n + k) for n in range(len(names))] for k in (0, 1)):
        raise UsageError(
            f"{path}, line {table.start}: {', '.join(names[:5])} may be a row or the columns' "
            "numbers. Put the columns' names in its place, or above it if it is a row."
        )
    is_row = not names or _is_label(table.names[0])
    is_row |= any(map(cells.is_number, names)) and not {*labels} & {*names}
    return dataclasses.replace(table, has_header=not is_row)


def _sample(table: Table) -> dict[str, list[str]]:
    sample = collections.defaultdict[str, list[str]](list)
    names = table.names
    for _, row in itertools.islice(table.rows(), _SAMPLED_ROWS):
        for name, cell in zip(names, map(str.strip, row), strict=False):
            if cell.lower() not in cells.MISSING:
                sample[name].append(cell)
    return sample


def _chosen(table: Table, sample: _Sample, shape: Columns, keys: Mapping[str, Any]) -> list[str]:
    """The label, the numbers and the categories."""
    given = {key: tables.names_in(keys[key]) for key in keys if key != "decimal"}
    named = [name for names in given.values() for name in names]
    for name in named:
        table.column(name)
        if named.count(name) > 1:
            raise UsageError(f"[data] names the column {name!r} twice.")
    free = [name for name in table.names if name and name not in named]
    (label,) = given.get("label") or [_label(table, free, sample)]
    free = [name for name in free if name != label]
    numbers, categories = given.get("numbers"), given.get("categories")
    if numbers is None and categories is None:
        if len(free) != shape.numbers + shape.categories:
            raise UsageError(
                f"beside its label {label!r}, {table.path} has {len(free)} columns: "
                f"{tables.listed(free)}. `model.dense_features` is {shape.numbers} and "
                f"`model.categorical_features` is {shape.categories}. Change those, or list "
                "columns in `data.ignore`."
            )
        is_first = next(name for name in table.names if name in (label, *free)) == label
        numbers = _numbers(table, free, sample, shape.numbers, is_first)
    if numbers is None:
        numbers = free
    if categories is None:
        categories = [name for name in free if name not in numbers]
    for kind, names, key, count in (
        ("numbers", numbers, "dense_features", shape.numbers),
        ("categories", categories, "categorical_features", shape.categories),
    ):
        if len(names) != count:
            raise UsageError(
                f"the {kind} of {table.path} are {tables.listed(names)}, and `model.{key}` is "
                f"{count}. Change that, or list {count} in `data.{kind}`."
            )
    return [label, *numbers, *categories]


def _label(table: Table, names: Sequence[str], sample: _Sample) -> str:
    """The one with a label's name, or else the first if no other looks like a label."""
    # With -1, so that labels of that convention are refused and not passed over.
    alike = [n for n in names if sample[n] and all(_is_label(c.lstrip("-")) for c in sample[n])]
    known = (*_LABELS, "y", "class")
    named = [name for name in alike if name in known] or [n for n in names if n in _LABELS]
    if len(named) == 1:
        return named[0]
    rivals = [name for name in alike if name != names[0] and len({*sample[name]}) > 1]
    if names and not (named or rivals):
        return names[0]
    raise UsageError(
        f"it isn't clear which column of {table.path} is the label. Of {tables.listed(names)}, "
        f"these hold only 0 and 1: {tables.listed(alike)}. Name the column `label`, or set "
        "`data.label` in the workload file."
    )


def _numbers(
    table: Table, names: Sequence[str], sample: _Sample, count: int, follow_label: bool
) -> list[str]:
    """Those that hold numbers. Categories may too, and then the numbers must come first."""

    def is_mostly(name: str, test: Callable[[str], object]) -> bool:
        """Not all, so that a bad cell is named with its line."""
        return 2 * len([*filter(test, sample[name])]) >= len(sample[name])

    numeric = [name for name in names if is_mostly(name, cells.is_number)]
    leading, others = list(names[:count]), [name for name in names if name not in numeric]
    dressed = [name for name in others if is_mostly(name, _DRESSED.fullmatch)]
    if len(numeric) == count and (numeric == leading or not dressed):
        return numeric
    has_fractions = {n: any("." in cells.category(c, None) for c in sample[n]) for n in numeric}
    if follow_label and numeric[:count] == leading:
        is_swapped = any(has_fractions[name] for name in numeric[count:])
        if not is_swapped or all(has_fractions[name] for name in leading):
            return leading
    texts = (f"{name!r} has {_text_in(sample[name])!r}" for name in (*dressed, *others))
    raise UsageError(
        f"`model.dense_features` is {count}, and the columns of {table.path} that hold numbers "
        f"are: {'; '.join([tables.listed(numeric), *itertools.islice(texts, 1)])}. List in "
        "`data.numbers` those that aren't categories."
    )


def _text_in(column: Sequence[str]) -> str:
    return next(cell for cell in column if not cells.is_number(cell))


def _decimal_mark(table: Table, numbers: Sequence[str], elsewhere: str | None) -> str | None:
    """`elsewhere` is that of a file with the same delimiter. None leaves `1,234` an error."""
    may_be_comma = table.delimiter == ";" or any("," in cell for cell in numbers)
    return cells.decimal_mark(numbers) or (elsewhere if may_be_comma else ".")


def _is_label(cell: str) -> bool:
    try:
        return not math.isnan(cells.label(cell))
    except ValueError:
        return False
