"""Turns one text file of rows into one binary file, in a stream."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.datasets import cells
from timetrial.datasets.tables import Table

#: AlgoPerf hashes each of Criteo's columns into a range of its own.
CRITEO_RANGES = (
    *(39884406, 39043, 17289, 7420, 20263, 3, 7120, 1543, 63, 38532951, 2953546, 403346, 10),
    *(2208, 11938, 155, 4, 976, 14, 39979771, 25641295, 39664984, 585935, 12972, 108, 36),
)
#: A float32 holds every whole number up to this.
EXACT_RANGE = 2**24
#: The files that `convert` writes.
ROWS, NOTES = "rows", "notes.npz"
#: A checksum weighs row n by this to the power of n, so that those of two files can be joined.
BASE = 0xD1342543DE82EF95
_BLOCK_BYTES, _BLOCK_CELLS = 2**22, 2**19


@dataclasses.dataclass(frozen=True)
class Columns:
    """What follows the label."""

    numbers: int
    categories: int

    @property
    def row(self) -> np.dtype:
        parts = [("dense", "<f4", (self.numbers,)), ("ids", "<u4", (self.categories,))]
        return np.dtype([*parts, ("label", "u1")])


class _Block(NamedTuple):
    lines: np.ndarray
    labels: np.ndarray
    #: NaN where one is missing.
    numbers: np.ndarray
    ids: np.ndarray
    #: Whether a category was taken as another spelling of it.
    is_respelled: bool = False


@dataclasses.dataclass(frozen=True)
class Criteo:
    """A terabyte in one fixed form, for which Arrow's parser is the faster one."""

    path: Path
    columns: Columns = Columns(13, len(CRITEO_RANGES))
    settings = ()

    def blocks(self) -> Iterator[_Block]:
        import pyarrow
        from pyarrow import csv

        numbers, line = 1 + self.columns.numbers, 1
        kinds = [pyarrow.float64()] * numbers + [pyarrow.binary()] * self.columns.categories
        types = {str(number): kind for number, kind in enumerate(kinds)}
        try:
            for block in csv.open_csv(
                self.path,
                csv.ReadOptions(use_threads=False, block_size=_BLOCK_BYTES, column_names=[*types]),
                csv.ParseOptions(
                    delimiter="\t",
                    quote_char=False,
                    invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
                ),
                csv.ConvertOptions(column_types=types),
            ):
                values = [each.to_numpy(zero_copy_only=False) for each in block.columns[:numbers]]
                labels, dense = values[0], np.stack(values[1:], axis=1)
                is_bad = ((labels != 0) & (labels != 1)) | np.isinf(dense).any(axis=1)
                for row in np.flatnonzero(is_bad)[:1]:
                    cause = f"the label {labels[row]:g}, or an infinite number"
                    raise ValueError(f"row {line + row} has {cause}")
                ids = np.stack([*itertools.starmap(self._ids, enumerate(block.columns[numbers:]))])
                yield _Block(line + np.arange(len(labels)), labels, dense.clip(min=0), ids.T)
                line += len(labels)
        except (ValueError, pyarrow.ArrowException) as error:
            raise UsageError(
                f"can't read {self.path}: {str(error)[:300]}\nA row of Criteo's is a label of 0 or "
                "1, 13 numbers and 26 categories, with tabs between them."
            ) from None

    @staticmethod
    def _ids(number: int, column: Any) -> np.ndarray:
        """Each distinct value is hashed once, with its column's number. -1 means missing."""
        from farmhash import Fingerprint64

        encoded, suffix = column.dictionary_encode(), b"%d" % number
        values = encoded.dictionary.to_pylist()
        keys = (b"00000000" + suffix if v in (b"", b"-1") else v + suffix for v in values)
        hashes = np.fromiter(map(Fingerprint64, keys), np.uint64, len(values))
        ids = (hashes % np.uint64(CRITEO_RANGES[number])).astype(np.uint32)
        return ids[encoded.indices.to_numpy()]


