"""The 8 and 4-bit modes as data. Each framework's `quantiser` applies a row of `RECIPES`."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Format:
    """A floating-point format with subnormal numbers."""

    name: str
    mantissa_bits: int
    smallest_normal: float
    largest: float


FP16 = Format("fp16", 10, 2.0**-14, 65504.0)
E5M2 = Format("e5m2", 2, 2.0**-14, 57344.0)
E4M3 = Format("e4m3", 3, 2.0**-6, 448.0)
E2M1 = Format("e2m1", 1, 1.0, 6.0)
#: The powers of two, as far as fp32's normal numbers go. A scale in it is rounded up.
E8M0 = Format("e8m0", 0, 2.0**-126, 2.0**127)


@dataclasses.dataclass(frozen=True)
class Cast:
    """How one operand is stored."""

    elements: Format
    #: Whether an fp32 scale takes the tensor's largest magnitude to the top of the range.
    scales_tensor: bool = False
    #: This many values along the summed axis share a scale, of the format `block_scales`.
    block: int = 0
    block_scales: Format = E8M0
    #: Whether a block is as long in both of a weight's sides, so that all products see one weight.
    is_square: bool = False
    is_stochastic: bool = False

    @property
    def top(self) -> float:
        """What the tensor's scale makes of its largest magnitude."""
        has_range = self.block and self.block_scales != E8M0
        return self.elements.largest * (self.block_scales.largest if has_range else 1)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How a layer's three products are computed, and which layers are covered."""

    input: Cast
    weight: Cast
    gradient: Cast
    #: The probe's relative error lies between these.
    band: tuple[float, float]
    #: The points of the Hadamard transform that the weight gradient's operands get.
    hadamard: int = 0
    #: A layer is covered if its inputs and its outputs both come in multiples of this.
    multiple: int = 16
    covers_output: bool = False

    @property
    def casts(self) -> dict[str, Cast]:
        return {"input": self.input, "weight": self.weight, "gradient": self.gradient}

    @property
    def is_stochastic(self) -> bool:
        return any(cast.is_stochastic for cast in self.casts.values())

    def fits(self, sides: Iterable[int]) -> bool:
        return all(side and side % self.multiple == 0 for side in sides)


_FP8, _MXFP8 = Cast(E4M3, scales_tensor=True), Cast(E4M3, block=32)
_NVFP4 = Cast(E2M1, scales_tensor=True, block=16, block_scales=E4M3)

RECIPES = {
    "fp8": Recipe(_FP8, _FP8, Cast(E5M2, scales_tensor=True), band=(0.03, 0.045)),
    "mxfp8": Recipe(_MXFP8, _MXFP8, _MXFP8, band=(0.03, 0.045)),
    "nvfp4": Recipe(
        _NVFP4,
        dataclasses.replace(_NVFP4, is_square=True),
        dataclasses.replace(_NVFP4, is_stochastic=True),
        band=(0.12, 0.17),
        hadamard=16,
    ),
}
#: No mode to train in. It shows what fp16 does to operands that come to it with their whole range.
FP16_OPERANDS = Recipe(
    Cast(FP16), Cast(FP16), Cast(FP16), band=(0, 1e-2), multiple=1, covers_output=True
)

#: fp32's fields.
EXPONENT_MASK, MANTISSA_MASK = 0x7F800000, 0x007FFFFF
#: A tensor of zeros is scaled as if this were its largest magnitude.
LEAST_MAGNITUDE = 1e-30
#: Scaling may take the largest magnitude this far past the range, by its own rounding error.
CLIP_MARGIN = 1 + 2.0**-20


def bits_of(value: float) -> int:
    return int(np.float32(value).view(np.int32))


def scramble(words: Any) -> Any:
    """A hash of each number in a uint32 array, of NumPy or JAX."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        words = (words ^ (words >> shift)) * np.uint32(factor)
    return words ^ (words >> 16)


def count_draws(shape: tuple[int, ...]) -> int:
    return shape[0] + math.prod(shape[1:])


def noise_bits(seed: Any, places: Any, shape: tuple[int, ...]) -> tuple[Any, Any]:
    """Two uint32 arrays, whose XOR has `shape` and is the bits of uniform fp32 numbers in [1, 2).

    Only each row and each column draws, which is far cheaper than a draw for each value. Any two
    values are still independent, so a sum of rounding errors has the same mean and variance.
    `places` counts up to `count_draws(shape)`.
    """
    # Only 16 bits, so that adding a small whole number to the noise is exact.
    draws = scramble(seed ^ scramble(places)) >> 16 << 7
    rows = draws[: shape[0]].reshape(-1, *[1] * len(shape[1:]))
    return rows | np.uint32(bits_of(1)), draws[shape[0] :].reshape(shape[1:])


@functools.cache
def hadamard_matrix(points: int) -> np.ndarray:
    """Orthogonal. Each column has a random sign, which is the same in every trial."""
    matrix: np.ndarray = np.ones((1, 1))
    while len(matrix) < points:
        matrix = np.kron([[1, 1], [1, -1]], matrix)
    signs = np.random.RandomState(0).choice([-1, 1], points)
    return (matrix * signs / math.sqrt(points)).astype(np.float32)


def shares_lost(tallies: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """Of each layer's counts of values: those that aren't zero, become zero, and are clipped."""
    counts = {name: [float(count) for count in tally] for name, tally in tallies.items()}
    return {
        name: {"underflow": zeroed / nonzero, "clipped": clipped / nonzero}
        for name, (nonzero, zeroed, clipped) in counts.items()
        if nonzero
    }
