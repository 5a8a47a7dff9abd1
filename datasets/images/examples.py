"""Labelled images as examples. They stay 8-bit, channels last, until they are on a device."""

import dataclasses
import functools
import hashlib
import random

import numpy as np
from PIL import Image

from timetrial.datasets import examples, shuffle
from timetrial.datasets.arrays import Arrays
from timetrial.datasets.decoded import Decoded
from timetrial.datasets.examples import Batch
from timetrial.datasets.images import pixels, randaugment
from timetrial.datasets.images.recipe import Recipe
from timetrial.datasets.images.scans import Scanned
from timetrial.datasets.images.sources import Files

_SAMPLED_IMAGES = 64
# The share of the side that `Turned` keeps, and the level of its background.
_TURNED_SHARE, _TURNED_GROUND = 6 / 7, 100


class Images(Decoded):
    """`before` is the split as it was found up to revision 2."""

    def __init__(self, split: Scanned, before: Scanned, recipe: Recipe) -> None:
        self._source, self._found = split.source, split.found
        self._before, self._recipe, self._revision = before, recipe, examples.REVISION

    def __len__(self) -> int:
        return len(self._source)

    @functools.cached_property
    def fingerprint(self) -> str:
        return examples.digest(len(self), {key: self._found[key] for key in ("picture", "label")})

    @functools.cached_property
    def sampled_fingerprint(self) -> str:
        source = self._before.source
        labels = source.labels.tolist() if isinstance(source, Files) else 0
        hashed = hashlib.sha256(repr((len(source), labels)).encode())
        for index in examples.spread(len(source), _SAMPLED_IMAGES).tolist():
            image = source.read(index)
            hashed.update(f"{image.label} ".encode() + image.content)
        return hashed.hexdigest()

    @property
    def keys(self) -> np.ndarray:
        return self._found["picture"] ^ shuffle.mix(self._found["label"].astype(np.uint64))

    def place(self, index: int) -> str:
        return self._source.name(index)

    def of_revision(self, revision: int) -> "Images":
        if revision > examples.LAST_SAMPLED_REVISION:
            return self
        recipe = dataclasses.replace(self._recipe, on_grey=False, bits=16)
        earlier = Images(self._before, self._before, recipe)
        earlier._revision = revision
        return earlier

    def decode(self, index: int, seed: int) -> Batch:
        encoded, recipe, draws = self._source.read(index), self._recipe, random.Random(seed)
        is_random = recipe.central_share is None
        crop = (
            functools.partial(pixels.random_box, draws)
            if recipe.central_share is None
            else functools.partial(pixels.central_box, recipe.size, recipe.central_share)
        )
        with pixels.explained(encoded.name):
            image = pixels.square(encoded.content, recipe, crop, is_random)
        if is_random and draws.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if recipe.randaugment:
            image = randaugment.apply(image, draws, self._revision)
        return {"inputs": np.asarray(image), "targets": np.int64(encoded.label)}


class Shifted(Arrays):
    """Grey images in memory, as RGB. Each visit moves one by up to `most` pixels each way."""

    def __init__(self, grey: np.ndarray, labels: np.ndarray, most: int) -> None:
        super().__init__(inputs=grey, targets=labels)
        padded = np.pad(grey, ((0, 0), (most, most), (most, most)))
        self._windows = np.lib.stride_tricks.sliding_window_view(padded, grey.shape[1:], (1, 2))
        self._labels = labels

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Batch:
        choices = self._windows.shape[1]
        down, across = np.divmod((seeds % choices**2).astype(np.int64), choices)
        grey = self._windows[indices, down, across]
        return {"inputs": np.stack([grey] * 3, axis=-1), "targets": self._labels[indices]}


class Turned(Arrays):
    """Grey images in memory, each turned by up to `degrees` either way and cut to RGB of `size`.

    Each visit moves an image by up to `shift` pixels. Black becomes grey, so that the normalised
    background is near zero.
    """

    def __init__(
        self,
        grey: np.ndarray,
        labels: np.ndarray,
        size: int,
        degrees: float,
        shift: float = 0,
        keeps_angles: bool = True,
    ) -> None:
        super().__init__(inputs=grey, targets=labels)
        self._grey, self._labels, self._most, self._shift = grey, labels, np.radians(degrees), shift
        self._turns = np.random.RandomState(0).uniform(-1, 1, len(grey)) if keeps_angles else None
        line = ((np.arange(size) + 0.5) / size - 0.5) * _TURNED_SHARE * grey.shape[1]
        self._places = line[:, None] + 1j * line  # Row and column, from the centre.

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Batch:
        from scipy import ndimage

        draws = shuffle.mix(seeds).view(np.int16).reshape(-1, 4) / 2**15
        turns = draws[:, 0] if self._turns is None else self._turns[indices]
        centres = (self._grey.shape[1] - 1) / 2 + self._shift * draws[:, 1:3]
        places = np.multiply.outer(np.exp(1j * self._most * turns), self._places)
        places += (centres @ [1, 1j])[:, None, None]
        where = np.broadcast_arrays(indices[:, None, None], places.real, places.imag)
        grey = ndimage.map_coordinates(self._grey, where, order=1) // 2 + _TURNED_GROUND
        return {"inputs": np.stack([grey] * 3, axis=-1), "targets": self._labels[indices]}
