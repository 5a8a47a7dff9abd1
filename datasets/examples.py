"""What any data looks like to a trial: examples that can be read in any order."""

import abc
import dataclasses
import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from timetrial.common import trees

#: NumPy arrays with a row for each example, under `targets` and usually `inputs`. They may be
#: nested in dicts and tuples.
Batch = dict[str, Any]


class Examples(abc.ABC):
    #: False if reading must not overlap with training, as it then uses the global generators.
    can_read_ahead = True

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str:
        """The same for the same data anywhere."""

    @abc.abstractmethod
    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Batch:
        """New arrays. Whatever is random about an example follows from its seed alone."""

    def read_fixed(self, indices: Iterable[int]) -> Batch:
        """For evals, where an example must be the same every time."""
        rows = np.fromiter(indices, np.int64)
        return self.read(rows, rows.astype(np.uint64))


@dataclasses.dataclass(frozen=True)
class Data:
    """A workload's splits, and what a record says of them."""

    train: Examples
    validation: Examples
    fingerprint: str
    source: str
    tokenizer: str | None = None
    test: Examples | None = None
    #: Why a run on it is non-standard.
    departures: tuple[str, ...] = ()


def digest(count: int, batch: Batch) -> str:
    """The fingerprint of `count` examples, of which `batch` holds some or all."""
    hashed = hashlib.sha256(str(count).encode())
    for name, array in sorted(trees.named_leaves(batch), key=lambda leaf: leaf[0]):
        hashed.update(f"{name} {array.shape} {array.dtype}".encode())
        hashed.update(np.ascontiguousarray(array).data)
    return hashed.hexdigest()


def spread(count: int, most: int) -> np.ndarray:
    """Up to `most` indices, evenly spaced from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).astype(np.int64)
