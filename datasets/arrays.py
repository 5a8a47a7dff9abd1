"""Examples that are the rows of arrays."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from timetrial.common import trees
from timetrial.common.errors import UsageError
from timetrial.datasets import examples
from timetrial.datasets.examples import Batch, Examples

_MOST_HASHED_BYTES = 2**30


class Arrays(Examples):
    """Arrays with a row for each example, in memory or memory-mapped.

    Args:
        **columns: `targets`, for the loss; `inputs`, the model's first argument; `weights`, which
            multiply the losses; and any other name, which the model gets as a keyword. Each is
            an array, or a dict or tuple of arrays.
    """

    def __init__(self, **columns: Any) -> None:
        self._columns = as_arrays(columns)
        self._bytes = sum(array.nbytes for array in trees.leaves(self._columns))
        lengths = {name: a.shape[:1] for name, a in trees.named_leaves(self._columns)}
        if len(set(lengths.values())) != 1 or () in lengths.values():
            raise UsageError(
                "every array needs a row for each example, and these are: "
                f"{trees.describe(self._columns) or 'none'}."
            )

    def __len__(self) -> int:
        return len(trees.leaves(self._columns)[0])

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of large arrays it covers evenly spaced rows, and of the others, such as labels, all."""
        if self._bytes <= _MOST_HASHED_BYTES:
            return self.sampled_fingerprint
        leaves = trees.named_leaves(self._columns)
        small = {name: array for name, array in leaves if array.nbytes <= _MOST_HASHED_BYTES}
        return examples.joined([self.sampled_fingerprint, examples.digest(len(self), small)])

    @functools.cached_property
    def sampled_fingerprint(self) -> str:
        size = self._bytes
        if size <= _MOST_HASHED_BYTES:
            return examples.digest(len(self), self._columns)
        rows = max(2, len(self) * _MOST_HASHED_BYTES // size)
        return examples.digest(len(self), self.read_fixed(examples.spread(len(self), rows)))

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Batch:
        return trees.apply(lambda array: array[indices], self._columns)


def as_arrays(value: Any, name: str = "") -> Any:
    """Dicts and tuples stay, and a list is an array."""
    if isinstance(value, Mapping):
        return {key: as_arrays(value[key], f"{name}.{key}".lstrip(".")) for key in value}
    if isinstance(value, tuple):
        return tuple(as_arrays(part, f"{name}.{n}") for n, part in enumerate(value))
    try:
        array = None if value is None else np.asarray(value)
    except ValueError:
        raise UsageError(f"the rows of `{name}` differ in length. Pad them to one.") from None
    if array is not None and array.dtype.kind not in "biuf":
        raise UsageError(
            f"`{name}` holds {array.dtype.name} values, and a model takes numbers. Encode it, or "
            "leave it out."
        )
    return array
