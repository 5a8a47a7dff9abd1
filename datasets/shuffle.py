"""A seeded permutation that gives any of its entries without building the rest.

It is a Feistel network over the smallest square that holds the range. It uses only SHA-512 and
integer arithmetic, so no NumPy release can change it.
"""

import hashlib
import math

import numpy as np


def permute(positions: np.ndarray, size: int, seed: int, epoch: int) -> np.ndarray:
    """The entries at `positions` of this seed's and epoch's permutation of `range(size)`."""
    round_keys = np.frombuffer(hashlib.sha512(f"{seed} {epoch}".encode()).digest(), "<u8")
    side = np.uint64(math.isqrt(size - 1) + 1)
    values = _feistel(positions.astype(np.uint64), side, round_keys)
    # A value past the end walks on along its cycle, which leads back into the range.
    while (outside := values >= size).any():
        values[outside] = _feistel(values[outside], side, round_keys)
    return values.astype(np.int64)


def permute_runs(positions: np.ndarray, size: int, run: int, seed: int, epoch: int) -> np.ndarray:
    """As `permute`, but runs of that length stay together. A shorter one stays at the end."""
    whole = size // run
    if not whole:
        return positions
    numbers, offsets = np.divmod(positions, run)
    if run == 1:
        return permute(numbers, whole, seed, epoch)
    firsts = np.flatnonzero(np.diff(numbers, prepend=-1))  # Each run's entry is computed once.
    entries = permute(numbers[firsts].clip(max=whole - 1), whole, seed, epoch)
    moved = entries.repeat(np.diff(firsts, append=len(numbers))) * run + offsets
    return np.where(numbers < whole, moved, positions)


def seeds(positions: np.ndarray, seed: int, epoch: int) -> np.ndarray:
    """An unrelated uint64 for each position of this seed's epoch."""
    key = np.frombuffer(hashlib.sha512(f"seeds {seed} {epoch}".encode()).digest(), "<u8")[0]
    return mix(mix(positions.astype(np.uint64)) + key)


def _feistel(values: np.ndarray, side: np.uint64, round_keys: np.ndarray) -> np.ndarray:
    left, right = np.divmod(values, side)
    for key in round_keys:
        left, right = right, (left + (mix(right + key) >> np.uint64(1))) % side
    return left * side + right


def mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
