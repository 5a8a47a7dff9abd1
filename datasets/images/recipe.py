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
    #: ImageNet's recipe ignores the EXIF orientation.
    upright: bool = False
