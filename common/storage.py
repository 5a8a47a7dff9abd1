"""Folders on a local disk, a bucket mount or an fsspec URL.

Buckets can neither append nor rename, so a `Folder` offers only whole-file writes.
"""

import contextlib
import dataclasses
import functools
import json
import os
import posixpath
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import fsspec
import psutil
from fsspec.implementations.local import LocalFileSystem

from timetrial.common import strict_json
from timetrial.common.errors import UsageError, check_installed

_CLIENTS = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "gcs": ("gcsfs", "gcs")}


@dataclasses.dataclass(frozen=True)
class Folder:
    """A folder that may not exist yet. Names given to its methods may contain slashes."""

    fs: fsspec.AbstractFileSystem
    path: str

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> "Folder":
        """The folder that a user named, by a path (`~` works) or a URL."""
        location = os.fspath(location)
        protocol, is_url, _ = location.partition("://")
        if not is_url:
            return cls(LocalFileSystem(), os.path.abspath(os.path.expanduser(location)))
        if protocol in _CLIENTS:
            check_installed(*_CLIENTS[protocol])
        try:
            fs, path = fsspec.core.url_to_fs(location)
        except (ImportError, ValueError) as error:
            raise UsageError(f"can't open {location}: {error}") from None
        return cls(fs, path.rstrip("/"))

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.fs, self.file(name))

    def __str__(self) -> str:
        return self.path if self.is_local else self.fs.unstrip_protocol(self.path)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def is_local(self) -> bool:
        """Whether `path` is a path of this machine, on a disk or on a mount."""
        return isinstance(self.fs, LocalFileSystem)

    @functools.cached_property
    def is_disk(self) -> bool:
        """Whether appends, renames and small reads are cheap: not a URL and not a FUSE mount."""
        return self.is_local and not _on_fuse_mount(self.path)

    def file(self, name: str) -> str:
        """The path of `name` within `fs`."""
        return posixpath.join(self.path, name)

    def names(self) -> list[str]:
        """What is in the folder right now, sorted. A missing folder is empty."""
        self.fs.invalidate_cache()
        try:
            paths = self.fs.ls(self.path, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        inside = (path.rstrip("/") for path in paths)
        return sorted(posixpath.basename(path) for path in inside if path != self.path)

    def has(self, name: str) -> bool:
        self.fs.invalidate_cache()
        return bool(self.fs.exists(self.file(name)))

    def open(self, name: str) -> IO[bytes]:
        return self.fs.open(self.file(name), "rb")

    def read_bytes(self, name: str) -> bytes:
        return self.fs.cat_file(self.file(name))

    def read_json(self, name: str) -> Any:
        return json.loads(self.read_bytes(name))

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        """Writes a file front to back. It is durable once the block ends.

        On a disk it appears whole or not at all. A bucket may keep the part that was written
        before an error, so large files need a checksum kept elsewhere.
        """
        path = self._writable(name)
        if not self.is_disk:
            with self.fs.open(path, "wb") as file:
                yield file
            return
        partial = Path(path).with_name(f".{Path(path).name}.{uuid.uuid4().hex[:8]}.partial")
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def write_bytes(self, name: str, content: bytes) -> None:
        with self.writing(name) as file:
            file.write(content)

    def write_json(self, name: str, value: Any) -> None:
        self.write_bytes(name, strict_json.dumps(value).encode())

    def create(self, name: str, content: bytes) -> None:
        """Writes a new file, or raises FileExistsError if another writer was first."""
        with self.fs.open(self._writable(name), "xb") as file:
            file.write(content)

    def remove(self, name: str) -> None:
        """Removes a file or a whole sub-folder, if it is there."""
        path = self.file(name)
        self.fs.invalidate_cache()
        with contextlib.suppress(FileNotFoundError):
            if self.is_local:
                self.fs.rm(path, recursive=True)
                return
            # One by one, because `rm` reads brackets and stars in a user's names as a pattern.
            for file in self.fs.find(path):
                self.fs.rm_file(file)

    def _writable(self, name: str) -> str:
        path = self.file(name)
        if self.is_local:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        return path


def _on_fuse_mount(path: str) -> bool:
    real = Path(path).resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint)]
    deepest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return deepest is not None and deepest.fstype.partition(".")[0] == "fuse"
