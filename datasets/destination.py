"""The folder that a preparation fills: claiming it, publishing to it and tidying up."""

import contextlib
from pathlib import Path

from tqdm import tqdm

from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.datasets import host, staging
from timetrial.datasets.draft import DATABASE
from timetrial.datasets.manifest import MANIFEST, SHARD_NAME, UNFINISHED, Manifest, digest

_LOCK = "token_manifest.lock"
_SCRATCH_PREFIXES = (DATABASE, f".{MANIFEST}.", f".{UNFINISHED}.")


def is_own_file(name: str) -> bool:
    """Whether a data set, finished or not, has a file of this name."""
    fixed = name in (MANIFEST, UNFINISHED, _LOCK)
    return fixed or name.startswith(_SCRATCH_PREFIXES) or bool(SHARD_NAME.fullmatch(name))


class Destination:
    """Work is done in the folder itself on a disk, and in the local cache for a bucket."""

    def __init__(self, location: str) -> None:
        self.folder = Folder.at(location)
        self.work = Path(self.folder.path)
        if not self.folder.is_disk:
            self.work = host.cache_dir() / "preparing" / digest(str(self.folder))

    def locked(self) -> contextlib.AbstractContextManager[None]:
        notice = f"Waiting for another process that is preparing {self.folder}."
        return host.locked(self.work / _LOCK, notice)

    def finished(self) -> Manifest | None:
        names = self.folder.names()
        if MANIFEST not in names:
            return None
        try:
            return Manifest.read(self.folder)
        except UsageError:
            if UNFINISHED in names:  # A bucket may keep half of an interrupted write.
                return None
            raise

    def is_tidy(self) -> bool:
        return not {UNFINISHED, _LOCK} & set(self.folder.names())

    def claim(self, request: str) -> None:
        """Marks the folder as being filled by `request`, unless that would destroy something."""
        names = self.folder.names()
        if UNFINISHED in names:
            earlier = self.folder.read_bytes(UNFINISHED).decode(errors="replace")
            if not f"{request}\n".startswith(earlier):
                raise UsageError(
                    f"{self.folder} holds an unfinished preparation with {earlier.strip()}. Run "
                    "that again to finish it, delete it, or choose another --data_dir."
                )
        elif shards := list(filter(SHARD_NAME.fullmatch, names)):
            raise UsageError(
                f"{self.folder} has {shards[0]} but no {MANIFEST}. Restore the manifest, delete "
                "the .tokens files, or choose another --data_dir."
            )
        self.folder.write_bytes(UNFINISHED, f"{request}\n".encode())

    def publish(self, manifest: Manifest) -> None:
        if not self.folder.is_disk:
            for shard in tqdm(manifest.shards, "Uploading shards", leave=False, disable=None):
                path = self.work / shard.name
                with path.open("rb") as source, self.folder.writing(shard.name) as target:
                    staging.copy(source, target)
        manifest.write(self.folder)

    def tidy(self, manifest: Manifest | None) -> None:
        """Removes the preparation's own files, except the data set that `manifest` describes."""
        kept = {_LOCK, UNFINISHED}
        if not self.folder.is_disk:
            for path in self.work.iterdir():
                if path.name not in kept:
                    path.unlink()
        if manifest is not None:
            kept |= {MANIFEST, *(shard.name for shard in manifest.shards)}
        for name in self.folder.names():
            if is_own_file(name) and name not in kept:
                self.folder.remove(name)
        self.folder.remove(UNFINISHED)
