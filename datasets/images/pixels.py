"""From an encoded image to a square of 8-bit RGB, cropped as ImageNet's recipe has it."""

import contextlib
import io
import math
import random
from collections.abc import Callable, Iterator

import numpy as np
from PIL import ExifTags, Image

from timetrial.common.errors import UsageError, require
from timetrial.datasets.images.recipe import AREA_SHARES, ASPECTS, Recipe

_TRIES = 10
# Neither black nor white strokes vanish on it.
_GREY = (128, 128, 128)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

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


def square(content: bytes, recipe: Recipe, crop: Crop, quick: bool) -> Image.Image:
    """`quick` is for training, and not bit for bit Pillow's result: a JPEG with pixels to spare is
    decoded at a fraction of its size, and the resizing is within a level of Pillow's."""
    image: Image.Image = Image.open(io.BytesIO(content))
    image, size = upright(image) if recipe.upright else image, recipe.size
    box = crop(*image.size)
    if not quick:
        return in_rgb(image, recipe).resize((size, size), Image.Resampling.BILINEAR, box)
    width, height = image.size
    spare = min(box[2] - box[0], box[3] - box[1]) / size
    if drafted := image.draft("RGB", (math.ceil(width / spare), math.ceil(height / spare))):
        scale = drafted[1][2] / width
        box = box[0] * scale, box[1] * scale, box[2] * scale, box[3] * scale
    return _resized(in_rgb(image, recipe), size, box)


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


def upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also writes the tags anew, and fails on one of the wrong type."""
    image.load()
    turn = None
    with contextlib.suppress(SyntaxError):  # Viewers show an image whose tags are damaged, too.
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def in_rgb(image: Image.Image, recipe: Recipe) -> Image.Image:
    if is_deep(image):  # Pillow would clip it at 255.
        return Image.fromarray(levels(np.asarray(image), recipe.bits)).convert("RGB")
    if image.mode in ("I", "F"):
        raise ValueError(
            "its pixels are 32-bit or signed numbers, which have no known range. Save it with 8 or "
            "16 unsigned bits"
        )
    if recipe.on_grey and is_translucent(image):
        image, ground = image.convert("RGBA"), Image.new("RGB", image.size, _GREY)
        ground.paste(image, mask=image)
        return ground
    return image if image.mode == "RGB" else image.convert("RGB")


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I;16")


def levels(values: np.ndarray, bits: int) -> np.ndarray:
    """Values of so many bits, from 0 to 255."""
    return (values >> (bits - 8) if bits >= 8 else values * 255 // (2**bits - 1)).astype(np.uint8)


def is_translucent(image: Image.Image) -> bool:
    """An alpha channel that is the same everywhere draws nothing, even if it is 0."""
    if is_deep(image) or not image.has_transparency_data:
        return False
    least, most = image.convert("RGBA").getchannel("A").getextrema()
    return least != most


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except Image.UnidentifiedImageError:
        raise UsageError(f"{name} is not an image. Remove it.") from None
    except Exception as error:  # Each format's decoder has errors of its own.
        raise UsageError(f"can't decode {name}: {error}") from None
