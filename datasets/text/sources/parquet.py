"""Parquet files with a column of text, one document a row."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from timetrial.common.errors import require
from timetrial.datasets import host
from timetrial.datasets.text.sources.source import (
    Part,
    bad_input,
    checked_rows,
    find_field,
)

_BATCH_ROWS = 256


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    pyarrow, parquet = require("pyarrow", "data"), require("pyarrow.parquet", "data")
    try:
        # Buffered reads keep memory flat when a file is one huge row group.
        with parquet.ParquetFile(
            path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        ) as file:
            yield file
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise bad_input(path, error) from None


def part(path: Path, field: str) -> Part:
    """Reads only the footer, and refuses a file that lacks the column."""
    with opened(path) as file:
        name = find_field(file.schema_arrow.names, field)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        chunks = (group.column(index) for group in groups for index in range(group.num_columns))
        size = sum(c.total_uncompressed_size for c in chunks if c.path_in_schema == name)
    return Part(str(path), host.file_version(path), size, lambda: read(path, field))


def count_rows(path: Path) -> int:
    with opened(path) as file:
        return file.metadata.num_rows


def read(path: Path, field: str) -> Iterator[str]:
    with opened(path) as file:
        name = find_field(file.schema_arrow.names, field)
        batches = file.iter_batches(_BATCH_ROWS, columns=[name], use_threads=False)
        values = (value for batch in batches for value in batch.column(name).to_pylist())
        yield from checked_rows(path, values)
