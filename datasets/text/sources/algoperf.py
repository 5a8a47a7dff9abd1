"""AlgoPerf's own `train/` and `val/` snapshots: GPT-2 ids that keep their split and order."""

import importlib.util
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.datasets import host
from timetrial.datasets.text.manifest import digest
from timetrial.datasets.text.sources import listing
from timetrial.datasets.text.sources.source import Part, Source, bad_input
from timetrial.datasets.text.tokenization import GPT2_IDS

_WINDOW = 1025
_TRAIN_TOKENS = 8_749_870 * _WINDOW  # AlgoPerf's `num_train_examples`.
_VALIDATION_TOKENS = 100_000 * _WINDOW  # The part of `val/` that is scored.
_TOLERANCE = 0.01  # AlgoPerf draws its split at random, so two whole copies differ a little.
_STORED_BYTES_PER_TOKEN = 11  # 112 GB for ten billion.


def has_snapshots(folder: Path) -> bool:
    return all((folder / name / "snapshot.metadata").is_file() for name in ("train", "val"))


def open_source(folder: Path, max_tokens: int | None) -> Source:
    if not has_snapshots(folder):
        raise UsageError(f"{folder} needs train/ and val/, each with a snapshot.metadata file.")
    if importlib.util.find_spec("tensorflow") is None:
        raise UsageError("reading AlgoPerf's snapshots needs TensorFlow: pip install tensorflow.")
    # A subset takes the start of each split, in the usual proportion.
    limit = math.inf if max_tokens is None else max_tokens / 10
    parts = [
        _part(folder / "val", "validation", limit),
        _part(folder / "train", "train", 9 * limit),
    ]

    def is_whole(train: int, validation: int) -> bool:
        near = abs(train / _TRAIN_TOKENS - 1) <= _TOLERANCE
        return max_tokens is None and near and validation >= _VALIDATION_TOKENS

    return Source("algoperf", f"--source=algoperf:{folder}", parts, is_whole=is_whole)


def _part(folder: Path, split: str, max_tokens: float) -> Part:
    def read() -> Iterator[np.ndarray]:
        total = 0
        for ids in _documents(folder):
            total += len(ids)
            if total > max_tokens:
                return
            yield ids

    next(_documents(folder), None)
    paths = sorted(listing.walk(folder))
    tokens = sum(path.stat().st_size for path in paths) / _STORED_BYTES_PER_TOKEN
    version = digest([host.file_version(path) for path in paths])
    return Part(str(folder), version, int(tokens * GPT2_IDS.bytes_per_token), read, split)


def _documents(folder: Path) -> Iterator[np.ndarray]:
    import tensorflow as tf

    count = 0
    try:
        with tf.device("CPU"):
            snapshot = tf.data.Dataset.load(str(folder))
            fields = snapshot.element_spec
            spec = fields.get("input_ids") if isinstance(fields, dict) else None
            if spec is None or not spec.dtype.is_integer or spec.shape.rank != 1:
                raise ValueError("its records have no list of integers named input_ids")
            batches = snapshot.map(lambda record: record["input_ids"]).ragged_batch(256)
        for batch in batches:
            if not isinstance(batch, tf.RaggedTensor):
                batch = tf.RaggedTensor.from_tensor(batch)
            ids, ends = batch.values.numpy(), batch.row_splits.numpy()
            if len(ids) and not 0 <= ids.min() <= ids.max() < GPT2_IDS.vocab_size:
                raise ValueError("it has ids outside GPT-2's vocabulary")
            count += len(ends) - 1
            yield from np.split(ids, ends[1:-1])
        expected = int(snapshot.cardinality())
        if expected >= 0 and count != expected:
            raise ValueError(f"it has {count:,} of its {expected:,} documents")
    except (ValueError, tf.errors.OpError) as error:
        raise bad_input(f"can't read the snapshot {folder}", error) from None
