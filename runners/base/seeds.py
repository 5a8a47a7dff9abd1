"""Every random choice, derived from one seed by hashing, so that none depends on another."""

import hashlib

import numpy as np


def derive(seed: int, *labels: object) -> int:
    """A seed below 2**48, which survives any JSON parser, from an integer of any size or sign."""
    return int.from_bytes(_digest(seed, labels, 6), "little")


def keys(seed: int, *labels: object, count: int) -> np.ndarray:
    """`count` keys, as a uint32 array of shape (count, 2)."""
    return np.frombuffer(_digest(seed, labels, 8 * count), "<u4").reshape(count, 2).copy()


def _digest(seed: int, labels: tuple[object, ...], size: int) -> bytes:
    return hashlib.shake_128("/".join(map(str, (seed, *labels))).encode()).digest(size)
