"""MRI slices made from a quarter of their k-space columns, beside the whole ones."""

import abc
import copy
import functools
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.datasets import conversions, decoded, examples
from timetrial.datasets.decoded import Decoded
from timetrial.datasets.examples import Batch
from timetrial.datasets.workers import Workers

CENTRE_SHARE, ACCELERATION = 0.08, 4
_CLIP = 6
_TARGET = "reconstruction_esc"
_SAMPLED_SLICES = 8
#: A slice that varies by less than this share of its mean is constant but for rounding.
_ROUNDING = 1e-5
#: Values beyond these have squares that fp32 can't hold.
_LEAST_RANGE, _MOST_RANGE = 2.0**-40, 2.0**40
#: A volume's `max`, or the image of its k-space, is on another scale if it is so many times off.
_OTHER_SCALE = 8
_COMPARED_ONE_IN = 8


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
    _is_as_before = False

    def __init__(self, size: int, draws: np.ndarray | None = None) -> None:
        self._size, self._draws = size, draws

    @abc.abstractmethod
    def whole(self, index: int) -> tuple[np.ndarray, np.ndarray, float]:
        """A slice's k-space, its image, and the range of its volume's values."""

    def decode(self, index: int, seed: int) -> Batch:
        kspace, target, volume_max = self.whole(index)
        width = kspace.shape[1]
        if self._draws is None:
            draws = np.frombuffer(hashlib.shake_128(b"%d" % seed).digest(4 * width), "<u4") / 2**32
        else:
            draws = self._draws[:width]
        image = image_of(kspace * kept_columns(draws), self._size)
        mean, std = image.mean(), image.std()
        if self._is_as_before:
            std = std or 1
        elif std <= _ROUNDING * mean:
            std = volume_max or 1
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
        counts = [self._count_slices(path) for path in paths]
        self._places = [
            (p, n) for p, count in zip(paths, counts, strict=True) for n in range(count)
        ]

        def scan() -> Batch:
            look = functools.partial(_look, self._places)
            return decoded.scan(len(self), look, f"slices from {paths[0].parent}")

        self._found = conversions.arrays("slices", paths, scan)
        parts = {name: np.split(x, np.cumsum(counts)[:-1]) for name, x in self._found.items()}
        self._given, self._ranges = {path: _given_range(path) for path in paths}, {}
        for n, path in enumerate(paths):
            volume = {name: each[n] for name, each in parts.items()}
            _check_scales(path, volume)
            self._ranges[path] = _range(volume, self._given[path])
        #: The volumes whose attribute `max` is missing, or no range for their values.
        self.measured = [path for path in paths if self._ranges[path] != self._given[path]]

    def __len__(self) -> int:
        return len(self._places)

    @functools.cached_property
    def fingerprint(self) -> str:
        ranges = np.array([self._ranges[path] for path, _ in self._places])
        return examples.digest(len(self), {"keys": self._found["key"], "ranges": ranges})

    @functools.cached_property
    def sampled_fingerprint(self) -> str:
        chosen = examples.spread(len(self), _SAMPLED_SLICES)
        return examples.digest(len(self), {str(n): _read(*self._places[n])[:1] for n in chosen})

    @property
    def keys(self) -> np.ndarray:
        """Constant slices, as pad many volumes, are no leak: each gets a key of its own."""
        keys = self._found["key"].copy()
        for index in np.flatnonzero(self._found["is_constant"]).tolist():
            keys[index] = examples.key(os.fsencode(self.place(index)))
        return keys

    @property
    def scores_as_before(self) -> bool:
        is_rescaled = any(map(_is_extreme, self._ranges.values()))
        return not (self.measured or is_rescaled or self._found["is_constant"].any())

    def place(self, index: int) -> str:
        return "slice {1} of {0}".format(*self._places[index])

    def of_revision(self, revision: int) -> "Volumes":
        earlier = copy.copy(self)
        earlier._is_as_before = revision <= examples.LAST_SAMPLED_REVISION
        earlier._loaded = None
        return earlier

    def whole(self, index: int) -> tuple[np.ndarray, np.ndarray, float]:
        path, number = self._places[index]
        (kspace, target), most = _read(path, number), self._ranges[path]
        if self._is_as_before:
            return kspace, target, self._given[path]
        if _is_extreme(most):
            return kspace.astype(np.complex128) / most, target.astype(np.float64) / most, 1.0
        return kspace, target, most

    def _count_slices(self, path: Path) -> int:
        try:
            with _opened(path) as file:
                shapes: dict[str, Any] = {
                    name: getattr(part, "shape", ()) for name, part in file.items()
                }
                kinds = [
                    getattr(file.get(n), "dtype", np.dtype("O")).kind for n in ("kspace", _TARGET)
                ]
        except OSError as error:
            raise UsageError(f"{path} is not a whole HDF5 file: {error}") from None
        kspace, target = shapes.get("kspace", ()), shapes.get(_TARGET, ())
        are_numbers = kinds[0] == "c" and kinds[1] in "biufc"
        if not (are_numbers and len(kspace) == len(target) == 3 and kspace[0] == target[0] > 0):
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