@dataclasses.dataclass(frozen=True)
class Own:
    """A user's table."""

    table: Table
    #: The label, the numbers and the categories.
    names: tuple[str, ...]
    columns: Columns
    decimal_mark: str | None
    #: Up to revision 2, `3` and `3.0` were two categories.
    respells: bool = True

    @property
    def path(self) -> Path:
        return self.table.path

    @property
    def settings(self) -> tuple[Any, ...]:
        """What decides the rows, beside the file itself."""
        borrowed = () if self.table.has_header else self.table.header
        return self.names, self.columns, self.decimal_mark, self.respells, borrowed

    def blocks(self) -> Iterator[_Block]:
        number = functools.partial(cells.number, mark=self.decimal_mark)
        plain = r"^-?\d{1,30}(\.\d+)?$" if self.decimal_mark == "." else r"^-?\d{1,30}$"
        parsers: list[tuple[Any, str]] = [(_label, "^[01]$")]
        parsers += [(number, plain)] * self.columns.numbers
        for lines, columns in self._encoded():
            labels, *numbers = (
                self._parsed(*parser, name, column, lines)
                for parser, name, column in zip(parsers, self.names, columns, strict=False)
            )
            categories = itertools.starmap(self._ids, enumerate(columns[len(parsers) :]))
            ids, changes = zip(*categories, strict=True)
            yield _Block(lines, labels, np.stack(numbers, 1), np.stack(ids, 1), any(changes))

    def _encoded(self) -> Iterator[tuple[np.ndarray, list[Any]]]:
        """A block's lines, and each column as its distinct cells and the `indices` into them."""
        import pyarrow

        places, rows = [*map(self.table.column, self.names)], self.table.rows()
        chosen, width = operator.itemgetter(*places), len(places)
        while True:
            lines, flat = [], list[str]()
            for line, row in itertools.islice(rows, _BLOCK_CELLS // width + 1):
                lines.append(line)
                flat += chosen(row)
            if not lines:
                return
            texts = pyarrow.array(flat, pyarrow.large_string())
            columns = (texts.take(np.arange(n, len(flat), width)) for n in range(width))
            yield np.array(lines), [column.dictionary_encode() for column in columns]

    def _parsed(
        self, parse: Callable[[str], float], plain: str, name: str, column: Any, lines: np.ndarray
    ) -> np.ndarray:
        """Arrow reads the cells that match `plain`, as `parse` would but faster."""
        from pyarrow import compute

        distinct, indices = column.dictionary, column.indices.to_numpy()
        is_plain = compute.match_substring_regex(distinct, plain)
        values = np.array(compute.if_else(is_plain, distinct, "0").cast("float64"))
        for n, cell in _others(distinct, is_plain):
            try:
                values[n] = parse(cell.strip())
            except ValueError as error:
                place = f"{self.path}, line {lines[np.argmax(indices == n)]}"
                raise UsageError(f"{place}: {name} is {cell[:60]!r}. {error}.") from None
        return values[indices]

    def _ids(self, number: int, column: Any) -> tuple[np.ndarray, bool]:
        """Each distinct value is hashed once, with its column's number."""
        import pyarrow
        from farmhash import Fingerprint64
        from pyarrow import compute

        distinct, suffix, is_respelled = column.dictionary, b"\t%d" % number, False
        is_plain = compute.and_not(
            compute.match_substring_regex(distinct, r"^[[:alnum:]]+$|^\pL\PM*[\pL\d]$"),
            compute.is_in(compute.ascii_lower(distinct), pyarrow.array([*cells.SPELLINGS])),
        )
        values = distinct.cast("large_binary").to_pylist()
        for n, cell in _others(distinct, is_plain):
            values[n] = written = values[n].strip()
            if self.respells:
                values[n] = cells.category(cell.strip(), self.decimal_mark).encode()
                is_respelled |= values[n] != written
        hashes = np.fromiter((Fingerprint64(value + suffix) for value in values), np.uint64)
        ids = (hashes % np.uint64(EXACT_RANGE)).astype(np.uint32)
        return ids[column.indices.to_numpy()], is_respelled


def _others(distinct: Any, is_plain: Any) -> Iterator[tuple[int, str]]:
    places = np.flatnonzero(~is_plain.to_numpy(zero_copy_only=False))
    return zip(places.tolist(), distinct.take(places).to_pylist(), strict=True)


def convert(source: Criteo | Own, folder: Path) -> None:
    from farmhash import Fingerprint64

    notes = dict.fromkeys(("checksum", "positives", "missing", "respelled"), 0)
    # The rows whose line doesn't follow the one before, with that line.
    count, latest, jumps = 0, -1, [np.empty((0, 2), np.int64)]
    with (folder / ROWS).open("wb") as file:
        for block in (block for block in source.blocks() if len(block.lines)):
            rows = np.empty(len(block.lines), source.columns.row)
            is_missing = np.isnan(block.numbers)
            values = np.where(is_missing, 0, block.numbers)
            rows["label"], rows["ids"] = block.labels, block.ids
            rows["dense"] = np.sign(values) * np.log1p(abs(values))
            file.write(rows.data)
            hashes = map(Fingerprint64, rows.view(f"V{rows.itemsize}").tolist())
            weighed = np.fromiter(hashes, np.uint64) @ np.full(len(rows), BASE, np.uint64).cumprod()
            notes["checksum"] += int(weighed) * pow(BASE, count, 2**64)
            notes["positives"] += int(rows["label"].sum())
            notes["missing"] += int(is_missing.sum())
            notes["respelled"] |= block.is_respelled
            jumped = np.flatnonzero(np.diff(block.lines, prepend=latest) != 1)
            jumps.append(np.stack((count + jumped, block.lines[jumped]), axis=1))
            count, latest = count + len(rows), block.lines[-1]
    stored: dict[str, Any] = {name: np.uint64(value % 2**64) for name, value in notes.items()}
    np.savez(folder / NOTES, count=count, jumps=np.concatenate(jumps), **stored)


def _label(cell: str) -> float:
    if math.isnan(value := cells.label(cell)):
        raise ValueError("Every row needs a label of 0 or 1")
    return value
