"""Sentences and their translations, as rows of ids: one pair in each, or several packed."""

import array
import functools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from timetrial.datasets import examples, shuffle
from timetrial.datasets.examples import Batch, Examples

_SIDES = ("inputs", "targets")
_HASHED_ROWS = 1024


def as_arrays(
    pairs: Iterable[tuple[Sequence[int], Sequence[int]]], length: int
) -> dict[str, np.ndarray]:
    """What `Pairs` takes. A pair with a side above `length` is left out, and counted."""
    ids, sizes, too_long = (array.array("i"), array.array("i")), array.array("q"), 0
    for pair in pairs:
        if max(map(len, pair)) > length:
            too_long += 1
            continue
        for stored, sentence in zip(ids, pair, strict=True):
            stored.extend(sentence)
            sizes.append(len(sentence))
    by_pair = np.array(sizes, np.int64).reshape(-1, 2)
    # Shuffled, or a row's sentences would all come from one document.
    order = shuffle.permute(np.arange(len(by_pair)), len(by_pair) or 1, seed=0, epoch=0)
    return dict(zip(_SIDES, map(np.array, ids), strict=True)) | {
        "sizes": by_pair,
        "starts": by_pair.cumsum(axis=0) - by_pair,
        "order": order,
        "rows": _pack(by_pair[order], length),
        "too_long": np.array([too_long]),
    }


def _pack(sizes: np.ndarray, length: int) -> np.ndarray:
    """Each row's first pair, and the end. A pair joins the current row if both its sides fit."""
    firsts, source, target = [], length, length
    for number, (more_source, more_target) in enumerate(zip(*sizes.T.tolist(), strict=True)):
        source, target = source + more_source, target + more_target
        if max(source, target) > length:
            firsts.append(number)
            source, target = more_source, more_target
    return np.array([*firsts, len(sizes)])


class Pairs(Examples):
    def __init__(self, arrays: Mapping[str, np.ndarray], length: int, packed: bool) -> None:
        self._arrays, self._length, self._packed = arrays, length, packed

    def __len__(self) -> int:
        return len(self._arrays["rows"]) - 1 if self._packed else len(self._arrays["sizes"])

    @functools.cached_property
    def fingerprint(self) -> str:
        return examples.digest(len(self), self.read_fixed(examples.spread(len(self), _HASHED_ROWS)))

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Batch:
        arrays, batch = self._arrays, {}
        counts, pairs = np.ones_like(indices), indices
        if self._packed:
            counts = arrays["rows"][indices + 1] - arrays["rows"][indices]
            pairs = arrays["order"][arrays["rows"][indices].repeat(counts) + _counting(counts)]
        for column, side in enumerate(_SIDES):
            sizes = arrays["sizes"][pairs, column]
            positions, filled = _counting(sizes), np.add.reduceat(sizes, counts.cumsum() - counts)
            parts = {side: arrays[side][arrays["starts"][pairs, column].repeat(sizes) + positions]}
            if self._packed:
                parts[f"{side}_position"] = positions
                parts[f"{side}_segmentation"] = (_counting(counts) + 1).repeat(sizes)
            is_filled = np.arange(self._length) < filled[:, None]
            for name, values in parts.items():
                batch[name] = np.zeros(is_filled.shape, np.int32)
                batch[name][is_filled] = values
        return batch | {"weights": (batch["targets"] > 0).astype(np.int32)}


def _counting(sizes: np.ndarray) -> np.ndarray:
    """0, 1, ... up to each of the sizes in turn."""
    return np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes)
