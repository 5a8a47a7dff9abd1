"""Reads through a user's splits before a trial, for seconds, and finds the examples they share."""

import dataclasses
import hashlib
import time
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from timetrial.common import trees
from timetrial.datasets import shuffle
from timetrial.datasets.examples import SPLITS, Batch, Data, Examples, in_stored_order

#: A split is read whole if that takes at most the first time, and else sampled for the second.
WHOLE_SEC, SAMPLE_SEC = 6.0, 1.0
_MOST_ROWS = 2**24
_CHUNK_BYTES, _CHUNK_SEC = 2**21, 0.1
_RUN_LENGTH = 16

#: Gets a split's name, some of its indices and their batch.
Look = Callable[[str, np.ndarray, Batch], None]


@dataclasses.dataclass(frozen=True)
class _Seen:
    """Sorted by index."""

    indices: np.ndarray
    keys: np.ndarray


def surveyed(data: Data, look: Look | None = None) -> Data:
    """`data` with what was found. With `look`, it has a `checksum` if every row was read."""
    given = (data.eval_train or data.train, data.validation, data.test)
    splits = {name: in_stored_order(each) for name, each in zip(SPLITS, given, strict=True) if each}
    seen, checksums = {}, []
    for name, examples in splits.items():
        if look is None and (keys := examples.keys) is not None:
            seen[name] = _Seen(np.arange(len(keys)), keys)
        else:
            seen[name], checksum = _read(name, examples, look)
            checksums.append(checksum)
    remarks = [
        f"only a sample of the split {name!r} was checked: {len(each.keys):,} of its "
        f"{len(splits[name]):,} examples."
        for name, each in seen.items()
        if len(each.keys) < len(splits[name])
    ]
    is_whole, marks = not remarks, []
    for name in list(splits)[1:]:
        if found := _overlap(name, splits, seen):
            # How many a sample finds depends on the machine's speed, and a mark must not.
            marks.append(found[0] if is_whole else f"some {name} examples are also in training")
            remarks.append(f"{'' if is_whole else 'at least '}{found[0]}: {found[1]}.")
    return dataclasses.replace(
        data,
        remarks=(*data.remarks, *remarks),
        departures=(*data.departures, *marks),
        checksum=hashlib.sha256(b"".join(checksums)).hexdigest() if look and is_whole else None,
    )


def row_keys(batch: Batch) -> np.ndarray:
    """A uint64 for each row, of its values in the types that a model gets."""
    leaves = sorted(trees.named_leaves(batch), key=lambda leaf: leaf[0])
    keys = np.zeros(len(leaves[0][1]), np.uint64)
    for _, array in leaves:
        kind = np.float32 if array.dtype.kind == "f" else np.int64
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(array, array.dtype if array.itemsize == 1 else kind)
        content = values.reshape(len(keys), -1).view(np.uint8)
        words = np.pad(content, ((0, 0), (0, -content.shape[1] % 8))).view(np.uint64)
        salts = shuffle.mix(np.arange(1, words.shape[1] + 1, dtype=np.uint64))
        keys = shuffle.mix(keys + shuffle.mix(words + salts).sum(axis=1))
    return keys


def without_weights(batch: Batch) -> Batch:
    return {name: part for name, part in batch.items() if name != "weights"}


def _read(name: str, examples: Examples, look: Look | None) -> tuple[_Seen, bytes]:
    parts, checksum = [], 0
    for indices, batch in _chunks(examples, first_seed=SPLITS.index(name) << 48):
        if look:
            look(name, indices, batch)
        keys = row_keys(without_weights(batch))
        # A sum, since the chunks' sizes follow the machine's speed.
        placed = {"index": indices, "key": keys.view(np.int64), "weights": batch.get("weights")}
        checksum += int(row_keys(placed).sum())
        stored = examples.keys_before_transform(indices)
        parts.append((indices, keys if stored is None else stored))
    indices, keys = map(np.concatenate, zip(*parts, strict=True))
    order = indices.argsort()
    return _Seen(indices[order], keys[order]), (checksum % 2**64).to_bytes(8)


def _chunks(examples: Examples, first_seed: int) -> Iterator[tuple[np.ndarray, Batch]]:
    """In a random order. Each split has its own seeds, or random examples would be equal."""
    count, run = len(examples), max(_RUN_LENGTH, examples.run_length)
    done, size, start = 0, run, time.perf_counter()
    while done < min(count, _MOST_ROWS):
        began, positions = time.perf_counter(), np.arange(done, min(done + size, count))
        indices = shuffle.permute_runs(positions, count, run, seed=0, epoch=0)
        batch = examples.read(indices, (indices + first_seed).astype(np.uint64))
        yield indices, batch
        done, now = done + len(indices), time.perf_counter()
        if now - start > SAMPLE_SEC and (now - start) * count / done > WHOLE_SEC:
            return
        is_small = sum(array.nbytes for array in trees.leaves(batch)) < _CHUNK_BYTES
        # A collated row depends on its chunk, and the checksum mustn't on the machine's speed.
        size *= 2 if is_small and now - began < _CHUNK_SEC and not examples.padding else 1


def _overlap(
    name: str, splits: Mapping[str, Examples], seen: Mapping[str, _Seen]
) -> tuple[str, str] | None:
    """How many examples of that split are in training too, and one of them."""
    held_out, train = seen[name], seen["train"]
    known = np.sort(train.keys)
    nearest = known[np.searchsorted(known, held_out.keys).clip(max=len(known) - 1)]
    if not (shared := np.flatnonzero(nearest == held_out.keys)).size:
        return None
    twin = train.indices[np.argmax(train.keys == held_out.keys[shared[0]])]
    first = splits[name].place(int(held_out.indices[shared[0]]))
    return (
        f"{len(shared):,} of {len(splits[name]):,} {name} examples are also in training",
        f"{first} of {name!r} equals {splits['train'].place(int(twin))} of 'train'",
    )
