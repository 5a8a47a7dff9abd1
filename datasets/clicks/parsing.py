"""Turns one text file of rows into one binary file, in a stream."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.datasets import split_files

#: AlgoPerf hashes each of Criteo's columns into a range of its own.
CRITEO_RANGES = (
    *(39884406, 39043, 17289, 7420, 20263, 3, 7120, 1543, 63, 38532951, 2953546, 403346, 10),
    *(2208, 11938, 155, 4, 976, 14, 39979771, 25641295, 39664984, 585935, 12972, 108, 36),
)
#: A float32 holds every whole number up to this.
EXACT_RANGE = 2**24
_BLOCK_BYTES = 2**22


@dataclasses.dataclass(frozen=True)
class Columns:
    """What follows the label."""

    numbers: int
    categories: int
    #: Criteo's rules: -1 means missing, a negative number counts as 0, and its own ranges.
    is_criteo: bool = False

    @property
    def row(self) -> np.dtype:
        parts = [("dense", "<f4", (self.numbers,)), ("ids", "<u4", (self.categories,))]
        return np.dtype([*parts, ("label", "u1")])


def convert(source: Path, destination: Path, columns: Columns) -> None:
    """The destination appears whole or not at all."""
    import pyarrow

    partial = destination.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            for block in _blocks(source, columns):
                file.write(_rows(block, columns).data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(destination)
    except (ValueError, pyarrow.ArrowException) as error:
        raise UsageError(
            f"can't read {source}: {str(error)[:300]}\nA row is a label of 0 or 1, "
            f"`model.dense_features` ({columns.numbers}) numbers and `model.categorical_features` "
            f"({columns.categories}) categories."
        ) from None
    finally:
        partial.unlink(missing_ok=True)


def _blocks(source: Path, columns: Columns) -> Iterator[Any]:
    import pyarrow
    from pyarrow import csv

    is_csv, first = source.suffix.lower() == ".csv", next(split_files.rows(source), None)
    if first is None:
        return
    place, (label, *_) = first
    has_header = label[:1].isalpha() and not columns.is_criteo
    kinds = [pyarrow.float64()] * (1 + columns.numbers) + [pyarrow.binary()] * columns.categories
    types = {str(number): kind for number, kind in enumerate(kinds)}
    yield from csv.open_csv(
        source,
        csv.ReadOptions(
            use_threads=False,
            block_size=_BLOCK_BYTES,
            skip_rows=int(place.rpartition(" ")[2]) if has_header else 0,
            column_names=list(types),
        ),
        csv.ParseOptions(
            delimiter="," if is_csv else "\t",
            quote_char='"' if is_csv else False,
            invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
        ),
        csv.ConvertOptions(column_types=types),
    )


def _rows(block: Any, columns: Columns) -> np.ndarray:
    rows, numbers = np.empty(block.num_rows, columns.row), 1 + columns.numbers
    labels = block[0].to_numpy(zero_copy_only=False)
    for label in labels[(labels != 0) & (labels != 1)][:1]:
        raise ValueError(f"a row has the label {label:g}")
    values = np.stack([each.fill_null(0).to_numpy() for each in block.columns[1:numbers]], axis=1)
    if not np.isfinite(values).all():
        raise ValueError("a number is infinite")
    values = values.clip(min=0) if columns.is_criteo else values
    rows["label"], rows["dense"] = labels, np.sign(values) * np.log1p(abs(values))
    ids = [_ids(each, n, columns.is_criteo) for n, each in enumerate(block.columns[numbers:])]
    rows["ids"] = np.stack(ids, axis=1)
    return rows


def _ids(column: Any, number: int, is_criteo: bool) -> np.ndarray:
    """Each distinct value is hashed once, with its column's number."""
    from farmhash import Fingerprint64

    encoded, suffix = column.dictionary_encode(), b"%d" % number
    values = encoded.dictionary.to_pylist()
    if is_criteo:
        keys = (b"00000000" + suffix if v in (b"", b"-1") else v + suffix for v in values)
    else:
        keys = (value.strip() + b"\t" + suffix for value in values)
    hashes = np.fromiter(map(Fingerprint64, keys), np.uint64, len(values))
    size = CRITEO_RANGES[number] if is_criteo else EXACT_RANGE
    return (hashes % np.uint64(size)).astype(np.uint32)[encoded.indices.to_numpy()]
