"""Rows of a label, numbers and categories, in binary files that are read at random."""

import concurrent.futures
import functools
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.datasets import host
from timetrial.datasets.examples import Batch, Examples

#: More rows than this are taken not to fit in memory, and are shuffled in runs.
MOST_SHUFFLED_SINGLY, RUN_LENGTH = 2**24, 256
# The system may make megabytes resident for each row that is touched, until they are unmapped.
_MOST_MAPPED_ROWS = 2**19
# They mostly wait for the disk, which is fastest with many requests at once.
_READING_THREADS = 16
_MOST_ROWS_PER_REQUEST = 2**13


class Rows(Examples):
    def __init__(self, files: Sequence[Path], row: np.dtype) -> None:
        sizes = [file.stat().st_size // row.itemsize for file in files]
        self._row = row
        self._pieces = [
            (file, first * row.itemsize, min(size - first, _MOST_MAPPED_ROWS))
            for file, size in zip(files, sizes, strict=True)
            for first in range(0, size, _MOST_MAPPED_ROWS)
        ]
        self._starts = np.cumsum([0, *(count for _, _, count in self._pieces)])
        self.run_length = 1 if len(self) <= MOST_SHUFFLED_SINGLY else RUN_LENGTH

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def fingerprint(self) -> str:
        raise NotImplementedError("it is computed while converting: see `cache.Converted`")

    @property
    def reads_in_parallel(self) -> bool:
        return self.run_length > 1

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Batch:
        read = self._read_runs if self.reads_in_parallel else self._read_mapped
        rows = read(indices).view(self._row)
        # AlgoPerf's target rests on this cast, which rounds those of Criteo's ids above 2**24.
        inputs = np.concatenate(
            (rows["dense"], rows["ids"]), axis=1, dtype=np.float32, casting="unsafe"
        )
        return {"inputs": inputs, "targets": rows["label"].astype(np.float32)}

    def _read_runs(self, indices: np.ndarray) -> np.ndarray:
        """A request for each run of neighbours. A mapping would read megabytes around each."""
        size, read = self._row.itemsize, np.empty(len(indices) * self._row.itemsize, np.uint8)
        breaks = (np.diff(indices, prepend=-2) != 1) | (indices % _MOST_ROWS_PER_REQUEST == 0)
        firsts, requests = np.flatnonzero(breaks).tolist(), []
        for row, end in itertools.pairwise([*firsts, len(indices)]):
            while row < end:  # A run may go on in the next piece.
                number = self._starts.searchsorted(indices[row], "right") - 1
                path, offset, count = self._pieces[number]
                place = int(indices[row] - self._starts[number])
                stop = min(end, row + count - place)
                requests.append((path, offset + place * size, read.data[row * size : stop * size]))
                row = stop
        shares = (requests[first::_READING_THREADS] for first in range(_READING_THREADS))
        list(_readers().map(_fill, shares))
        return read

    def _read_mapped(self, indices: np.ndarray) -> np.ndarray:
        order, opaque = np.argsort(indices, kind="stable"), np.dtype(f"V{self._row.itemsize}")
        bounds, read = indices[order].searchsorted(self._starts), np.empty(len(indices), opaque)
        for number in np.flatnonzero(np.diff(bounds)).tolist():
            file, offset, count = self._pieces[number]
            # Mapped for each read, so that neither open files nor resident pages pile up.
            try:
                stored = np.memmap(file, opaque, "r", offset, count)
            except (OSError, ValueError):
                raise _damaged(file) from None
            own = order[bounds[number] : bounds[number + 1]]
            read[own] = stored[indices[own] - self._starts[number]]
        return read


def _fill(requests: Sequence[tuple[Path, int, memoryview]]) -> None:
    """Fills each buffer from that offset of that file, and has the system read no more."""
    for path, offset, buffer in requests:
        try:
            file = os.open(path, os.O_RDONLY)
            try:
                host.read_at_random(file)
                while buffer and (count := os.preadv(file, [buffer], offset)):
                    offset, buffer = offset + count, buffer[count:]
            finally:
                os.close(file)
        except OSError as error:
            raise UsageError(f"can't read {path}: {error.strerror}.") from None
        if buffer:
            raise _damaged(path)


def _damaged(path: Path) -> UsageError:
    return UsageError(f"{path} has been cut short or removed. The next run converts it again.")


@functools.cache
def _readers() -> concurrent.futures.Executor:
    return concurrent.futures.ThreadPoolExecutor(_READING_THREADS, "timetrial-rows")
