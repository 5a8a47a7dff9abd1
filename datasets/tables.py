"""Reads CSV and TSV files as people and spreadsheets save them, by the names of their columns."""

import contextlib
import csv
import dataclasses
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from timetrial.common.errors import UsageError
from timetrial.datasets import split_files
from timetrial.datasets.ledger import Spot

MAX_CELL_CHARS = 2**24
#: The header must be among so many first lines that aren't blank.
_HEAD_LINES = 40
_DELIMITERS = ",;\t|"
_HINT = re.compile(r'"?sep=([^\w "])"?[\s,;]*', re.IGNORECASE)
UNDECODED = re.compile("[\0\udc80-\udcff]")  # An escaped byte, or the zeros of UTF-16.
_DOUBLED_QUOTES = re.compile(r'"[^"]*(""[^"]*)+"')
_INDEX = re.compile(r"unnamed: \d+")  # What pandas calls a column that had no name.
_QUOTING = 'A cell that starts with " must end with one, and double each " inside it.'

#: A row's first line, and its cells.
Row = tuple[int, list[str]]


def utf8_lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8", errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if ("\0" in line or not line.isascii()) and UNDECODED.search(line):
                    raise UsageError(f"{path}, line {number} is not in UTF-8. Save the file so.")
                yield line.lstrip("\ufeff")  # Files joined with `cat` keep their byte-order marks.
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}.") from None


def name_of(cell: str) -> str:
    """A column's name as it is compared. An unnamed column's is empty."""
    name = " ".join(cell.split()).lower()
    return "" if _INDEX.fullmatch(name) else name


def names_in(value: str | Iterable[str]) -> list[str]:
    """A key under [data] names one column, or a list of them."""
    return [name_of(name) for name in ([value] if isinstance(value, str) else value)]


