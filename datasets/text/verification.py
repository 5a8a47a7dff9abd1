"""Checking local shards against the manifest, without hashing 20 GB again for every trial.

A large shard that passed leaves a receipt in the cache, named after its checksum, inode and
change time. Any write moves the change time, and no program can set it back. Receipts expire,
because a failing disk alters a file without writing to it.
"""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from timetrial.datasets import host
from timetrial.datasets.text.manifest import Shard, digest

_ALWAYS_HASH_BYTES = 64 * 2**20
_RECEIPT_LIFE_SEC = 24 * 3600
CLOCK_TICK_SEC = 2.0  # A second write within one tick of the file system's clock leaves no trace.
_THREADS = 8


def describe(paths: Iterable[Path]) -> tuple[Shard, ...]:
    """The manifest's entries for finished shard files."""
    with ThreadPoolExecutor(_THREADS) as pool:
        return tuple(pool.map(lambda p: Shard(p.name, p.stat().st_size, _sha256(p)), paths))


def faults(folder: Path, shards: Sequence[Shard]) -> dict[Shard, str]:
    """What is wrong with each shard that doesn't match its entry."""
    with ThreadPoolExecutor(_THREADS) as pool:
        found = pool.map(lambda shard: _fault(folder / shard.name, shard), shards)
        return {shard: fault for shard, fault in zip(shards, found, strict=True) if fault}


def size_fault(shard: Shard, size_bytes: int | None) -> str | None:
    if size_bytes is None:
        return f"{shard.name} is missing"
    if size_bytes != shard.size_bytes:
        return f"{shard.name} has {size_bytes:,} bytes instead of {shard.size_bytes:,}"
    return None


def _fault(path: Path, shard: Shard) -> str | None:
    try:
        with path.open("rb") as file:  # Opening makes a network file system refresh the times.
            status = os.fstat(file.fileno())
    except FileNotFoundError:
        return size_fault(shard, None)
    if fault := size_fault(shard, status.st_size):
        return fault
    now = time.time()
    receipt = _receipt(shard, status, now)
    with contextlib.suppress(OSError):
        if receipt and now - receipt.stat().st_mtime < _RECEIPT_LIFE_SEC:
            return None
    if _sha256(path) != shard.sha256:
        return f"{shard.name} doesn't match its checksum"
    if receipt:
        with contextlib.suppress(OSError):  # Without a writable cache, every open hashes.
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.touch()
    return None


def _receipt(shard: Shard, status: os.stat_result, now: float) -> Path | None:
    if shard.size_bytes <= _ALWAYS_HASH_BYTES or now - status.st_ctime < CLOCK_TICK_SEC:
        return None
    state = [shard.sha256, status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]
    return host.cache_dir() / "verified" / digest(state)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
