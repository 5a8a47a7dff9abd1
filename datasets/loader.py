"""Training batches as a function of the seed, the global batch size and the batch's number."""

import functools

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.datasets import shuffle
from timetrial.datasets.shards import TokenStream

_BLOCK = 4096  # Positions shuffled at once, which spreads NumPy's cost per call over many batches.


class TrainBatches:
    """Consecutive slices of an endless order, in which each epoch visits every window once."""

    def __init__(self, stream: TokenStream, context: int, batch_size: int, seed: int) -> None:
        if context < 1 or batch_size < 1 or not 0 <= seed < 2**64:
            raise ValueError(f"out of range: {context=}, {batch_size=} or {seed=}")
        self._stream = stream
        self._context = context
        self._batch_size = int(batch_size)
        self._seed = int(seed)
        self._num_windows = stream.num_windows(context)
        if self._num_windows == 0:
            raise UsageError(
                f"the training data has {stream.num_tokens:,} tokens, fewer than one window of "
                f"{context + 1:,}. Prepare more text."
            )

    def batch(self, n: int, rows: np.ndarray | None = None) -> np.ndarray:
        """Global batch `n`, or only its `rows`: int32 windows of `context + 1` tokens."""
        indices = self.window_indices(n)
        return self._stream.windows(indices if rows is None else indices[rows], self._context)

    def window_indices(self, n: int) -> np.ndarray:
        if n < 0:
            raise IndexError(f"batches are numbered from 0, not {n}")
        position = int(n) * self._batch_size
        end = position + self._batch_size
        pieces = []
        while position < end:
            epoch, place = divmod(position, self._num_windows)
            block, offset = divmod(place, _BLOCK)
            order = _shuffled_block(self._num_windows, self._seed, epoch, block)
            pieces.append(order[offset : offset + end - position])
            position += len(pieces[-1])
        return np.concatenate(pieces)


@functools.lru_cache(maxsize=16)
def _shuffled_block(size: int, seed: int, epoch: int, block: int) -> np.ndarray:
    positions = np.arange(block * _BLOCK, min((block + 1) * _BLOCK, size))
    return shuffle.permute(positions, size, seed, epoch)
