"""Every image is decoded once, for its hash, and so that a bad one ends no trial half-way."""

import dataclasses
import functools
import io
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from timetrial.common.errors import UsageError
from timetrial.datasets import conversions, decoded, examples
from timetrial.datasets.examples import Batch
from timetrial.datasets.images import pixels
from timetrial.datasets.images.recipe import Recipe
from timetrial.datasets.images.sources import Files, Source

#: An image with fewer of the 256 levels shows next to nothing. 12 bits taken for 16 have 16.
_FEWEST_LEVELS = 20
#: The upper byte of 13 bits.
_DIM_COLOUR = 32
#: Images with larger values use all 16 bits, and are merely dark.
_MOST_SENSOR_BITS = 14


@dataclasses.dataclass(frozen=True)
class Scanned:
    source: Source
    #: What `_look` gives, with a row for each image.
    found: Batch

    def where(self, is_kept: np.ndarray) -> "Scanned":
        if is_kept.all():
            return self
        assert isinstance(self.source, Files)
        kept = {name: column[is_kept] for name, column in self.found.items()}
        return Scanned(self.source.part(np.flatnonzero(is_kept)), kept)

    def names(self, is_meant: np.ndarray) -> list[str]:
        return [self.source.name(index) for index in np.flatnonzero(is_meant).tolist()]


def scanned(source: Source, home: Path, recipe: Recipe) -> Scanned:
    """`home` is the folder of the source's files, or the first of them."""

    def scan() -> Batch:
        look = functools.partial(_look, source, recipe)
        return decoded.scan(len(source), look, f"images from {home}")

    if not len(source):
        raise UsageError(f"{home} has no images.")
    found = conversions.arrays("images", [home, *source.paths], scan, recipe.on_grey)
    if isinstance(source, Files):  # Their labels also depend on another split's folders.
        found["label"] = source.labels
    labels = found["label"]
    for index in np.flatnonzero((labels < 0) | (labels >= recipe.classes))[:1].tolist():
        raise UsageError(
            f"{source.name(index)} has the label {labels[index]}, and `model.classes` is "
            f"{recipe.classes}."
        )
    return Scanned(source, found)


def bits_in_use(splits: Iterable[Scanned]) -> int:
    """One depth for all 16-bit images, since their brightness may tell their class."""
    splits = list(splits)
    peaks = [each.found["most"] * each.found["is_deep"] for each in splits]
    top = int(np.argmax([each.max(initial=0) for each in peaks]))
    bits = int(peaks[top].max(initial=0)).bit_length()
    bits = bits if 0 < bits <= _MOST_SENSOR_BITS else 16
    brightest = splits[top].source.name(int(peaks[top].argmax()))
    for split in splits:
        least, most = split.found["least"], split.found["most"]
        is_picture = split.found["is_deep"] & (most > least)
        spans = pixels.levels(most, bits) - pixels.levels(least, bits)
        for is_lost in (_if_usual(spans < _FEWEST_LEVELS, is_picture), is_picture & (spans == 0)):
            for index in np.flatnonzero(is_lost)[:1].tolist():
                raise UsageError(
                    f"{split.source.name(index)} would be blank: its values go from "
                    f"{least[index]:,} to {most[index]:,}, and all 16-bit images share one scale, "
                    f"up to the {peaks[top].max():,} of {brightest}. "
                    "Save them with 8 bits, at the contrast that the model should see."
                )
        for name in split.names(_if_usual(most < _DIM_COLOUR, split.found["is_cut"]))[:1]:
            raise UsageError(
                f"{name} would be black: of 16-bit colour, only the upper 8 bits can be read. Save "
                "the images with 8 bits, or scale them up to 65,535."
            )
    return bits


def _if_usual(has_fault: np.ndarray, is_meant: np.ndarray) -> np.ndarray:
    """A few dark images may be dark scenes."""
    return has_fault & is_meant & (2 * (has_fault & is_meant).sum() > is_meant.sum())


def _look(source: Source, recipe: Recipe, index: int) -> Batch:
    encoded = source.read(index)
    with pixels.explained(encoded.name):
        image: Image.Image = Image.open(io.BytesIO(encoded.content))
        # A camera's MPO is a JPEG with a preview.
        has_frames = getattr(image, "is_animated", False) and image.format != "MPO"
        stored = repr(getattr(image, "tile", ""))
        image = pixels.upright(image) if recipe.upright else image
        is_deep = pixels.is_deep(image)
        is_translucent = recipe.on_grey and pixels.is_translucent(image)
        is_cut = not is_deep and re.search(";16[BLN]", stored) is not None
        values = np.asarray(image, "<u2") if is_deep else np.asarray(pixels.in_rgb(image, recipe))
    if is_translucent and (values == values[0, 0]).all():
        raise UsageError(f"{encoded.name} is blank on a grey ground. Save it without transparency.")
    least, most = (values.min(), values.max()) if is_deep or is_cut else (0, 0)
    return {
        "picture": np.uint64(examples.key(repr(values.shape).encode(), values)),
        "label": np.int64(encoded.label),
        "least": np.uint16(least),
        "most": np.uint16(most),
        "is_deep": np.bool_(is_deep),
        "is_cut": np.bool_(is_cut),
        "is_translucent": np.bool_(is_translucent),
        "has_frames": np.bool_(has_frames),
    }
