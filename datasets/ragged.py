"""Pads batches of ragged items to a few lengths, since each new shape is compiled anew."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from timetrial.common import trees
from timetrial.common.errors import UsageError
from timetrial.datasets.examples import Batch

#: PyTorch's and Hugging Face's label for a target to leave out, which is never a class.
IGNORED = -100
#: Powers of two, and from 32 on the lengths half-way between them.
LENGTHS = tuple(sorted([2**n for n in range(3, 31)] + [3 * 2**n for n in range(4, 29)]))


def are_token_sequences(items: Sequence[Batch]) -> bool:
    """Whether the items differ in shape, but only in the lengths of lists of ids or weights."""
    shapes, arrays = collections.defaultdict(set), dict[str, np.ndarray]()
    for name, array in (leaf for item in items for leaf in trees.named_leaves(item)):
        shapes[name].add(array.shape)
        arrays[name] = array if array.size else arrays.get(name, array)
    ragged = [name for name in shapes if len(shapes[name]) > 1]
    return bool(ragged) and all(
        {len(shape) for shape in shapes[name]} == {1}
        and (arrays[name].dtype.kind != "f" or name == "weights")
        for name in ragged
    )


def stack_tokens(items: Sequence[Batch]) -> Batch:
    """Pads each sequence at its end: targets with `IGNORED`, and all else with 0."""
    rows = [trees.apply(_as_row, item) for item in items]
    if "targets" not in rows[0]:
        return concatenate(rows, {})
    for row in rows:
        row["targets"] = trees.apply(lambda x: x.astype(np.result_type(x, np.int8)), row["targets"])
    names = (name for name, _ in trees.named_leaves(rows[0]["targets"], "targets"))
    return concatenate(rows, dict.fromkeys(names, IGNORED))


def _as_row(array: np.ndarray) -> np.ndarray:
    return (array if array.size else array.astype(np.int8))[None]  # NumPy takes [] for floats.


def concatenate(batches: Sequence[Batch], fills: Mapping[str, Any]) -> Batch:
    """Pads each array at the end of its axes, with the value for its name or else 0."""
    names = iter([name for name, _ in trees.named_leaves(batches[0])])

    def join(*arrays: np.ndarray) -> np.ndarray:
        shape = np.max([array.shape for array in arrays], axis=0)[1:]
        fill = fills.get(next(names), 0)
        return np.concatenate([_pad(x, (0, *(shape - x.shape[1:])), fill) for x in arrays])

    return trees.apply(join, *batches)


def _pad(array: np.ndarray, extra: Sequence[int], fill: Any, in_front: bool = False) -> np.ndarray:
    widths = [(size, 0) if in_front else (0, size) for size in extra]
    return np.pad(array, widths, constant_values=fill) if any(extra) else array


@dataclasses.dataclass
class Padding:
    """How a collate function pads, so that its batches can be padded further in the same way."""

    lengths: Sequence[int]
    #: The value that pads each ragged array, by the array's name.
    fills: dict[str, Any] = dataclasses.field(default_factory=dict)
    in_front: set[str] = dataclasses.field(default_factory=set)
    #: The ragged axes, as a name and a number. Those of a group grow together.
    groups: list[list[tuple[str, int]]] = dataclasses.field(default_factory=list)
    #: A ragged array that isn't padded with one value, if there is one. Then none is padded.
    irregular: str | None = None

    @classmethod
    def of(
        cls, collate: Callable[[list[int]], Batch], indices: list[int], lengths: Sequence[int]
    ) -> "Padding":
        """Compares short items alone with the same items beside long ones."""
        alone = [dict(trees.named_leaves(collate([index]))) for index in indices]
        found, groups = cls(lengths), collections.defaultdict(list)
        for name in alone[0] if alone else ():
            shapes = np.array([arrays[name].shape for arrays in alone])
            for axis in np.flatnonzero(np.ptp(shapes, axis=0)).tolist():
                sizes = shapes[:, axis]
                groups[tuple(sizes - sizes[0])].append((name, axis))
                short, long = int(sizes.argmin()), int(sizes.argmax())
                both = dict(trees.named_leaves(collate([indices[short], indices[long]])))
                if not found._note(name, alone[short][name], both[name][:1], axis):
                    return cls(lengths, irregular=name)
        found.groups = list(groups.values())
        return found

    def _note(self, name: str, alone: np.ndarray, padded: np.ndarray, axis: int) -> bool:
        added = padded.shape[axis] - alone.shape[axis]
        before, after = (padded.take(part, axis) for part in (range(added), range(-added, 0)))
        is_first = np.array_equal(padded[tuple(map(slice, alone.shape))], alone)
        sides = [(after, False), (before, True)]
        for filled, in_front in sides if is_first else sides[::-1]:
            if np.unique(filled).size == 1:
                self.fills[name] = filled.flat[0]
                self.in_front |= {name} if in_front else set()
                return True
        return False

    def apply(self, batch: Batch) -> Batch:
        arrays = dict(trees.named_leaves(batch))
        extra = {name: [0] * array.ndim for name, array in arrays.items()}
        for group in self.groups:
            size, longest = max((arrays[name].shape[axis], name) for name, axis in group)
            if size > self.lengths[-1]:
                raise UsageError(
                    f"`{longest}` has a length of {size:,} in a batch, and the longest of "
                    f"`lengths` is {self.lengths[-1]:,}. Cut the items, or add a length."
                )
            for name, axis in group:
                extra[name][axis] = next(each for each in self.lengths if each >= size) - size
        padded = (
            _pad(array, extra[name], self.fills.get(name), name in self.in_front)
            for name, array in arrays.items()
        )
        return trees.apply(lambda _: next(padded), batch)
