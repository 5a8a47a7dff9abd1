"""Memory that worker processes share with their trial: batches, and lists of file names."""

import collections
import ctypes
import dataclasses
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np

from timetrial.common import trees

# JAX on a CPU copies an array that is aligned to less.
_ALIGNMENT = 64
_MOST_SPARE = 4
# Each block keeps two files open, and a plug-in may keep any number of batches.
_MOST_LENT = 64


def anonymous_file(size: int) -> IO[bytes]:
    """It has no name, so no kill leaves it behind, and the size of /dev/shm doesn't limit it."""
    # Not os.memfd_create, which a Python that was built for old systems lacks.
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    descriptor = create(b"timetrial", 1) if create else -1  # 1 closes it on exec.
    file = open(descriptor, "r+b") if descriptor >= 0 else tempfile.TemporaryFile()  # noqa: SIM115
    os.ftruncate(file.fileno(), max(size, 1))
    return file


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


@dataclasses.dataclass(frozen=True)
class Column:
    """Where one array of a batch lies in a block of memory."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def view(self, memory: Any) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, memory, self.offset)


def columns_for(example: Any, rows: int) -> tuple[Any, int]:
    """The example's tree with a `Column` for each array, and the bytes that they take."""
    size = 0

    def place(array: np.ndarray) -> Column:
        nonlocal size
        offset, size = size, size + aligned(rows * array.nbytes)
        return Column(offset, (rows, *array.shape), array.dtype)

    return trees.apply(place, example), size


class Block:
    def __init__(self, size: int) -> None:
        self.size, self.file = size, anonymous_file(size)
        self.memory = mmap.mmap(self.file.fileno(), 0)
        weakref.finalize(self, self.file.close)


class Blocks:
    """Uses blocks again, since fresh pages cost more than the copy into them."""

    def __init__(self) -> None:
        self._spare = collections.defaultdict[int, collections.deque[Block]](
            lambda: collections.deque(maxlen=_MOST_SPARE)
        )
        self._lent: set[Block] = set()

    def take(self, size: int) -> Block:
        try:
            return self._spare[size].pop()
        except IndexError:
            return Block(size)

    def lend(self, block: Block) -> np.ndarray:
        """The block's bytes. It is spare again only once nothing refers to any part of them.

        A tensor that shares an array's memory refers to the array, and so does a pending copy.
        """
        whole = np.frombuffer(block.memory, np.uint8)
        self._lent.add(block)
        weakref.finalize(whole, self._take_back, block)
        return whole if len(self._lent) <= _MOST_LENT else whole.copy()

    def _take_back(self, block: Block) -> None:
        self._lent.remove(block)
        self._spare[block.size].append(block)


class Paths(Sequence[str]):
    """File names in one array. As strings, ImageNet's would take over 150 MB in each worker."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._encoded = np.array([os.fsencode(path) for path in paths], np.bytes_)

    def __len__(self) -> int:
        return len(self._encoded)

    def __iter__(self) -> Iterator[str]:
        return map(os.fsdecode, self._encoded.tolist())

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [os.fsdecode(path) for path in self._encoded[index]]
        return os.fsdecode(self._encoded[index])
