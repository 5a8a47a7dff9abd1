"""Copying shards from a bucket to the local cache, where a random read costs no request."""

import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

from tqdm import tqdm

from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.datasets import host
from timetrial.datasets.text import verification
from timetrial.datasets.text.manifest import Manifest, Shard, damaged

_THREADS = 4
_CHUNK_BYTES = 16 * 2**20


def stage(remote: Folder, manifest: Manifest) -> Path:
    """The local folder with checked copies of the shards. One process fetches and others wait."""
    local = host.cache_dir() / "shards" / manifest.fingerprint
    try:
        local.mkdir(parents=True, exist_ok=True)
        with host.locked(local / "lock"):
            wanted = list(verification.faults(local, manifest.shards))
            if wanted:
                _fetch(remote, local, wanted)
    except OSError as error:
        raise UsageError(f"can't copy {remote} to {local}: {error}. {host.CACHE_ADVICE}") from None
    return local


def copy(source: IO[bytes], target: IO[bytes]) -> None:
    shutil.copyfileobj(source, target, _CHUNK_BYTES)


def _fetch(remote: Folder, local: Path, shards: Sequence[Shard]) -> None:
    def fetch(shard: Shard) -> None:
        # A copy that a kill cuts short fails the next check, so it needs no temporary name.
        with remote.open(shard.name) as source, (local / shard.name).open("xb") as target:
            copy(source, target)

    for shard in shards:  # Unlinked, not overwritten: a running trial may have it mapped.
        (local / shard.name).unlink(missing_ok=True)
    host.check_free_space({local: sum(shard.size_bytes for shard in shards)}, host.CACHE_ADVICE)
    with ThreadPoolExecutor(_THREADS) as pool:
        copies = pool.map(fetch, shards)
        for _ in tqdm(copies, "Staging shards", len(shards), leave=False, disable=None):
            pass
    if faults := verification.faults(local, shards):
        raise damaged(remote, next(iter(faults.values())))
