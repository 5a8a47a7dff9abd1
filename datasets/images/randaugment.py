"""RandAugment as AlgoPerf's ViT has it: two of 16 operations, at a fixed strength."""

import functools
import random
from collections.abc import Callable

from PIL import Image, ImageEnhance, ImageOps

_GREY = (128, 128, 128)
_SHEAR, _DEGREES, _ENHANCEMENT = 0.3, 30, 1.9
# As shares of the side: 100 and 40 pixels of 224.
_SHIFT, _HALF_CUTOUT = 100 / 224, 40 / 224
_SOLARIZE_ADD = 3 * [value + 110 * (value < 128) for value in range(256)]


def _either(draws: random.Random, amount: float) -> float:
    return amount if draws.random() < 0.5 else -amount


def _affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, fillcolor=_GREY)


def _shift(image: Image.Image, draws: random.Random) -> float:
    return _either(draws, round(_SHIFT * image.width))


def _cutout(image: Image.Image, draws: random.Random, slides: bool = True) -> Image.Image:
    """As in AlgoPerf's PyTorch, the square slides in from the top and left edges."""
    half, (x, y) = round(_HALF_CUTOUT * image.width), (int(draws.random() * n) for n in image.size)
    if slides:
        x, y = max(x, half), max(y, half)
    image.paste(_GREY, (x - half, y - half, x + half, y + half))
    return image


OPERATIONS: dict[str, Callable[[Image.Image, random.Random], Image.Image]] = {
    "shear_x": lambda image, draws: _affine(image, 1, _either(draws, _SHEAR), 0, 0, 1, 0),
    "shear_y": lambda image, draws: _affine(image, 1, 0, 0, _either(draws, _SHEAR), 1, 0),
    "translate_x": lambda image, draws: _affine(image, 1, 0, _shift(image, draws), 0, 1, 0),
    "translate_y": lambda image, draws: _affine(image, 1, 0, 0, 0, 1, _shift(image, draws)),
    "rotate": lambda image, draws: image.rotate(_either(draws, _DEGREES), fillcolor=_GREY),
    "brightness": lambda image, _: ImageEnhance.Brightness(image).enhance(_ENHANCEMENT),
    "colour": lambda image, _: ImageEnhance.Color(image).enhance(_ENHANCEMENT),
    "contrast": lambda image, _: ImageEnhance.Contrast(image).enhance(_ENHANCEMENT),
    "sharpness": lambda image, _: ImageEnhance.Sharpness(image).enhance(_ENHANCEMENT),
    "posterize": lambda image, _: ImageOps.posterize(image, 4),
    "solarize": lambda image, _: image,  # At this strength its threshold is above every value.
    "solarize_add": lambda image, _: image.point(_SOLARIZE_ADD),
    "cutout": _cutout,
    "autocontrast": lambda image, _: ImageOps.autocontrast(image),
    "equalize": lambda image, _: ImageOps.equalize(image),
    "invert": lambda image, _: ImageOps.invert(image),
}
_BY_REVISION = {
    1: tuple((OPERATIONS | {"cutout": functools.partial(_cutout, slides=False)}).values()),
    2: tuple(OPERATIONS.values()),
}


def apply(image: Image.Image, draws: random.Random, revision: int) -> Image.Image:
    operations = _BY_REVISION[min(revision, max(_BY_REVISION))]
    for _ in range(2):
        image = operations[int(draws.random() * len(operations))](image, draws)
    return image
