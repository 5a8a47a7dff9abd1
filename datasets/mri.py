"""MRI slices made from a quarter of their k-space columns, beside the whole ones."""

import abc
import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.datasets import examples
from timetrial.datasets.decoded import Decoded
from timetrial.datasets.examples import Batch
from timetrial.datasets.workers import Workers

CENTRE_SHARE, ACCELERATION = 0.08, 4
_CLIP = 6
_TARGET = "reconstruction_esc"
_HASHED_SLICES = 8


def kept_columns(draws: np.ndarray) -> np.ndarray:
    """Given a uniform draw for each column."""
    width = len(draws)
    centre = int(CENTRE_SHARE * width)
    is_kept = draws < (width / ACCELERATION - centre) / (width - centre)
    start = (width - centre + 1) // 2
    is_kept[start : start + centre] = True
    return is_kept


def image_of(kspace: np.ndarray, size: int) -> np.ndarray:
    from scipy import fft

    return abs(_centre(fft.fftshift(fft.ifft2(fft.ifftshift(kspace), norm="ortho")), size))


def _centre(image: np.ndarray, size: int) -> np.ndarray:
    top, left = ((side - size) // 2 for side in image.shape)
    return image[top : top + size, left : left + size]


class Slices(Decoded):
    """Each keeps its mask from one epoch to the next. With `draws`, all share those."""

    keeps_seeds = True

    def __init__(self, size: int, draws: np.ndarray | None = None) -> None:
        self._size, self._draws = size, draws

    @abc.abstractmethod
    def whole(self, index: int) -> tuple[np.ndarray, np.ndarray, float]:
        """A slice's k-space, its image, and the largest value in its volume."""

    def decode(self, index: int, seed: int) -> Batch:
        kspace, target, volume_max = self.whole(index)
        width = kspace.shape[1]
        if self._draws is None:
            draws = np.frombuffer(hashlib.shake_128(b"%d" % seed).digest(4 * width), "<u4") / 2**32
        else:
            draws = self._draws[:width]
        image = image_of(kspace * kept_columns(draws), self._size)
        mean, std = image.mean(), image.std() or 1  # A blank slice has none.
        inputs, targets = (
            ((each - mean) / std).clip(-_CLIP, _CLIP)
            for each in (image, _centre(target, self._size))
        )
        parts = {"inputs": inputs, "targets": targets, "mean": mean, "std": std}
        return {key: np.float32(x) for key, x in (parts | {"volume_max": volume_max}).items()}


class Volumes(Slices):
    """HDF5 files in fastMRI's single-coil layout."""

    def __init__(self, paths: Sequence[Path], size: int, draws: np.ndarray | None = None) -> None:
        super().__init__(size, draws)
        self._places = [(path, n) for path in paths for n in range(self._count_slices(path))]

    def __len__(self) -> int:
        return len(self._places)

    @functools.cached_property
    def fingerprint(self) -> str:
        chosen = examples.spread(len(self), _HASHED_SLICES)
        return examples.digest(len(self), {str(n): self.whole(n)[:1] for n in chosen})

    def whole(self, index: int) -> tuple[np.ndarray, np.ndarray, float]:
        path, number = self._places[index]
        try:
            with _opened(path) as file:
                kspace, target = file["kspace"][number], file[_TARGET][number]
                volume_max = float(file.attrs.get("max", 0))
        except OSError as error:
            raise UsageError(f"can't read slice {number} of {path}: {error}") from None
        if not np.isfinite(kspace.sum() + target.sum()):
            raise UsageError(f"slice {number} of {path} has values that aren't finite.")
        return kspace, target, volume_max

    def _count_slices(self, path: Path) -> int:
        try:
            with _opened(path) as file:
                shapes: dict[str, Any] = {
                    name: getattr(part, "shape", ()) for name, part in file.items()
                }
                is_complex = "kspace" in file and getattr(file["kspace"], "dtype", 0) in (
                    "c8",
                    "c16",
                )
        except OSError as error:
            raise UsageError(f"{path} is not a whole HDF5 file: {error}") from None
        kspace, target = shapes.get("kspace", ()), shapes.get(_TARGET, ())
        if not (is_complex and len(kspace) == len(target) == 3 and kspace[0] == target[0]):
            raise UsageError(
                f"{path} needs a complex `kspace` and a real `{_TARGET}`, each of the shape "
                f"(slices, rows, columns). It has {shapes}."
            )
        if (least := min(*kspace[1:], *target[1:])) < self._size:
            raise UsageError(
                f"{path} has a side of {least}. Set `model.image_size` to at most that."
            )
        if self._draws is not None and kspace[2] > len(self._draws):
            raise UsageError(f"{path} has more than {len(self._draws):,} columns.")
        return kspace[0]


def _opened(path: Path) -> Any:
    """Without HDF5's lock, which some mounts refuse and a reader doesn't need."""
    import h5py

    return h5py.File(path, "r", locking=False)


class Simulated(Slices):
    """Square images in memory, whose k-space is computed."""

    def __init__(self, images: np.ndarray) -> None:
        super().__init__(images.shape[-1])
        self._images, self._max = images, float(images.max())

    def __len__(self) -> int:
        return len(self._images)

    @property
    def fingerprint(self) -> str:
        return examples.digest(len(self), {"images": self._images})

    def use_workers(self, workers: Workers) -> None:
        """They are too small to gain from it."""

    def whole(self, index: int) -> tuple[np.ndarray, np.ndarray, float]:
        from scipy import fft

        image = self._images[index].astype(np.float32)
        return fft.fftshift(fft.fft2(fft.ifftshift(image), norm="ortho")), image, self._max
