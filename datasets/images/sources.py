"""Where encoded images are: in files of their own, or in TFRecords."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.datasets import conversions, host, tfrecords
from timetrial.datasets.shared_memory import Paths


@dataclasses.dataclass(frozen=True)
class Encoded:
    content: bytes
    label: int
    #: For a message.
    name: str


class Files:
    def __init__(self, labelled: Sequence[tuple[str, int]]) -> None:
        self.paths = Paths(path for path, _ in labelled)
        self.labels = np.array([label for _, label in labelled], np.int64)

    def __len__(self) -> int:
        return len(self.paths)

    def name(self, index: int) -> str:
        return str(self.paths[index])

    def part(self, indices: np.ndarray) -> "Files":
        return Files([(self.name(n), int(self.labels[n])) for n in indices.tolist()])

    def read(self, index: int) -> Encoded:
        path = self.name(index)
        try:
            with open(path, "rb", buffering=0) as file:
                return Encoded(file.readall(), int(self.labels[index]), path)
        except OSError as error:
            raise UsageError(f"can't read {path}: {error.strerror}.") from None


class Records:
    def __init__(self, paths: Sequence[Path]) -> None:
        def index() -> dict[str, np.ndarray]:
            host.notify(f"Indexing {len(paths):,} files in {paths[0].parent}.")
            each = [tfrecords.offsets(path) for path in paths]
            offsets = np.array([offset for offsets in each for offset in offsets], np.int64)
            return {"offsets": offsets, "ends": np.cumsum([len(offsets) for offsets in each])}

        self.paths, self._index = paths, conversions.arrays("offsets", paths, index)

    def __len__(self) -> int:
        return len(self._index["offsets"])

    def name(self, index: int) -> str:
        return self.read(index).name

    def read(self, index: int) -> Encoded:
        path = self.paths[int(self._index["ends"].searchsorted(index, "right"))]
        offset = int(self._index["offsets"][index])
        with tfrecords.explained(path):
            record = tfrecords.read_at(path, offset)
            (image,), (label,) = tfrecords.features(record, "image", "label")
        return Encoded(image, label, f"the record at byte {offset:,} of {path}")


Source = Files | Records
