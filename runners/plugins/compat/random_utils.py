"""`algoperf.random_utils`: JAX's own functions in a JAX run, and their likes in NumPy otherwise."""

import importlib
import sys
from typing import Any

import numpy as np

from timetrial.runners.base import seeds

__all__ = ["PRNGKey", "bits", "fold_in", "split"]


def PRNGKey(seed: int) -> Any:
    if jax_random := _jax_random():
        return jax_random.PRNGKey(seed)
    return np.array(divmod(int(seed) % 2**64, 2**32), np.uint32)


def split(seed: Any, num: int = 2) -> Any:
    if jax_random := _jax_random():
        return jax_random.split(seed, num)
    return _keys(seed, "split", num)


def fold_in(seed: Any, data: Any) -> Any:
    if jax_random := _jax_random():
        return jax_random.fold_in(seed, data)
    return _keys(seed, int(data), 1)[0]


def bits(seed: Any) -> Any:
    if jax_random := _jax_random():
        return jax_random.bits(seed)
    return int(_keys(seed, "bits", 1)[0, 0])


def _keys(seed: Any, label: object, count: int) -> np.ndarray:
    return seeds.keys(0, *np.asarray(seed).ravel().tolist(), label, count=count)


def _jax_random() -> Any:
    is_jax = getattr(sys.modules.get("algoperf"), "_framework", None) == "jax"
    return importlib.import_module("jax.random") if is_jax else None
