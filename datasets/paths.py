"""A long list of file names, in a form of which worker processes share one copy."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np


class Paths(Sequence[str]):
    """As strings, ImageNet's would take over 150 MB in each worker."""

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
