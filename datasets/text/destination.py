"""The folder that a preparation fills: claiming it, publishing to it and tidying up."""

import contextlib
import os
import re
import shutil
from pathlib import Path

from tqdm import tqdm

from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.datasets import host
from timetrial.datasets.text import verification
from timetrial.datasets.text.manifest import (
    LOCK,
    MANIFEST,
    REVISION,
    SHARD_NAME,
    UNFINISHED,
    Manifest,
    digest,
    is_own_file,
)
from timetrial.datasets.text.sources.source import KEPT_SPLITS


class Destination:
    """Work is done in the folder itself on a disk, and in the local cache for a bucket."""

    def __init__(self, location: str) -> None:
        self.folder = Folder.at(location)
        self.work = Path(self.folder.path)
        self._lock = self.work / LOCK
        if not self.folder.is_disk:
            self.work = host.cache_dir() / "preparing" / digest(str(self.folder))
            self._lock = self.work.with_suffix(".lock")

    def locked(self) -> contextlib.AbstractContextManager[None]:
        notice = f"Waiting for another process that is preparing {self.folder}."
        return host.locked(self._lock, notice)

    def work_files(self) -> list[Path]:
        return [path for path in self.work.glob("*") if is_own_file(path.name)]

    def finished(self, names: list[str]) -> Manifest | None:
        """`names` is a listing, shared with `claim` because another host may finish in between."""
        if MANIFEST not in names:
            return None
        try:
            return Manifest.read(self.folder)
        except UsageError:
            if UNFINISHED in names:  # A bucket may keep half of an interrupted write.
                return None
            raise

    def is_tidy(self) -> bool:
        return not {UNFINISHED, LOCK} & set(self.folder.names())

    def revision(self) -> str | None:
        """The revision on the hub that the work in the folder, finished or not, was begun with."""
        with host.storage_errors(self.folder, "can't prepare data in"):
            names = self.folder.names()
            if manifest := self.finished(names):
                return manifest.origin.get("revision")
            if {UNFINISHED, REVISION} <= set(names):
                saved = self.folder.read_bytes(REVISION)
                return saved.decode() if re.fullmatch(rb"[0-9a-f]{40}", saved) else None
        return None

    def refuse_if_pooled(self, earlier: str, request: str) -> None:
        """The same command once pooled a source's splits, so its work needs explaining."""
        if earlier != request and earlier == request.replace(KEPT_SPLITS, ""):
            raise UsageError(
                f"{self.folder} holds these files with their splits pooled, so it trains on their "
                "validation and test text.\nAdd --splits=pool to go on with it. To keep the "
                "splits, delete it or choose another --data_dir."
            )

    def claim(self, request: str, names: list[str], revision: str | None = None) -> None:
        """Marks the folder as being filled by `request`, unless that would destroy something."""
        marker = os.fsencode(f"{request}\n")
        if UNFINISHED in names:
            earlier = self.folder.read_bytes(UNFINISHED)
            if not marker.startswith(earlier):
                self.refuse_if_pooled(os.fsdecode(earlier).removesuffix("\n"), request)
                raise UsageError(
                    f"{self.folder} holds the unfinished work of `timetrial prepare "
                    f"{os.fsdecode(earlier).strip()}`.\nRun that again to finish it, delete it, "
                    "or choose another --data_dir."
                )
        elif shards := list(filter(SHARD_NAME.fullmatch, names)):
            raise UsageError(
                f"{self.folder} has {shards[0]} but no {MANIFEST}. Restore the manifest, delete "
                "the .tokens files, or choose another --data_dir."
            )
        self.work.mkdir(exist_ok=True)
        self.folder.write_bytes(UNFINISHED, marker)
        if revision:
            self.folder.write_bytes(REVISION, revision.encode())

    def publish(self, manifest: Manifest) -> None:
        if not self.folder.is_disk:
            for shard in tqdm(manifest.shards, "Uploading shards", leave=False, disable=None):
                path = self.work / shard.name
                with path.open("rb") as source, self.folder.writing(shard.name) as target:
                    shutil.copyfileobj(source, target, verification.COPY_BYTES)
        manifest.write(self.folder)

    def tidy(self, manifest: Manifest | None) -> None:
        """Removes the preparation's own files, except the data set that `manifest` describes."""
        kept = {LOCK, UNFINISHED}
        if not self.folder.is_disk and self.work.exists():
            shutil.rmtree(self.work)
        if manifest is not None:
            kept |= {MANIFEST, *(shard.name for shard in manifest.shards)}
        for name in self.folder.names():
            if is_own_file(name) and name not in kept:
                self.folder.remove(name)
        self.folder.remove(UNFINISHED)
