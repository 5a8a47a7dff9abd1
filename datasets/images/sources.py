"""Where encoded images are: in a folder for each class, or in TFRecords."""

import abc
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.datasets import conversions, host, split_files, tfrecords
from timetrial.datasets.paths import Paths

#: What may lie among the images. Any other file must be one, whatever its name.
_NOT_IMAGES = (".csv", ".db", ".ini", ".json", ".md", ".tar", ".txt", ".xml")


@dataclasses.dataclass(frozen=True)
class Encoded:
    content: bytes
    label: int
    #: For a message.
    name: str


class Source(abc.ABC):
    #: The files that it reads.
    paths: Sequence[str | Path]

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, index: int) -> Encoded: ...


class Files(Source):
    def __init__(self, labelled: Sequence[tuple[str, int]]) -> None:
        self.paths = Paths(path for path, _ in labelled)
        self.labels = np.array([label for _, label in labelled], np.int64)

    def __len__(self) -> int:
        return len(self.paths)

    def read(self, index: int) -> Encoded:
        path = str(self.paths[index])
        try:
            with open(path, "rb", buffering=0) as file:
                return Encoded(file.readall(), int(self.labels[index]), path)
        except OSError as error:
            raise UsageError(f"can't read {path}: {error.strerror}.") from None


class Records(Source):
    def __init__(self, paths: Sequence[Path]) -> None:
        def index() -> dict[str, np.ndarray]:
            host.notify(f"Indexing {len(paths):,} files in {paths[0].parent}.")
            each = [tfrecords.offsets(path) for path in paths]
            offsets = np.array([offset for offsets in each for offset in offsets], np.int64)
            return {"offsets": offsets, "ends": np.cumsum([len(offsets) for offsets in each])}

        self.paths, self._index = paths, conversions.arrays("offsets", paths, index)

    def __len__(self) -> int:
        return len(self._index["offsets"])

    def read(self, index: int) -> Encoded:
        path = Path(self.paths[int(self._index["ends"].searchsorted(index, "right"))])
        offset = int(self._index["offsets"][index])
        with tfrecords.explained(path):
            (image,), (label,) = tfrecords.features(
                tfrecords.read_at(path, offset), "image", "label"
            )
        return Encoded(image, label, f"the record at byte {offset:,} of {path}")


def class_folders(root: Path) -> tuple[list[str], dict[str, Source]]:
    """The classes in the order of their labels, and the splits.

    `root` holds a folder for each split, or else the classes, of which a tenth is held out.
    """
    splits = split_files.by_split(root, None)
    for first, second, *_ in (each for each in splits.values() if len(each) > 1):
        raise UsageError(f"{root} has both {first.name} and {second.name}. Keep one.")
    classes = [each.name for each in _folders_in(splits["train"][0] if splits else root)]
    if len(classes) < 2:
        raise UsageError(f"{root} needs a folder of images for each of two or more classes.")
    if splits:
        return classes, {name: Files(_labelled(each[0], classes)) for name, each in splits.items()}
    parts: dict[bool, list[tuple[str, int]]] = {False: [], True: []}
    for path, label in _labelled(root, classes):
        parts[split_files.is_held_out(os.path.relpath(path, root))].append((path, label))
    return classes, {"train": Files(parts[False]), "validation": Files(parts[True])}


def _folders_in(folder: Path) -> list[Path]:
    return [each for each in split_files.listed(folder) if each.is_dir()]


def _labelled(folder: Path, classes: list[str]) -> list[tuple[str, int]]:
    def refuse(error: OSError) -> None:
        raise UsageError(f"can't read {error.filename}: {error.strerror}.")

    found = []
    for own in _folders_in(folder):
        if own.name not in classes:
            raise UsageError(f"{own} is a class that the training split doesn't have.")
        label = classes.index(own.name)
        for parent, inner, names in os.walk(own, onerror=refuse):
            inner[:] = sorted(name for name in inner if name[0] != ".")
            images = (n for n in names if n[0] != "." and not n.lower().endswith(_NOT_IMAGES))
            found += [(f"{parent}/{name}", label) for name in sorted(images)]
    return found
