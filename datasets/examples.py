"""What any data looks like to a trial: examples that can be read in any order."""

import abc
import copy
import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from timetrial.common import trees
from timetrial.datasets import shuffle
from timetrial.datasets.workers import Workers

if TYPE_CHECKING:
    from timetrial.datasets.ragged import Padding

#: NumPy arrays with a row for each example, under `targets` and usually `inputs`. They may be
#: nested in dicts and tuples.
Batch = dict[str, Any]
#: Raised when the same data comes to be read in another way. A resumed trial keeps its revision.
#: In revision 1, RandAugment's cutout is clipped at the top and left edges too. Up to revision 2,
#: the fingerprint is the sampled one, and a part of the validation split is its first rows.
REVISION = 3
LAST_SAMPLED_REVISION = 2
SPLITS = ("train", "validation", "test")


class Examples(abc.ABC):
    #: Training shuffles runs of so many neighbours, where reading them one by one is too slow.
    run_length = 1
    #: Whether an example has the same seed in every epoch.
    keeps_seeds = False
    #: Set if batches are collated, so that a row may depend on the others in its batch.
    padding: "Padding | None" = None

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str:
        """A hash of every value that is read: the same for the same data anywhere."""

    @property
    def sampled_fingerprint(self) -> str:
        """The fingerprint that trials and workload files up to revision 2 have stored."""
        return self.fingerprint

    @property
    def keys(self) -> np.ndarray | None:
        """Each example's `key`, if they are at hand, to find examples that two splits share."""
        return None

    def keys_before_transform(self, indices: np.ndarray) -> np.ndarray | None:
        """`survey.row_keys` of these examples as they are stored, if reading changes them."""
        return None

    def place(self, index: int) -> str:
        """Where a user finds an example, such as `train.csv, line 12`."""
        return f"row {index}"

    @property
    def can_read_ahead(self) -> bool:
        """False if reading must not overlap with training, as it uses the global generators."""
        return True

    @property
    def reads_in_parallel(self) -> bool:
        """Whether a read mostly waits for other processes or a disk, so that two may overlap."""
        return False

    def use_workers(self, workers: Workers) -> None:  # noqa: B027
        """Moves slow decoding into the workers, until they are closed. No batch changes."""

    def of_revision(self, revision: int) -> "Examples":
        """These examples as an earlier `REVISION` read them."""
        return self

    @abc.abstractmethod
    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Batch:
        """New arrays. Whatever is random about an example follows from its seed alone."""

    def read_share(
        self, indices: np.ndarray, seeds: np.ndarray, rows: np.ndarray, devices: int
    ) -> Batch:
        """Only `rows` of a global batch for that many devices. They may depend on its others."""
        return self.read(indices[rows], seeds[rows])

    def read_fixed(self, indices: Iterable[int]) -> Batch:
        """For evals, where an example must be the same every time."""
        rows = np.fromiter(indices, np.int64)
        return self.read(rows, rows.astype(np.uint64))


class Shared(Examples):
    """Examples whose batch is made as a whole."""

    @abc.abstractmethod
    def read_share(
        self, indices: np.ndarray, seeds: np.ndarray, rows: np.ndarray, devices: int
    ) -> Batch: ...

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Batch:
        return self.read_share(indices, seeds, np.arange(len(indices)), 1)


class Wrapped(Shared):
    """Examples that are made of other ones."""

    def __init__(self, examples: Examples) -> None:
        self._examples, self.padding = examples, examples.padding

    def __len__(self) -> int:
        return len(self._examples)

    @property
    def fingerprint(self) -> str:
        return self._examples.fingerprint

    @property
    def sampled_fingerprint(self) -> str:
        return self._examples.sampled_fingerprint

    @property
    def reads_in_parallel(self) -> bool:
        return self._examples.reads_in_parallel

    def use_workers(self, workers: Workers) -> None:
        self._examples.use_workers(workers)

    def of_revision(self, revision: int) -> Examples:
        wrapped = copy.copy(self)
        wrapped._examples = self._examples.of_revision(revision)
        return wrapped


