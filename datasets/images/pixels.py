"""From an encoded image to a square of 8-bit RGB, cropped as ImageNet's recipe has it."""

import io
import math
import random
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageOps

from timetrial.common.errors import require
from timetrial.datasets.images.recipe import AREA_SHARES, ASPECTS

_TRIES = 10

#: Left, top, right and bottom.
Box = tuple[float, float, float, float]
#: Chooses a box, given an image's width and height.
Crop = Callable[[int, int], Box]


def random_box(draws: random.Random, width: int, height: int) -> Box:
    for _ in range(_TRIES):
        area = width * height * draws.uniform(*AREA_SHARES)
        aspect = math.exp(draws.uniform(*map(math.log, ASPECTS)))
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            left = int(draws.random() * (width - across + 1))
            top = int(draws.random() * (height - down + 1))
            return left, top, left + across, top + down
    across, down = min(width, round(height * ASPECTS[1])), min(height, round(width / ASPECTS[0]))
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


def central_box(size: int, share: float, width: int, height: int) -> Box:
    """What remains of scaling the short side to `size / share` and cutting out the centre."""
    short, goal = min(width, height), round(size / share)

    def span(side: int) -> tuple[float, float]:
        scaled = goal * side // short
        start = round((scaled - size) / 2)
        return start * side / scaled, (start + size) * side / scaled

    (left, right), (top, bottom) = span(width), span(height)
    return left, top, right, bottom


def square(content: bytes, size: int, crop: Crop, upright: bool, quick: bool) -> Image.Image:
    """`upright` obeys the EXIF orientation. `quick` is for training, and not bit for bit
    Pillow's result: a JPEG with pixels to spare is decoded at a fraction of its size, and the
    resizing is within a level of Pillow's."""
    image: Image.Image = Image.open(io.BytesIO(content))
    if upright:
        ImageOps.exif_transpose(image, in_place=True)
    box = crop(*image.size)
    if not quick:
        return _in_rgb(image).resize((size, size), Image.Resampling.BILINEAR, box)
    width, height = image.size
    spare = min(box[2] - box[0], box[3] - box[1]) / size
    if drafted := image.draft("RGB", (math.ceil(width / spare), math.ceil(height / spare))):
        scale = drafted[1][2] / width
        box = box[0] * scale, box[1] * scale, box[2] * scale, box[3] * scale
    return _resized(_in_rgb(image), size, box)


def _resized(image: Image.Image, size: int, box: Box) -> Image.Image:
    """With vector instructions, which Pillow's wheels don't use."""
    resizer = require("cykooz_resizer", "images")
    (left, top, right, bottom), result = box, Image.new("RGB", (size, size), None)
    options = resizer.ResizeOptions(
        resizer.ResizeAlg.convolution(resizer.FilterType.bilinear),
        crop_box=resizer.CropBox(left, top, right - left, bottom - top),
    )
    resizer.Resizer().resize_pil(image, result, options)
    return result


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip it at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its pixels have 32 bits, and so no known range")
    return image if image.mode == "RGB" else image.convert("RGB")
