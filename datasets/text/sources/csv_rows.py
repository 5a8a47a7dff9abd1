"""CSV and TSV files with a header, one document a row."""

import functools
from collections.abc import Iterator
from pathlib import Path

from timetrial.datasets import tables
from timetrial.datasets.text.sources import text
from timetrial.datasets.text.sources.source import bad_input, checked_text, find_field


def read(path: Path, field: str, encoding: str | None) -> Iterator[str]:
    lines = functools.partial(_lines, encoding=encoding)
    table = tables.read(path, {tables.name_of(field)}.issubset, lines, holds_documents=True)
    if not table.header:
        return
    line = table.start
    try:
        column = _column(table.header, field)
        for line, cells in table.rows():  # noqa: B007
            yield checked_text(cells[column])
    except ValueError as error:
        raise bad_input(f"{path}, line {line}", error) from None


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    for number, line in text.lines(path, encoding):
        text.check_decoded(line, path, number, encoding)
        yield line


def _column(header: tuple[str, ...], field: str) -> int:
    try:
        name = find_field(header, field)
    except ValueError as error:
        raise ValueError(f"the first row must name the columns, and has {error}") from None
    if header.count(name) > 1:
        raise ValueError(f"{header.count(name)} columns are named {name!r}. Rename the others")
    return header.index(name)
