"""Examples that are decoded one by one: in a trial's worker processes, or else on threads."""

import abc
import concurrent.futures
import contextlib
import copy
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from timetrial.common import machine, trees
from timetrial.common.errors import UsageError
from timetrial.datasets import host
from timetrial.datasets.examples import Batch, Examples
from timetrial.datasets.workers import COUNT_VARIABLE, Workers

#: A smaller split isn't worth starting processes for.
FEWEST_FOR_WORKERS = 256
_MOST_THREADS = 32
_SCANNED_AT_ONCE = 1024


class _Loaded(NamedTuple):
    workers: Workers
    key: int
    first_example: Batch


class Decoded(Examples):
    _loaded: _Loaded | None = None

    @abc.abstractmethod
    def decode(self, index: int, seed: int) -> Batch:
        """One example, without the axis of rows."""

    def use_workers(self, workers: Workers) -> None:
        if not self.is_in_workers and workers.count and len(self) >= FEWEST_FOR_WORKERS:
            self._loaded = None  # An earlier trial's can't be pickled.
            self._load_into(workers)

    @property
    def is_in_workers(self) -> bool:
        return self._loaded is not None and self._loaded.workers.count > 0

    @property
    def reads_in_parallel(self) -> bool:
        return self.is_in_workers

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Batch:
        if self._loaded is None or not self.is_in_workers:
            return self.stack(self._decode_here(indices, seeds), indices)
        workers, key, first_example = self._loaded
        batch, misfits = workers.decode(key, first_example, indices, seeds)
        if not misfits:
            return batch
        rows = (trees.apply(lambda array, n=n: array[n], batch) for n in range(len(indices)))
        return self.stack([misfits.get(n, row) for n, row in enumerate(rows)], indices)

    def stack(self, items: list[Batch], indices: np.ndarray) -> Batch:
        try:
            return trees.apply(lambda *rows: np.stack(rows), *items)
        except (KeyError, ValueError, TypeError):
            shapes = [trees.describe(item) for item in items]
            odd = next(n for n, shape in enumerate(shapes) if shape != shapes[0])
            raise UsageError(
                f"items must be alike, but item {indices[0]} has {shapes[0]} and item "
                f"{indices[odd]} has {shapes[odd]}. Pad or crop them in `transform`, or "
                "give Items a `collate` function."
            ) from None

    def _load_into(self, workers: Workers, make: Callable[[], Any] | None = None) -> None:
        """`make` gives a worker its examples. By default they are a copy of these."""
        key = workers.load(make or functools.partial(copy.copy, self))
        self._loaded = _Loaded(workers, key, self.decode(0, 0))

    def _decode_here(self, indices: np.ndarray, seeds: np.ndarray) -> list[Batch]:
        pairs = list(zip(indices.tolist(), seeds.tolist(), strict=True))
        # A share for each thread, since handing over one small item costs more than decoding it.
        size = -(-len(pairs) // _threads())
        shares = (pairs[start : start + size] for start in range(0, len(pairs), size))
        decode = _pool().map if self.can_read_ahead else map
        return [item for share in decode(self._decode_all, shares) for item in share]

    def _decode_all(self, pairs: list[tuple[int, int]]) -> list[Batch]:
        return [self.decode(index, seed) for index, seed in pairs]


class _Scan(Decoded):
    fingerprint = ""

    def __init__(self, count: int, look: Callable[[int], Batch]) -> None:
        self._count, self._look = count, look

    def __len__(self) -> int:
        return self._count

    def decode(self, index: int, seed: int) -> Batch:
        return self._look(index)


def scan(count: int, look: Callable[[int], Batch], what: str) -> Batch:
    """What `look`, which must pickle, finds at each index. `what` names the examples."""
    host.notify(f"Checking {count:,} {what}, once.")
    examples, parts = _Scan(count, look), []
    with contextlib.closing(Workers()) as workers, tqdm(total=count, disable=None) as bar:
        if not os.environ.get(COUNT_VARIABLE):  # The host's other ranks wait for this one.
            workers.count = min(workers.count * machine.ranks_on_host(), machine.usable_cores())
        examples.use_workers(workers)
        for first in range(0, count, _SCANNED_AT_ONCE):
            indices = range(first, min(first + _SCANNED_AT_ONCE, count))
            parts.append(trees.apply(np.copy, examples.read_fixed(indices)))
            bar.update(len(indices))
    return trees.apply(lambda *arrays: np.concatenate(arrays), *parts)


def _threads() -> int:
    return min(machine.usable_cores(), _MOST_THREADS)


@functools.cache
def _pool() -> concurrent.futures.Executor:
    return concurrent.futures.ThreadPoolExecutor(_threads(), "timetrial-decode")
