"""Labelled images as examples. They stay 8-bit, channels last, until they are on a device."""

import contextlib
import dataclasses
import functools
import hashlib
import random
from pathlib import Path

import numpy as np
from PIL import Image

from timetrial.common.errors import UsageError
from timetrial.datasets import conversions, examples, host
from timetrial.datasets.arrays import Arrays
from timetrial.datasets.decoded import Decoded
from timetrial.datasets.examples import Batch
from timetrial.datasets.images import pixels, randaugment
from timetrial.datasets.images.recipe import Recipe
from timetrial.datasets.images.sources import Files, Source
from timetrial.datasets.workers import Workers

#: A larger split would take too long to check, so a bad image is named only once it is read.
MOST_CHECKED = 200_000
_HASHED_IMAGES, _CHECKED_AT_ONCE = 64, 1024


class Images(Decoded):
    def __init__(self, source: Source, recipe: Recipe, revision: int = examples.REVISION) -> None:
        self._source, self._recipe, self._revision = source, recipe, revision

    def __len__(self) -> int:
        return len(self._source)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of the encoded bytes, since the pixels depend on the decoder's version."""
        labels = self._source.labels.tolist() if isinstance(self._source, Files) else 0
        hashed = hashlib.sha256(repr((len(self), labels)).encode())
        for index in examples.spread(len(self), _HASHED_IMAGES).tolist():
            image = self._source.read(index)
            hashed.update(f"{image.label} ".encode() + image.content)
        return hashed.hexdigest()

    def of_revision(self, revision: int) -> "Images":
        return Images(self._source, self._recipe, revision)

    def decode(self, index: int, seed: int) -> Batch:
        encoded, recipe, draws = self._source.read(index), self._recipe, random.Random(seed)
        if not 0 <= encoded.label < recipe.classes:
            raise UsageError(
                f"{encoded.name} has the label {encoded.label}, and `model.classes` is "
                f"{recipe.classes}."
            )
        is_random = recipe.central_share is None
        crop = (
            functools.partial(pixels.random_box, draws)
            if recipe.central_share is None
            else functools.partial(pixels.central_box, recipe.size, recipe.central_share)
        )
        try:
            image = pixels.square(encoded.content, recipe.size, crop, recipe.upright, is_random)
        except Image.UnidentifiedImageError:
            raise UsageError(f"{encoded.name} is not an image. Remove it.") from None
        except Exception as error:  # Each format's decoder has errors of its own.
            raise UsageError(f"can't decode {encoded.name}: {error}") from None
        if is_random and draws.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if recipe.randaugment:
            image = randaugment.apply(image, draws, self._revision)
        return {"inputs": np.asarray(image), "targets": np.int64(encoded.label)}


def check_once(source: Source, recipe: Recipe) -> None:
    """Decodes every image, so that a bad one ends no trial half-way."""

    def check() -> dict[str, np.ndarray]:
        host.notify(f"Checking {len(source):,} images, from {source.paths[0]} on.")
        images = Images(source, dataclasses.replace(recipe, size=1, randaugment=False))
        with contextlib.closing(Workers()) as workers:
            images.use_workers(workers)
            for first in range(0, len(source), _CHECKED_AT_ONCE):
                images.read_fixed(range(first, min(first + _CHECKED_AT_ONCE, len(source))))
        return {}

    if 0 < len(source) <= MOST_CHECKED:
        conversions.arrays("checked", [*map(Path, source.paths)], check, recipe.classes)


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
