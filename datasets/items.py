"""A user's data set of items, as examples."""

import contextlib
import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from timetrial.common import generators
from timetrial.common.errors import UsageError
from timetrial.datasets import examples
from timetrial.datasets.arrays import as_arrays
from timetrial.datasets.decoded import Decoded
from timetrial.datasets.examples import Batch

_HASHED_ITEMS = 64


class Items(Decoded):
    """Anything with a length and an index: a map-style PyTorch `Dataset`, a Hugging Face
    `Dataset`, a TFDS data source or a list.

    An item is a pair `(inputs, targets)`, or a dict with the names that `Arrays` takes.

    Args:
        source: the items.
        transform: `transform(item, rng)` returns the item to use. It runs on several threads,
            and `rng` is a NumPy generator that is new for each visit to each example.
        inputs: the key of the inputs, if it is another. Keys that aren't named are then left out.
        targets: the key of the targets, if it is another.
        thread_safe: whether several threads may index `source` at once.
    """

    def __init__(
        self,
        source: Any,
        transform: Callable[[Any, np.random.Generator], Any] | None = None,
        *,
        inputs: str | None = None,
        targets: str = "targets",
        thread_safe: bool = False,
    ) -> None:
        if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
            raise UsageError(
                f"a {type(source).__name__} can't be read at random, which an exact resume needs. "
                "Give Items something with a length and an index."
            )
        self._source, self._transform = source, transform
        self._inputs, self._targets = inputs, targets
        self._lock = contextlib.nullcontext() if thread_safe else threading.Lock()
        self._indices = examples.spread(len(self), _HASHED_ITEMS)
        # torchvision's augmentations, for one, draw from a generator that training uses too.
        self.can_read_ahead = not any(map(self._draws_globally, self._indices.tolist()))

    def __len__(self) -> int:
        return len(self._source)

    @functools.cached_property
    def fingerprint(self) -> str:
        first, again = (examples.digest(len(self), self.read_fixed(self._indices)) for _ in (1, 2))
        if first != again:
            raise UsageError(
                "an item differs each time that it is read, so no run could be repeated or "
                "resumed. Draw random numbers from the `rng` of Items' `transform(item, rng)`."
            )
        return first

    def decode(self, index: int, seed: int) -> Batch:
        with contextlib.nullcontext() if self.can_read_ahead else generators.seeded(seed):
            return self._decode(index, seed)

    def _draws_globally(self, index: int) -> bool:
        with generators.seeded(index):
            before = generators.position()
            self._decode(index, index)
            return generators.position() != before

    def _decode(self, index: int, seed: int) -> Batch:
        try:
            with self._lock:
                item = self._source[index]
            if self._transform is not None:
                item = self._transform(item, np.random.default_rng(seed))
        except Exception as error:
            error.add_note(f"It was reading item {index}.")
            raise
        return as_arrays(self._named(item))

    def _named(self, item: Any) -> dict[str, Any]:
        if isinstance(item, tuple | list) and len(item) == 2:
            return {"inputs": item[0], "targets": item[1]}
        if not isinstance(item, Mapping):
            raise UsageError(
                f"an item must be a pair (inputs, targets) or a dict, not a {type(item).__name__}."
            )
        for role, key in (("targets", self._targets), ("inputs", self._inputs)):
            if key is not None and key not in item:
                raise UsageError(
                    f"the items have {', '.join(map(repr, item))}, and no {key!r}. Name their "
                    f"{role} with Items(..., {role}=KEY)."
                )
        named = {key: item[key] for key in item if key != self._targets}
        if self._inputs is not None:
            named = {"inputs": item[self._inputs], "weights": item.get("weights")}
        return named | {"targets": item[self._targets]}