@dataclasses.dataclass(frozen=True)
class Table:
    path: Path
    delimiter: str
    #: Otherwise quotes are a sentence's own, as is usual with tabs.
    is_quoted: bool
    skips_spaces: bool
    header: tuple[str, ...]
    #: The line of the header, or of the first row if the file has no header of its own.
    start: int
    has_header: bool = True
    #: The lines above `start` that have text.
    titles: tuple[int, ...] = ()
    #: Whether its cells are documents, which may have any number of lines.
    holds_documents: bool = False
    lines: Callable[[Path], Iterable[str]] = dataclasses.field(default=utf8_lines, repr=False)

    @property
    def names(self) -> list[str]:
        return [name_of(cell) for cell in self.header]

    def column(self, name: str, key: str = "") -> int:
        """`key` is the one under [data] that chooses this column."""
        if (count := self.names.count(name_of(name))) > 1:
            raise UsageError(f"{self.path} has {count} columns named {name!r}. Rename the others.")
        if not count:
            advice = f" `data.{key}` in the workload file names another column." * bool(key)
            raise UsageError(
                f"{self.path} has no column {name!r}. Its header, on line {self.start}, is: "
                f"{listed(self.header)}.{advice}"
            )
        return self.names.index(name_of(name))

    def rows(self) -> Iterator[Row]:
        """Those that aren't blank or the header, each with a cell for every named column."""
        header = _stripped(self.header)
        named = max((n for n, cell in enumerate(header, 1) if cell), default=0)
        widths, is_first = {len(header), named}, True
        for line, cells in itertools.islice(self._parsed(named), self.has_header, None):
            # Files joined with `cat` repeat their header.
            if cells[0].strip() == header[0] and named > 1 and _stripped(cells) == header:
                continue
            # An empty cell too many is a spreadsheet's if the first row has it, and else a shift.
            if is_first and len(cells) > len(header):
                widths.add(len(cells))
            is_first = False
            if len(cells) not in widths or "".join(cells[len(header) :]).strip():
                expected = "the header has" if self.has_header else "a row needs"
                raise UsageError(
                    f"{self.path}, line {line}: {expected} {len(header)} cells and this row "
                    f"{len(cells)}. {self._advice()}"
                )
            yield line, cells

    def _advice(self) -> str:
        if not self.is_quoted:
            return "A cell can't hold a tab or a line break."
        return f"A text with {self.delimiter!r} or a line break needs double quotes around it."

    def _parsed(self, width: int) -> Iterator[Row]:
        lines = itertools.islice(self.lines(self.path), self.start - 1, None)
        reader = _reader(lines, self.delimiter, self.is_quoted, self.skips_spaces, strict=True)
        line, checks_quotes = self.start, width > 1
        try:
            for cells in reader:
                after = self.start + reader.line_num
                if after > line + 1 and checks_quotes:
                    self._check_quotes(cells, width, line, after - 1)
                    # What quoted one document's line breaks did so for the others too.
                    checks_quotes = not self.holds_documents
                if (text := "".join(cells)) and not text.isspace():
                    is_plain = self.is_quoted or '""' not in text
                    yield line, cells if is_plain else [*map(_unquoted, cells)]
                line = after
        except csv.Error as error:
            raise UsageError(
                f"{self.path}, line {line}: invalid CSV in the row that starts here ({error}). "
                f"{_QUOTING}"
            ) from None

    def _check_quotes(self, cells: list[str], width: int, first: int, last: int) -> None:
        """Two stray quotes are valid CSV: one cell, which holds all the rows between them."""
        lines = [line.lstrip() for line in self.delimiter.join(cells).split("\n") if line.strip()]
        # In a sentence, unlike between cells, a space follows a comma.
        spaced = self.holds_documents or width < 3
        counts = (
            line.count(self.delimiter) - spaced * line.count(f"{self.delimiter} ") for line in lines
        )
        if sum(count >= width - 1 for count in counts) > max(len(lines) // 2, 1):
            raise UsageError(
                f"{self.path}, line {first}: a quote opens here and closes on line {last}, and "
                f"the lines look like rows of their own. {_QUOTING} If they are one cell, remove "
                "its line breaks."
            )


def read(
    path: Path,
    is_header: Callable[[list[str]], bool],
    lines: Callable[[Path], Iterable[str]] = utf8_lines,
    holds_documents: bool = False,
) -> Table:
    """Its header is the first row whose names pass `is_header`, or else the very first."""
    filled = (each for each in enumerate(lines(path), 1) if each[1].strip())
    head = list(itertools.islice(filled, _HEAD_LINES))
    delimiters = ("\t" if ".tsv" in path.name.lower() else ",") + _DELIMITERS
    if head and (hint := _HINT.fullmatch(head[0][1])):
        delimiters, head = hint[1], head[1:]

    def attempt(delimiter: str) -> tuple[tuple[bool, int, int], Table]:
        rows = _head(head, delimiter) or [(1, [])]
        searched = rows[:1] if holds_documents else rows
        found = [n for n, (_, cells) in enumerate(searched) if is_header([*map(name_of, cells)])]
        (start, cells), *below = rows[min(found, default=0) :]
        text, spaces = dict(head).get(start, ""), f"{delimiter} "
        table = Table(
            path,
            delimiter,
            is_quoted=delimiter != "\t" or holds_documents or '\t"' in f"\t{text}",
            skips_spaces=not holds_documents or text.count(spaces) == text.count(delimiter) > 0,
            header=tuple(cells),
            start=start,
            titles=tuple(line for line, _ in rows if line < start),
            holds_documents=holds_documents,
            lines=lines,
        )
        alike = sum(len(other) == len(cells) > 1 for _, other in below)
        return (bool(found), alike, len(cells)), table

    return max(map(attempt, dict.fromkeys(delimiters)), key=lambda each: each[0])[1]


def with_columns(splits: Mapping[str, Sequence[Path]], /, **columns: str) -> dict[str, list[Table]]:
    """Each split's tables. All need the columns, each given under its key of [data]."""
    wanted = {name_of(name) for name in columns.values()}
    if len(wanted) < len(columns):
        raise UsageError(f"`data.{'` and `data.'.join(columns)}` must name different columns.")
    found = {name: [read(path, wanted.issubset) for path in each] for name, each in splits.items()}
    for table, (key, name) in itertools.product(itertools.chain(*found.values()), columns.items()):
        table.column(name, key)
    return found


def find(folder: Path, needs: str) -> split_files.Found:
    """`needs` completes "... needs train.csv and validation.csv, with"."""
    if not (found := split_files.find(folder, "csv|tsv")).splits:
        raise UsageError(
            f"{folder} needs train.csv and validation.csv, or .tsv files, with {needs}. It has "
            f"{split_files.named(found.others, folder) or 'nothing'}."
        )
    return found


def records(tables: Iterable[Table], names: Sequence[str]) -> Iterator[tuple[Spot, list[str]]]:
    """Each row's cells in those columns, without the spaces around them."""
    for table in tables:
        columns = [table.column(name) for name in names]
        for line, cells in table.rows():
            yield Spot(table.path, line), [cells[column].strip() for column in columns]


def left_out(splits: Mapping[str, Iterable[Table]], used: Collection[str]) -> tuple[str, ...]:
    """Sentences on the lines above the headers, and on the columns but those `used`."""
    titles, columns, read = [], dict[str, str](), {"", *map(name_of, used)}
    for table in itertools.chain(*splits.values()):
        titles += [f"{table.path.name}, line {line}" for line in table.titles]
        columns |= {name: repr(name) for name in table.names if name not in read}
        for _, cells in itertools.islice(table.rows(), _HEAD_LINES):
            pairs = enumerate(zip(table.names, cells, strict=False), 1)
            unnamed = (n for n, (name, cell) in pairs if cell.strip() and not name)
            columns |= {f"#{n}": f"column {n}, which has no name" for n in unnamed}
    kinds = {"line{} above a header": titles, "column{}": list(columns.values())}
    return tuple(
        f"{len(found):,} {kind.format('s' * (len(found) > 1))}: {'; '.join(found[:20])}."
        for kind, found in kinds.items()
        if found
    )


def listed(names: Sequence[str], most: int = 20) -> str:
    more = f" and {len(names) - most:,} more" * (len(names) > most)
    return ", ".join(repr(name[:60]) for name in names[:most]) + more or "nothing"


def _reader(lines: Iterable[str], delimiter: str, quoted: bool, skips: bool, strict: bool) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARS))
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(
        lines, delimiter=delimiter, quoting=quoting, skipinitialspace=skips, strict=strict
    )


def _head(lines: Sequence[tuple[int, str]], delimiter: str) -> list[Row]:
    """The rows that aren't blank, up to any fault, which `Table.rows` will name."""
    reader = _reader((text for _, text in lines), delimiter, True, True, strict=False)
    rows, first = [], 0
    with contextlib.suppress(csv.Error):
        for cells in reader:
            if "".join(cells).strip():
                rows.append((lines[first][0], cells))
            first = reader.line_num
    return rows


def _stripped(cells: Iterable[str]) -> list[str]:
    return [cell.strip() for cell in cells]


def _unquoted(cell: str) -> str:
    """Between tabs too, pandas and spreadsheets quote a text that has quotes, and double those."""
    return cell[1:-1].replace('""', '"') if _DOUBLED_QUOTES.fullmatch(cell) else cell
