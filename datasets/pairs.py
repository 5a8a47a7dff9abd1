"""Sentences and their translations, as rows of ids: one pair in each, or several packed."""

import array
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from timetrial.datasets import examples, host, ledger, references, shuffle, vocabularies
from timetrial.datasets.examples import Batch, Examples

_SIDES = ("inputs", "targets")
_HASHED_ROWS = 1024

#: A pair's place, the ids of both sides, and their texts if unknown characters are to be noted.
Pair = tuple[ledger.Spot, Sequence[Sequence[int]], Sequence[str]]


def converted(
    pairs: Iterable[Pair], length: int, vocabulary: "vocabularies.Vocabulary | None", origin: str
) -> dict[str, np.ndarray]:
    """`as_arrays`, with their places. A pair with a side above `length` is left out."""
    host.notify(f"Packing the pairs of {origin}.")
    kept = ledger.Ledger("pair")
    unknown = references.Collector(vocabulary, kept)

    def fitting() -> Iterator[Sequence[Sequence[int]]]:
        for spot, ids, texts in pairs:
            if max(map(len, ids)) > length:
                kept.leave_out(f"{{}} with a side above `model.length`, {length} tokens", spot)
                continue
            if texts:
                unknown.add(spot, texts, ids)
            kept.keep(spot)
            yield ids

    arrays = as_arrays(fitting(), length) | unknown.arrays()
    read = {name: arrays[name] for name in (*_SIDES, "sizes", *unknown.arrays())}
    parts = [examples.digest(len(kept), read)]
    parts += [vocabularies.fingerprint(vocabulary)] if vocabulary else []
    return arrays | kept.arrays() | {"fingerprint": np.array([examples.joined(parts)])}


def as_arrays(pairs: Iterable[Sequence[Sequence[int]]], length: int) -> dict[str, np.ndarray]:
    """What `Pairs` reads. No side may be above `length`."""
    ids, sizes, keys = (array.array("i"), array.array("i")), array.array("q"), array.array("Q")
    for pair in pairs:
        sides = [array.array("i", sentence) for sentence in pair]
        keys.append(examples.key(*map(bytes, sides)))
        for stored, sentence in zip(ids, sides, strict=True):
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
        "keys": np.array(keys, np.uint64),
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

    @property
    def fingerprint(self) -> str:
        return str(self._arrays["fingerprint"][0])

    @functools.cached_property
    def sampled_fingerprint(self) -> str:
        return examples.digest(len(self), self.read_fixed(examples.spread(len(self), _HASHED_ROWS)))

    @property
    def keys(self) -> np.ndarray | None:
        return None if self._packed else self._arrays["keys"]

    def place(self, index: int) -> str:
        return super().place(index) if self._packed else ledger.place(self._arrays, index)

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
