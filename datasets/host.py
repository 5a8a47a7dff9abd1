"""What data sets need from the local machine: a cache folder, file locks and free space."""

import collections
import contextlib
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from tqdm import tqdm

from timetrial.common.errors import CommandError, UsageError
from timetrial.common.storage import Folder
from timetrial.datasets import locks

CACHE_ADVICE = "Set TIMETRIAL_CACHE_DIR to a writable folder on a disk with room."


def absolute(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def file_version(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}"


def read_at_random(descriptor: int) -> None:
    """Stops the system from reading ahead in that open file, which may be many times a record."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)


def cache_dir() -> Path:
    return absolute(os.environ.get("TIMETRIAL_CACHE_DIR") or "~/.cache/timetrial")


def locked(path: Path, waiting_notice: str = "") -> contextlib.AbstractContextManager[None]:
    """Holds an exclusive lock, and prints the notice if it must wait for that."""
    return locks.held(path, lambda: notify(waiting_notice) if waiting_notice else None)


def check_free_space(needs: Mapping[Path, int], advice: str) -> None:
    """`needs` gives the bytes that each folder will take. Folders may share a disk."""
    by_disk: collections.Counter[int] = collections.Counter()
    for folder, size_bytes in needs.items():
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        disk = existing.stat().st_dev
        by_disk[disk] += size_bytes
        sizes = (by_disk[disk], shutil.disk_usage(existing).free)
        if sizes[0] > sizes[1]:
            needed, free = (tqdm.format_sizeof(size, "B") for size in sizes)
            raise UsageError(f"the disk of {folder} needs about {needed} and has {free}. {advice}")


@contextlib.contextmanager
def storage_errors(folder: Folder, what_failed: str) -> Iterator[None]:
    """Makes a short message of a refusal by a disk or a bucket."""
    try:
        yield
    except CommandError:
        raise
    except Exception as error:  # Bucket clients have errors of their own, as for credentials.
        if folder.is_local and not isinstance(error, OSError):
            raise
        raise UsageError(f"{what_failed} {folder}: {str(error) or repr(error)}") from error


def notify(message: str) -> None:
    """Prints a line without breaking a progress bar."""
    tqdm.write(message, file=sys.stderr)
