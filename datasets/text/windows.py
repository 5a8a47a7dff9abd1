"""A stream of tokens as a language model's examples."""

import numpy as np

from timetrial.datasets.examples import Batch, Examples
from timetrial.datasets.text.shards import TokenStream


class TokenWindows(Examples):
    def __init__(self, stream: TokenStream, context: int, fingerprint: str = "") -> None:
        self._stream, self._context, self._fingerprint = stream, context, fingerprint

    def __len__(self) -> int:
        return self._stream.num_windows(self._context)

    @property
    def fingerprint(self) -> str:
        return self._fingerprint

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Batch:
        return as_batch(self._stream.windows(indices, self._context))


def as_batch(windows: np.ndarray) -> Batch:
    """Each token's target is the next one."""
    return {"inputs": windows[:, :-1], "targets": windows[:, 1:]}
