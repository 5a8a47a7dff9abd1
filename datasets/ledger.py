"""Where a split's examples come from and which rows are left out, as arrays for the cache."""

import array
import collections
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from timetrial.datasets import split_files

_MOST_NAMED = 20


class Spot(NamedTuple):
    path: Path
    number: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.path}, {self.unit} {self.number}"


class Ledger:
    def __init__(self, noun: str) -> None:
        """`noun` is what one example is, such as `molecule`."""
        self._noun, self._numbers, self._files = noun, array.array("q"), dict[str, int]()
        self._latest: Path | None = None
        self._counts = collections.Counter[str]()
        self._named = collections.defaultdict[str, list[tuple[Spot, str]]](list)

    def __len__(self) -> int:
        return len(self._numbers)

    def keep(self, spot: Spot) -> None:
        """The next example is from there."""
        if spot.path is not self._latest:
            self._files.setdefault(f"{spot.path.name}, {spot.unit}", len(self))
            self._latest = spot.path
        self._numbers.append(spot.number)

    def leave_out(self, what: str, spot: Spot, value: str = "") -> None:
        """`what` has `{}` for how many, as in `{} that RDKit can't read`."""
        self._counts[what] += 1
        if self._counts[what] <= _MOST_NAMED:
            self._named[what].append((spot, f" ({value[:40]!r})" * bool(value)))

    def arrays(self) -> dict[str, np.ndarray]:
        return {
            "lines": np.array(self._numbers, np.int64),
            "files": np.array(list(self._files), str),
            "file_starts": np.array(list(self._files.values()), np.int64),
            "left_out": np.array([self._sentence(what) for what in self._counts], str),
        }

    def _sentence(self, what: str) -> str:
        count, named = self._counts[what], self._named[what]
        by_file = itertools.groupby(named, lambda each: f"{each[0].path.name}, {each[0].unit}")
        places = "; ".join(
            f"{file} {', '.join(f'{spot.number}{value}' for spot, value in own)}"
            for file, own in by_file
        )
        more = f" and {count - len(named):,} more" * (count > len(named))
        return f"{what.format(counted(count, self._noun))}: {places}{more}."


def place(arrays: Mapping[str, np.ndarray], index: int) -> str:
    """Such as `train.csv, line 12`, from a ledger's arrays."""
    file = arrays["files"][arrays["file_starts"].searchsorted(index, "right") - 1]
    return f"{file} {arrays['lines'][index]}"


def left_out(splits: Mapping[str, Mapping[str, np.ndarray]]) -> tuple[str, ...]:
    """The sentences in each split's arrays."""
    return tuple(str(sentence) for arrays in splits.values() for sentence in arrays["left_out"])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def contents(count: int, noun: str, paths: Sequence[Path]) -> str:
    """Such as `64 molecules in train.csv`."""
    return f"{counted(count, noun)} in {split_files.named(paths, paths[0].parent)}"
