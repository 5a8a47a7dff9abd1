"""Opening a prepared data set and reading windows of its tokens."""

import bisect
import dataclasses
import itertools
import mmap
import posixpath
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from timetrial.common.storage import Folder
from timetrial.datasets import host
from timetrial.datasets.text import verification
from timetrial.datasets.text.manifest import MANIFEST, Manifest, damaged


class TokenStream:
    """A split's documents, end to end. Window i is the `context + 1` tokens after window i - 1."""

    def __init__(self, shards: Sequence[np.ndarray]) -> None:
        self._shards = tuple(shards)
        self._starts = [0, *itertools.accumulate(len(shard) for shard in shards)]

    @property
    def num_tokens(self) -> int:
        return self._starts[-1]

    def num_windows(self, context: int) -> int:
        return self.num_tokens // (context + 1)

    def windows(self, indices: np.ndarray, context: int) -> np.ndarray:
        """A new int32 array of shape (len(indices), context + 1)."""
        width, count = context + 1, self.num_windows(context)
        result = np.empty((len(indices), width), np.int32)
        for row, index in enumerate(np.asarray(indices).tolist()):
            if not 0 <= index < count:
                raise IndexError(f"window {index} is outside the stream's {count} windows")
            start = index * width
            shard = bisect.bisect_right(self._starts, start) - 1
            offset = start - self._starts[shard]
            tokens = self._shards[shard][offset : offset + width]
            while len(tokens) < width:
                shard += 1
                tokens = np.concatenate([tokens, self._shards[shard][: width - len(tokens)]])
            result[row] = tokens
        return result


@dataclasses.dataclass(frozen=True)
class Dataset:
    location: str
    fingerprint: str  # Of the tokens and their split: the same for the same data anywhere.
    source: str  # "sotu", "finewebedu", "algoperf", "tfds" or "files".
    complete: bool  # False for a subset of the source, or of FineWeb-Edu's sample-10BT.
    tokenizer: str  # "bytes", "gpt2", or a name for messages.
    vocab_size: int
    train: TokenStream
    validation: TokenStream
    overlap: str | None = None  # Counts the documents that the two share.


def has_dataset(location: str) -> bool:
    """Whether a preparation has finished there. `open_dataset` checks the result."""
    folder = Folder.at(location)
    with host.storage_errors(folder, "can't read"):
        return folder.has(MANIFEST)


def open_dataset(location: str) -> Dataset:
    """Checks the data against its manifest and maps it, from a local copy if it is in a bucket."""
    folder = Folder.at(location)
    with host.storage_errors(folder, "can't read the data in"):
        manifest = Manifest.read(folder)
        check_in_place(folder, manifest)
        local = Path(folder.path) if folder.is_disk else verification.stage(folder, manifest)
        train, validation = (
            TokenStream([_mapped(local / shard.name, manifest.dtype) for shard in split.shards])
            for split in (manifest.train, manifest.validation)
        )
    return Dataset(
        location=str(folder),
        fingerprint=manifest.fingerprint,
        source=manifest.source,
        complete=manifest.complete,
        tokenizer=manifest.tokenizer,
        vocab_size=manifest.vocab_size,
        train=train,
        validation=validation,
        overlap=manifest.overlap,
    )


def check_in_place(folder: Folder, manifest: Manifest) -> None:
    """Checksums on a disk. In a bucket only sizes: the checksums are checked in staging."""
    if folder.is_disk:
        faults = list(verification.faults(Path(folder.path), manifest.shards).values())
    else:
        folder.fs.invalidate_cache()
        listing = folder.fs.ls(folder.path, detail=True)
        sizes = {posixpath.basename(entry["name"]): entry["size"] for entry in listing}
        found = (verification.size_fault(shard, sizes.get(shard.name)) for shard in manifest.shards)
        faults = [fault for fault in found if fault]
    if faults:
        raise damaged(folder, faults[0])


def _mapped(path: Path, dtype: np.dtype) -> np.ndarray:
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    memory.madvise(mmap.MADV_RANDOM)  # Read-ahead would fetch megabytes for a 2 kB window.
    return np.frombuffer(memory, dtype)
