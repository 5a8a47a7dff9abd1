"""Parquet and Arrow files, and the folders that Hugging Face's `save_to_disk` writes."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from timetrial.common.errors import UsageError, require
from timetrial.datasets import host
from timetrial.datasets.text.sources import splits
from timetrial.datasets.text.sources.source import Part, bad_input, checked_text, find_field

_BATCH_ROWS = 256
_SHARDS = "state.json"
_SPLITS = "dataset_dict.json"
_BY_PRODUCT = re.compile(r"cache-.*\.arrow")  # What `map` and `shuffle` leave in the folder.
_FILE_MAGIC = b"ARROW1"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


@contextlib.contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    pyarrow, parquet = require("pyarrow", "data"), require("pyarrow.parquet", "data")
    try:
        # Buffered reads keep memory flat when a file is one huge row group.
        with parquet.ParquetFile(
            path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        ) as file:
            yield file
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise bad_input(path, error) from None


def parquet_part(path: Path, field: str) -> Part:
    """Reads only the footer, and refuses a file that lacks the column."""
    with open_parquet(path) as file:
        name = find_field(file.schema_arrow.names, field)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        chunks = (group.column(index) for group in groups for index in range(group.num_columns))
        size = sum(c.total_uncompressed_size for c in chunks if c.path_in_schema == name)
    return Part(str(path), host.file_version(path), size, lambda: read_parquet(path, field))


def count_parquet_rows(path: Path) -> int:
    with open_parquet(path) as file:
        return file.metadata.num_rows


def read_parquet(path: Path, field: str) -> Iterator[str]:
    with open_parquet(path) as file:
        name = find_field(file.schema_arrow.names, field)
        batches = file.iter_batches(_BATCH_ROWS, columns=[name], use_threads=False)
        values = (value for batch in batches for value in batch.column(name).to_pylist())
        yield from _checked_rows(path, values)


def _checked_rows(path: Path, values: Iterable[object]) -> Iterator[str]:
    """The texts of a table's column."""
    for row, value in enumerate(values, 1):
        try:
            yield checked_text(value)
        except ValueError as error:
            raise bad_input(f"{path}, row {row}", error) from None


def read_arrow(path: Path, field: str) -> Iterator[str]:
    pyarrow = require("pyarrow", "data")
    try:
        with pyarrow.OSFile(str(path)) as file:
            ending = file.read_at(8, max(0, file.size() - 8))
            file.seek(0)
            if ending.endswith(_FILE_MAGIC):
                reader = pyarrow.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            elif ending == _END_OF_STREAM:
                batches = reader = pyarrow.ipc.open_stream(file)
            else:  # The library would take a stream cut between two batches for a whole one.
                raise ValueError("the file is truncated, or in another format")
            name = find_field(reader.schema.names, field)
            yield from _checked_rows(path, _values(batches, name))
    except (OSError, ValueError, KeyError, pyarrow.ArrowException) as error:
        raise bad_input(f"can't read {path} as Arrow", error) from None


def _values(batches: Iterator[Any], name: str) -> Iterator[object]:
    for batch in batches:
        column = batch.column(name)
        column.validate(full=True)  # Nothing else keeps a damaged offset inside its buffer.
        for start in range(0, len(column), _BATCH_ROWS):
            yield from column.slice(start, _BATCH_ROWS).to_pylist()


def saved_shards(paths: Sequence[Path], base: Path) -> list[Path]:
    """Those of the files found under `base` that hold a data set's rows, if none is missing."""
    folders = {path.parent for path in paths}
    for parent in sorted({base, *(folder.parent for folder in folders if folder != base)}):
        if (parent / _SPLITS).is_file():
            folders -= _other_splits(parent)
    kept = {path for path in paths if path.parent in folders}
    for folder in sorted(folders):
        if (folder / _SHARDS).is_file():
            kept -= set(folder.iterdir()) - _listed_shards(folder)
    return sorted(path for path in kept if not _BY_PRODUCT.fullmatch(path.name))


def _other_splits(folder: Path) -> set[Path]:
    """The folders in a DatasetDict that are neither for training, validation nor test."""
    names = _listed(folder / _SPLITS, lambda saved: saved["splits"])
    for name in names:
        _listed_shards(folder / name)
    found = {name: splits.word_in(name) for name in names}
    if "train" in found.values() and (others := [name for name in names if not found[name]]):
        host.notify(f"Splits left out of {folder}: {', '.join(others)}.")
        names = [name for name in names if found[name]]
    return {path for path in folder.iterdir() if path.name not in names}


def _listed_shards(folder: Path) -> set[Path]:
    def names(state: Any) -> list[str]:
        if state.get("_indices_data_files"):
            raise ValueError("its rows are chosen by an index. Load it and save it again")
        return [entry["filename"] for entry in state["_data_files"]]

    shards = {folder / name for name in _listed(folder / _SHARDS, names)}
    if missing := [path for path in shards if not path.is_file()]:
        raise UsageError(f"{min(missing)} is missing, though {_SHARDS} lists it.")
    return shards


def _listed(path: Path, names: Callable[[Any], list[str]]) -> list[str]:
    try:
        return [str(name) for name in names(json.loads(path.read_bytes()))]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise bad_input(f"can't read {path} as part of a `save_to_disk` folder", error) from None
