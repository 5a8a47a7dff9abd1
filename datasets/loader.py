"""Training batches as a function of the seed, the global batch size and the batch's number."""

import functools

import numpy as np

from timetrial.datasets import shuffle
from timetrial.datasets.examples import Batch, Examples

_BLOCK = 4096  # Positions shuffled at once, which spreads NumPy's cost per call over many batches.


class TrainBatches:
    """Consecutive slices of an endless order, in which each epoch visits every example once."""

    def __init__(self, examples: Examples, batch_size: int, seed: int) -> None:
        if len(examples) < 1 or batch_size < 1 or not 0 <= seed < 2**64:
            raise ValueError(f"out of range: {len(examples)=}, {batch_size=} or {seed=}")
        self._examples, self._size = examples, len(examples)
        self._batch_size = int(batch_size)
        self._seed = int(seed)

    def batch(self, n: int, rows: np.ndarray | None = None, devices: int = 1) -> Batch:
        """Global batch `n` for that many devices, or only its `rows`."""
        if n < 0:
            raise IndexError(f"batches are numbered from 0, not {n}")
        position = int(n) * self._batch_size
        end = position + self._batch_size
        pieces, block_size = [], max(_BLOCK, self._batch_size)
        while position < end:
            epoch, place = divmod(position, self._size)
            block, offset = divmod(place, block_size)
            span = range(block * block_size, min((block + 1) * block_size, self._size))
            order = _shuffled_block(self._size, self._examples.run_length, self._seed, epoch, span)
            pieces.append(order[:, offset : offset + end - position])
            position += pieces[-1].shape[1]
        indices, seeds = np.concatenate(pieces, axis=1)
        if self._examples.keeps_seeds:
            seeds = shuffle.seeds(indices, self._seed, epoch=0)
        rows = np.arange(self._batch_size) if rows is None else rows
        return self._examples.read_share(indices, seeds.view(np.uint64), rows, devices)


@functools.lru_cache(maxsize=4)
def _shuffled_block(size: int, run: int, seed: int, epoch: int, span: range) -> np.ndarray:
    """A row of examples' indices, and a row of their seeds."""
    positions = np.arange(span.start, span.stop)
    seeds = shuffle.seeds(positions, seed, epoch).view(np.int64)
    return np.stack((shuffle.permute_runs(positions, size, run, seed, epoch), seeds))
