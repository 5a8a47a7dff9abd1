"""Local shards that match their manifest, without hashing 20 GB again for every trial.

A large shard that passed leaves a receipt in the cache, named after its checksum, inode and
change time. Any write moves the change time, and no program can set it back. Receipts expire,
because a failing disk alters a file without writing to it.
"""

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tqdm import tqdm

from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.datasets import host
from timetrial.datasets.text.manifest import Manifest, Shard, damaged, digest

_ALWAYS_HASH_BYTES = 64 * 2**20
_RECEIPT_LIFE_SEC = 24 * 3600
CLOCK_TICK_SEC = 2.0  # A second write within one tick of the file system's clock leaves no trace.
_HASHING_THREADS = 8
_COPYING_THREADS = 4
COPY_BYTES = 16 * 2**20


def describe(paths: Iterable[Path]) -> tuple[Shard, ...]:
    """The manifest's entries for finished shard files."""
    with ThreadPoolExecutor(_HASHING_THREADS) as pool:
        return tuple(pool.map(lambda p: Shard(p.name, p.stat().st_size, _sha256(p)), paths))


def faults(folder: Path, shards: Sequence[Shard]) -> dict[Shard, str]:
    """What is wrong with each shard that doesn't match its entry."""
    with ThreadPoolExecutor(_HASHING_THREADS) as pool:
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


def stage(remote: Folder, manifest: Manifest) -> Path:
    """Copies a bucket's shards to the cache, where a random read costs no request.

    Returns the local folder. One process fetches and the others wait.
    """
    local = host.cache_dir() / "shards" / manifest.fingerprint
    try:
        local.mkdir(parents=True, exist_ok=True)
        with host.locked(local / "lock"):
            wanted = list(faults(local, manifest.shards))
            if wanted:
                _fetch(remote, local, wanted)
    except OSError as error:
        raise UsageError(f"can't copy {remote} to {local}: {error}. {host.CACHE_ADVICE}") from None
    return local


def _fetch(remote: Folder, local: Path, shards: Sequence[Shard]) -> None:
    def fetch(shard: Shard) -> None:
        # A copy that a kill cuts short fails the next check, so it needs no temporary name.
        with remote.open(shard.name) as source, (local / shard.name).open("xb") as target:
            shutil.copyfileobj(source, target, COPY_BYTES)

    for shard in shards:  # Unlinked, not overwritten: a running trial may have it mapped.
        (local / shard.name).unlink(missing_ok=True)
    host.check_free_space({local: sum(shard.size_bytes for shard in shards)}, host.CACHE_ADVICE)
    with ThreadPoolExecutor(_COPYING_THREADS) as pool:
        copies = pool.map(fetch, shards)
        for _ in tqdm(copies, "Staging shards", len(shards), leave=False, disable=None):
            pass
    if found := faults(local, shards):
        raise damaged(remote, next(iter(found.values())))
