"""What data sets need from the local machine: a cache folder, file locks and free space."""

import contextlib
import fcntl
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from timetrial.common.errors import UsageError

CACHE_ADVICE = "Set TIMETRIAL_CACHE_DIR to a writable folder on a disk with room."


def cache_dir() -> Path:
    chosen = os.environ.get("TIMETRIAL_CACHE_DIR") or "~/.cache/timetrial"
    return Path(os.path.abspath(os.path.expanduser(chosen)))


@contextlib.contextmanager
def locked(path: Path, waiting_notice: str | None = None) -> Iterator[None]:
    """Holds an exclusive lock that dies with the process, and removes its file afterwards."""
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if waiting_notice:
                    notify(waiting_notice)
                fcntl.flock(file, fcntl.LOCK_EX)
            # The last holder removed the file that we waited on: lock the one now in its place.
            try:
                if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    continue
            except FileNotFoundError:
                continue
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
            return


def check_free_space(folder: Path, needed_bytes: int, advice: str) -> None:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free_bytes = shutil.disk_usage(existing).free
    if needed_bytes > free_bytes:
        needed, free = (tqdm.format_sizeof(size, "B") for size in (needed_bytes, free_bytes))
        raise UsageError(f"{folder} needs about {needed} and has {free} free. {advice}")


def notify(message: str) -> None:
    """Prints a line without breaking a progress bar."""
    tqdm.write(message, file=sys.stderr)
