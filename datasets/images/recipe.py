"""How images are cropped and augmented. Reading these settings needs no image library."""

import dataclasses

AREA_SHARES, ASPECTS = (0.08, 1.0), (3 / 4, 4 / 3)
#: The share of the short side that an eval sees: 224 of 256.
EVAL_SHARE = 0.875


@dataclasses.dataclass(frozen=True)
class Recipe:
    size: int
    classes: int
    #: The share of the short side in the central crop. None crops and flips at random.
    central_share: float | None
    randaugment: bool = False
    #: Whether the EXIF orientation is obeyed, and transparent parts are grey. ImageNet's recipe
    #: ignores both.
    upright: bool = False
    on_grey: bool = False
    #: How many of a 16-bit image's bits the data set uses.
    bits: int = 16
