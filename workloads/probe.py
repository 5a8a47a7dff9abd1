"""Measures a matmul against float64, since a precision setting can be silently overridden."""

from collections.abc import Callable

import numpy as np

from timetrial.workloads import formats

Matmul = Callable[[np.ndarray, np.ndarray], np.ndarray]

#: The relative error that each realisation must show.
BANDS = {
    "ieee_fp32": (0.0, 1.5e-6),
    "bf16x6": (0.0, 1.5e-6),
    "bf16x3": (1.5e-6, 5e-5),
    "tf32": (1e-4, 1e-3),
    "emulated_tf32": (1e-4, 1e-3),
    "bf16": (1e-3, 1e-2),
    "emulated_bf16": (1e-3, 1e-2),
    "fp16": (1e-4, 1e-3),
    "emulated_fp16": (1e-4, 1e-3),
    **{f"emulated_{mode}": recipe.band for mode, recipe in formats.RECIPES.items()},
}
#: Where the bands have been checked by measurement. Elsewhere a miss only warns.
CONFIRMED_PLATFORMS = ("cpu",)


def relative_error(matmul: Matmul) -> float:
    """The Frobenius norm of the error in `matmul(a, b)`, over that of the exact product."""
    # Large enough for a GPU library to choose its tensor-core kernels.
    a, b = np.random.RandomState(0).standard_normal((2, 512, 512)).astype(np.float32)
    exact = a.astype(np.float64) @ b.astype(np.float64)
    return float(np.linalg.norm(matmul(a, b) - exact) / np.linalg.norm(exact))


def in_band(realisation: str, error: float) -> bool:
    low, high = BANDS[realisation]
    return low <= error <= high