def _read(path: Path, number: int) -> tuple[np.ndarray, np.ndarray]:
    try:
        with _opened(path) as file:
            kspace, target = file["kspace"][number], file[_TARGET][number]
    except OSError as error:
        raise UsageError(f"can't read slice {number} of {path}: {error}") from None
    for name, values in (("kspace", kspace), (_TARGET, target)):
        if not np.isfinite(values).all():
            raise UsageError(f"slice {number} of {path} has values in `{name}` that aren't finite.")
    if np.iscomplexobj(target) and target.imag.any():
        raise UsageError(f"slice {number} of {path} has a complex `{_TARGET}`. Save its magnitude.")
    return kspace, target.real


def _look(places: Sequence[tuple[Path, int]], index: int) -> Batch:
    """In the widest types, so that another saving of the same values has the same key."""
    kspace, target = _read(*places[index])
    kspace, target = kspace.astype("<c16"), target.astype("<f8")
    parts = abs(kspace.view("<f8"))
    size, brightness = min(*kspace.shape, *target.shape), (0.0, 0.0)
    if places[index][1] % _COMPARED_ONE_IN == 0:
        brightness = image_of(kspace, size).mean(), abs(_centre(target, size)).mean()
    return {
        "key": np.uint64(examples.key(repr((kspace.shape, target.shape)).encode(), kspace, target)),
        "least": target.min(),
        "most": target.max(),
        "brightness": np.array(brightness),
        # Its k-space is at most one complex number.
        "is_constant": np.bool_(np.count_nonzero(parts > _ROUNDING * parts.max()) <= 2),
    }


def _check_scales(path: Path, volume: Batch) -> None:
    """Targets are normalised as their inputs are, and clipped: on another scale, they are flat."""
    image, target = volume["brightness"].mean(axis=0)
    if max(image, target) > _OTHER_SCALE * min(image, target) > 0:
        raise UsageError(
            f"in {path}, the image of `kspace` is {image / target:.3g} times as bright as "
            f'`{_TARGET}`. They need one scale, under the centred FFT with norm="ortho".'
        )


def _given_range(path: Path) -> float:
    """The attribute `max`, or 0 if that is no number."""
    with _opened(path) as file:
        try:
            return float(np.asarray(file.attrs.get("max", 0)).item())
        except (TypeError, ValueError):
            return 0.0


def _range(volume: Batch, given: float) -> float:
    """For SSIM. fastMRI measures it from 0, which is right unless the values lie far from 0."""
    least, most = float(volume["least"].min()), float(volume["most"].max())
    span = max(most, 0) - min(least, 0)
    if 0 < most - least < span / 2:
        span = most - least
    is_near = span / _OTHER_SCALE <= given <= span * _OTHER_SCALE
    return given if is_near or (not span and 0 < given < np.inf) else span


def _is_extreme(volume_range: float) -> bool:
    return volume_range > 0 and not _LEAST_RANGE < volume_range < _MOST_RANGE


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
