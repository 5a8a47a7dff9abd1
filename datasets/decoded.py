"""Examples that take long enough to decode, one by one, to be worth several threads."""

import abc
import concurrent.futures
import functools

import numpy as np

from timetrial.common import machine, trees
from timetrial.common.errors import UsageError
from timetrial.datasets.examples import Batch, Examples

_MOST_THREADS = 32


class Decoded(Examples):
    @abc.abstractmethod
    def decode(self, index: int, seed: int) -> Batch:
        """One example, without the axis of rows."""

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Batch:
        pairs = list(zip(indices.tolist(), seeds.tolist(), strict=True))
        # A share for each thread, since handing over one small item costs more than decoding it.
        size = -(-len(pairs) // _threads())
        shares = (pairs[start : start + size] for start in range(0, len(pairs), size))
        decode = _pool().map if self.can_read_ahead else map
        items = [item for share in decode(self._decode_all, shares) for item in share]
        try:
            return trees.apply(lambda *rows: np.stack(rows), *items)
        except (KeyError, ValueError, TypeError):
            shapes = [trees.describe(item) for item in items]
            odd = next(n for n, shape in enumerate(shapes) if shape != shapes[0])
            raise UsageError(
                f"items must be alike, but item {indices[0]} has {shapes[0]} and item "
                f"{indices[odd]} has {shapes[odd]}. Pad or crop them in `transform`."
            ) from None

    def _decode_all(self, pairs: list[tuple[int, int]]) -> list[Batch]:
        return [self.decode(index, seed) for index, seed in pairs]


def _threads() -> int:
    return min(machine.usable_cores(), _MOST_THREADS)


@functools.cache
def _pool() -> concurrent.futures.Executor:
    return concurrent.futures.ThreadPoolExecutor(_threads(), "timetrial-decode")
