"""A user's data set of items, as examples."""

import contextlib
import functools
import statistics
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import psutil

from timetrial.common import generators, machine, trees
from timetrial.common.errors import UsageError
from timetrial.datasets import examples, host, ragged, survey
from timetrial.datasets.arrays import as_arrays
from timetrial.datasets.decoded import Decoded
from timetrial.datasets.examples import Batch
from timetrial.datasets.workers import Workers

#: Items that take less are read in the trial's own process.
SLOW_ITEM_SEC = 2e-4
_HASHED_ITEMS = 64
# Splits often share a tokenizer, which two threads can't use at once.
_COLLATING = threading.Lock()


class Items(Decoded):
    """Anything with a length and an index: a map-style PyTorch `Dataset`, a Hugging Face
    `Dataset`, a TFDS data source or a list.

    An item is a pair `(inputs, targets)`, a dict with the names that `Arrays` takes, or an array
    of inputs alone. Lists of token ids may differ in length: they are padded at their end with 0,
    and in the targets with -100. Other items of several shapes need `collate`.

    Args:
        source: the items.
        transform: `transform(item, rng)` returns the item to use. It runs in worker processes
            or on threads, and `rng` is a NumPy generator that is new for each visit to each item.
        inputs: the key of the inputs, if it is another. Keys that aren't named are then left out.
        targets: the key of the targets, if it is another.
        collate: `collate(items)` makes a batch from a list of items of any kind, as for PyTorch's
            `DataLoader`. It returns a pair or a dict of arrays with a row for each item.
        lengths: what a ragged batch is padded on to, with the padding that `collate` uses. It
            gets the shortest that fits. The default is 8, 16, 32, 48, 64, 96, 128, 192 and so on.
        thread_safe: whether several threads may index `source` at once.
        processes: whether slow items may be read in worker processes. Each of those runs the
            workload's file and its `data()` for itself.
    """

    def __init__(
        self,
        source: Any,
        transform: Callable[[Any, np.random.Generator], Any] | None = None,
        *,
        inputs: str | None = None,
        targets: str = "targets",
        collate: Callable[[list[Any]], Any] | None = None,
        lengths: Sequence[int] | None = None,
        thread_safe: bool = False,
        processes: bool = True,
    ) -> None:
        if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
            raise UsageError(
                f"a {type(source).__name__} can't be read at random, which an exact resume needs. "
                "Give Items something with a length and an index."
            )
        sizes = np.asarray(ragged.LENGTHS if lengths is None else lengths)
        if sizes.ndim != 1 or sizes.dtype.kind != "i" or sizes.min() < 1:
            raise UsageError(f"`lengths` must be a list of whole numbers above 0, not {lengths!r}.")
        self._source, self._transform, self._collate = source, transform, collate
        self._inputs, self._targets = inputs, targets
        self._lock = contextlib.nullcontext() if thread_safe else threading.Lock()
        self._indices = examples.spread(len(self), _HASHED_ITEMS)
        trials = [self._try(index) for index in self._indices.tolist()]
        #: torchvision's augmentations, for one, draw from a generator that training uses too.
        self.draws_globally = any(draws for _, draws, _ in trials)
        usual_sec = statistics.median([seconds for *_, seconds in trials] or [0])
        # Workers hand over arrays, and `collate` may take anything.
        self._wants_workers = processes and not collate and usual_sec >= SLOW_ITEM_SEC
        self._reopen: Callable[[], Items] | None = None
        #: Whether it pads token ids, for want of a `collate`.
        self.pads_tokens = not collate and ragged.are_token_sequences([item for item, *_ in trials])
        if collate or self.pads_tokens:
            self.padding = ragged.Padding.of(
                self._read_unpadded, self._indices.tolist(), sorted(sizes.tolist())
            )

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

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Batch:
        if self.padding is None:
            return super().read(indices, seeds)
        return self.padding.apply(self._read_unpadded(indices, seeds))

    def read_share(
        self, indices: np.ndarray, seeds: np.ndarray, rows: np.ndarray, devices: int
    ) -> Batch:
        """Every rank collates the whole batch, so that all pad it alike."""
        if self.padding is None:
            return super().read_share(indices, seeds, rows, devices)
        return trees.apply(lambda array: array[rows], self.read(indices, seeds))

    def stack(self, items: list[Any], indices: np.ndarray) -> Batch:
        if self._collate is None:
            return ragged.stack_tokens(items) if self.pads_tokens else super().stack(items, indices)
        with _COLLATING:
            batch = as_arrays(self._named(self._collate(items)))
        if any(array.shape[:1] != (len(items),) for array in trees.leaves(batch)):
            raise UsageError(
                f"collate must return arrays with a row for each item. For {len(items)} it "
                f"returned {trees.describe(batch)}."
            )
        return batch

    def _read_unpadded(self, indices: Any, seeds: np.ndarray | None = None) -> Batch:
        seeds = np.asarray(indices, np.uint64) if seeds is None else seeds
        with self._seeded(int(seeds[0])):  # For a `collate` that masks tokens at random.
            return super().read(np.asarray(indices), seeds)

    def _seeded(self, seed: int) -> contextlib.AbstractContextManager[None]:
        # In workers the items are read ahead, on a thread that mustn't touch these generators.
        return contextlib.nullcontext() if self.can_read_ahead else generators.seeded(seed)

    def keys_before_transform(self, indices: np.ndarray) -> np.ndarray | None:
        keys = self._stored_keys(indices) if self._transform else None
        if keys is None and self.padding:  # Alone, so that no padding hides an equal item.
            alone = (self._read_unpadded([index]) for index in indices.tolist())
            return np.concatenate([survey.row_keys(survey.without_weights(x)) for x in alone])
        return keys

    def _stored_keys(self, indices: np.ndarray) -> np.ndarray | None:
        """Only if the source holds the data itself: two splits may both have a row number 0."""
        keys = []
        for index in indices.tolist():
            with generators.seeded(index) if self.draws_globally else contextlib.nullcontext():
                item = self._source[index]
            try:
                stored = as_arrays(survey.without_weights(self._named(item)))
            except (UsageError, TypeError):  # It may be anything that the transform takes.
                return None
            if all(array.size <= 1 for array in trees.leaves(stored)):
                return None
            keys.append(survey.row_keys(trees.apply(lambda array: array[None], stored)))
        return np.concatenate(keys)

    @property
    def can_read_ahead(self) -> bool:
        return self.is_in_workers or not self.draws_globally

    def reopen_with(self, reopen: Callable[[], "Items"], memory_bytes: int) -> None:
        """Tells how a worker makes these items for itself, and how much memory that may take.

        A pickled copy would lack lambdas, open files, and whatever the file set in a library.
        """
        self._reopen, self._memory_bytes = reopen, memory_bytes

    def decode(self, index: int, seed: int) -> Batch:
        with generators.seeded(seed) if self.draws_globally else contextlib.nullcontext():
            return self._decode(index, seed)

    def _load_into(self, workers: Workers, make: Callable[[], Any] | None = None) -> None:
        if not (self._wants_workers and self._reopen):
            return
        room = psutil.virtual_memory().available // (2 * machine.ranks_on_host())
        try:
            if not workers.limit(room // self._memory_bytes):
                raise MemoryError("too few copies of the data would fit in memory")
            super()._load_into(workers, functools.partial(_same, self._reopen, self.fingerprint))
        except Exception as error:
            workers.close()
            host.notify(f"warning: the items are read without worker processes: {error}")

    def _try(self, index: int) -> tuple[Batch, bool, float]:
        """An item, whether it draws from the global generators, and the seconds that it takes."""
        with generators.seeded(index):
            before, start = generators.position(), time.perf_counter()
            item = self._decode(index, index)
            if self._collate:
                self.stack([item], np.array([index]))
            seconds = time.perf_counter() - start
            return item, generators.position() != before, seconds

    def _decode(self, index: int, seed: int) -> Batch:
        try:
            with self._lock:
                item = self._source[index]
            if self._transform is not None:
                item = self._transform(item, np.random.default_rng(seed))
        except Exception as error:
            error.add_note(f"It was reading item {index}.")
            raise
        return item if self._collate else as_arrays(self._named(item))

    def _named(self, item: Any) -> dict[str, Any]:
        if isinstance(item, tuple | list) and len(item) == 2:
            return {"inputs": item[0], "targets": item[1]}
        if getattr(item, "ndim", 0):
            return {"inputs": item}
        if not isinstance(item, Mapping):
            raise UsageError(
                f"an item must be a pair (inputs, targets) or a dict, not a {type(item).__name__}."
            )
        for role, key in (("targets", self._targets), ("inputs", self._inputs)):
            if key not in (None, "targets") and key not in item:
                raise UsageError(
                    f"the items have {', '.join(map(repr, item))}, and no {key!r}. Name their "
                    f"{role} with Items(..., {role}=KEY)."
                )
        named = {key: item[key] for key in item if key != self._targets}
        if self._inputs is not None:
            named = {"inputs": item[self._inputs], "weights": item.get("weights")}
        return named | ({"targets": item[self._targets]} if self._targets in item else {})


def _same(reopen: Callable[[], Items], fingerprint: str) -> Items:
    if (items := reopen()).fingerprint != fingerprint:
        raise UsageError("data() gives other items in another process.")
    return items