class Reordered(Wrapped):
    """Other examples in a fixed random order, so that the first of them are a fair sample.

    A `length` above theirs repeats them.
    """

    def __init__(self, examples: Examples, length: int | None = None) -> None:
        super().__init__(examples)
        self._length = length or len(examples)

    def __len__(self) -> int:
        return self._length

    def read_share(
        self, indices: np.ndarray, seeds: np.ndarray, rows: np.ndarray, devices: int
    ) -> Batch:
        inner, size = self._examples, len(self._examples)
        chosen = shuffle.permute_runs(indices % size, size, inner.run_length, seed=0, epoch=0)
        return inner.read_share(chosen, seeds, rows, devices)


class _Sampled(Reordered):
    """A split of which evals take a part."""

    def of_revision(self, revision: int) -> Examples:
        if revision > LAST_SAMPLED_REVISION:
            return super().of_revision(revision)
        return self._examples.of_revision(revision)


@dataclasses.dataclass(frozen=True)
class Data:
    """A workload's splits, and what a record says of them."""

    train: Examples
    validation: Examples
    test: Examples | None = None
    fingerprint: str = ""
    source: str = ""
    tokenizer: str | None = None
    #: Why a run on it is non-standard.
    departures: tuple[str, ...] = ()
    #: The training examples as evals take them, if that is another way.
    eval_train: Examples | None = None
    #: The text of a list of ids, for the metrics that compare texts.
    detokenize: Callable[[list[int]], str] | None = None
    revision: int = REVISION
    #: What `fingerprint` was up to revision 2, if it was another.
    sampled_fingerprint: str | None = None
    #: Whether an eval gives what it did in revision 2, so that those trials may be pooled.
    scores_as_before: bool = True
    #: For each split, its files and classes, as `prepare` shows them.
    contents: Mapping[str, str] = dataclasses.field(default_factory=dict)
    #: A sentence for each kind of file or row that isn't used, which counts and names them.
    left_out: tuple[str, ...] = ()
    #: What a survey found that a user should know.
    remarks: tuple[str, ...] = ()
    #: A hash of every example, if `fingerprint` may be of a sample and a survey read them all.
    checksum: str | None = None
    #: What a survey found among the values of a user's .py workload.
    values: Any = None

    def with_fair_parts(self, validation_examples: int | None) -> "Data":
        """Evals take a split's first examples, so one that they take a part of is reordered."""
        data = dataclasses.replace(self, eval_train=self.eval_train or _Sampled(self.train))
        is_whole = (validation_examples or len(self.validation)) >= len(self.validation)
        if is_whole or isinstance(self.validation, Reordered):
            return data
        validation = _Sampled(self.validation)
        return dataclasses.replace(data, validation=validation, scores_as_before=False)

    def of_revision(self, revision: int) -> "Data":
        if revision == self.revision:
            return self
        splits = {name: getattr(self, name) for name in (*SPLITS, "eval_train")}
        earlier = {name: each.of_revision(revision) for name, each in splits.items() if each}
        fingerprint = self.sampled_fingerprint or self.fingerprint
        return dataclasses.replace(self, **earlier, fingerprint=fingerprint, revision=revision)

    def use_workers(self, workers: Workers) -> None:
        for split in filter(None, (self.train, self.eval_train, self.validation, self.test)):
            split.use_workers(workers)


def in_stored_order(examples: Examples) -> Examples:
    while isinstance(examples, Reordered):
        examples = examples._examples
    return examples


def digest(count: int, batch: Batch) -> str:
    """The fingerprint of `count` examples, of which `batch` holds some or all."""
    hashed = hashlib.sha256(str(count).encode())
    for name, array in sorted(trees.named_leaves(batch), key=lambda leaf: leaf[0]):
        hashed.update(f"{name} {array.shape} {array.dtype}".encode())
        hashed.update(np.ascontiguousarray(array).data)
    return hashed.hexdigest()


def key(*parts: bytes | np.ndarray) -> int:
    """A 64-bit hash of one example's inputs and targets as they are stored."""
    hashed = hashlib.sha256()
    for part in parts:
        content = part if isinstance(part, bytes) else np.ascontiguousarray(part).data
        hashed.update(memoryview(content).nbytes.to_bytes(8))
        hashed.update(content)
    return int.from_bytes(hashed.digest()[:8])


def joined(fingerprints: Iterable[str]) -> str:
    """The fingerprint of data, from those of its splits."""
    return hashlib.sha256(" ".join(fingerprints).encode()).hexdigest()


def spread(count: int, most: int) -> np.ndarray:
    """Up to `most` indices, evenly spaced from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).astype(np.int64)
