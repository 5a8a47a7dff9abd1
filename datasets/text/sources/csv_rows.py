"""CSV and TSV files with a header, one document a row."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from timetrial.datasets.text.sources import source, text
from timetrial.datasets.text.sources.source import bad_input, checked_text, find_field

_DELIMITERS = ",;\t|"
_NO_CELLS = re.compile(r'[\s,;|"]*|"?sep=."?\s*', re.IGNORECASE)  # Or a spreadsheet's hint.


def read(path: Path, field: str, encoding: str | None) -> Iterator[str]:
    csv.field_size_limit(max(csv.field_size_limit(), source.MAX_DOCUMENT_CHARS))
    lines = _lines(path, encoding)
    start, first = next(
        ((number, line) for number, line in enumerate(lines, 1) if not _NO_CELLS.fullmatch(line)),
        (0, ""),
    )
    if not first:
        return
    number = start
    try:
        delimiter = _delimiter(first, field, "\t" if ".tsv" in path.name.lower() else ",")
        rows = csv.reader(
            itertools.chain([first], lines),
            delimiter=delimiter,
            skipinitialspace=first.count(f"{delimiter} ") == first.count(delimiter) > 0,
            strict=True,
        )
        header = next(rows)
        column = _column(header, field)
        number = start + rows.line_num
        for row in rows:
            # Files joined with `cat` repeat their header.
            if "".join(row).strip() and (row != header or len(header) == 1):
                _check_width(row, header, delimiter)
                yield checked_text(row[column])
            number = start + rows.line_num
    except csv.Error as error:
        cause = (
            f"invalid CSV in the row that starts here ({error}). "
            'A cell that starts with " must end with one, and double each " inside it'
        )
        raise bad_input(f"{path}, line {number}", cause) from None
    except ValueError as error:
        raise bad_input(f"{path}, line {number}", error) from None


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    for number, line in text.lines(path, encoding):
        text.check_decoded(line, path, number, encoding)
        yield line


def _delimiter(header: str, field: str, usual: str) -> str:
    """The one that sets the field apart, or else the one that gives the most columns."""

    def merit(delimiter: str) -> tuple[bool, int]:
        names = next(csv.reader([header], delimiter=delimiter, skipinitialspace=True))
        return field.lower() in [name.strip().lower() for name in names], len(names)

    return max(usual + _DELIMITERS, key=merit)


def _column(header: list[str], field: str) -> int:
    try:
        name = find_field(header, field)
    except ValueError as error:
        raise ValueError(f"the first row must name the columns, and has {error}") from None
    if header.count(name) > 1:
        raise ValueError(f"{header.count(name)} columns are named {name!r}. Rename the others")
    return header.index(name)


def _check_width(row: list[str], header: list[str], delimiter: str) -> None:
    """Any other width means that a text was cut, or that the columns have shifted."""
    if len(row) != len(header):
        raise ValueError(
            f"the header has {len(header)} cells and this row {len(row)}. "
            f"A text with {delimiter!r} or a line break needs double quotes around it"
        )
