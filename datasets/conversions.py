"""Data that is converted once, into the cache, to a form that can be read at random.

A place in the cache has a folder for each version of the sources. A finished version never
changes, and is removed only when no process uses it.
"""

import contextlib
import hashlib
import os
import shutil
import stat
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.datasets import host, locks

#: Written last, with the `_state` of the version's other files.
_SEAL = ".sealed"
#: Up to both, files are told apart by their content, which takes about a tenth of a second.
_MOST_HASHED_BYTES, _MOST_HASHED_FILES = 2**26, 4096
_IDLE_SEC = 90 * 86_400


def place(kind: str, origin: Path, settings: Any = ()) -> Path:
    """`kind` needs a new name whenever what is stored under it changes."""
    key = hashlib.sha256(repr((str(origin.resolve()), settings)).encode()).hexdigest()
    return host.cache_dir() / "converted" / f"{kind}-{key[:16]}"


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_ours = not error.filename or str(error.filename).startswith(str(host.cache_dir()))
        raise UsageError(
            f"can't prepare the data: {error}. {host.CACHE_ADVICE * is_ours}"
        ) from None


def made(
    kind: str, sources: Sequence[str | Path], write: Callable[[Path], object], settings: Any = ()
) -> locks.Use:
    """A folder that `write` has filled with files. It stays while the result is referred to.

    `write` is called again if a source has changed, or what it wrote is damaged. The first source
    decides the place in the cache, and may be a folder, of which only the name counts.
    """
    first = Path(sources[0])
    home = place(kind, first, (first.name, settings))  # Two splits may be links to one file.
    with _explained():
        state = _state(sources)  # Before the lock, so that all ranks do it at once.
    # Of several ranks or trials, one converts and the others wait.
    waiting = f"Waiting for another process that prepares {home}."
    with _explained(), host.locked(home.with_suffix(".lock"), waiting):
        whole = next(filter(_is_whole, home.glob(f"{state}-*")), None)
        for version in list(home.glob("*")):
            _tidy(version, keep=version == whole)
        if whole:
            return locks.Use(whole)
        _remove_idle(home.parent)
        (folder := home / f"{state}-{uuid.uuid4().hex[:8]}").mkdir(parents=True)
        try:
            write(folder)
            if _state(sources) != state:
                raise UsageError(f"{sources[0]} or a file with it changed while it was being read.")
            _seal(folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return locks.Use(folder)


def arrays(
    kind: str,
    sources: Sequence[str | Path],
    convert: Callable[[], Mapping[str, np.ndarray]],
    settings: Any = (),
) -> dict[str, np.ndarray]:
    """What `convert` returns, memory-mapped. It is called when `made` would write."""

    def write(folder: Path) -> None:
        for name, array in convert().items():
            np.save(folder / f"{name}.npy", array)

    use = made(kind, sources, write, settings)
    mapped = {path.stem: np.load(path, "r") for path in _files_in(use.folder)}
    for array in mapped.values():
        array.use = use  # On a shared disk, a mapping doesn't outlast its file.
    return {name: np.asarray(array) for name, array in mapped.items()}


def _state(paths: Sequence[str | Path]) -> str:
    """A hash of the files' names, from the first one's folder on, and of what any edit changes."""
    folder = os.fsencode(os.path.dirname(paths[0])) if paths else b""
    is_small = len(paths) <= _MOST_HASHED_FILES and (
        sum(map(os.path.getsize, paths)) <= _MOST_HASHED_BYTES
    )
    hashed = hashlib.sha256()
    for path in paths:
        hashed.update(os.fsencode(path).removeprefix(folder) + b"\0")
        if stat.S_ISDIR((status := os.stat(path)).st_mode):
            continue
        if is_small:
            with open(path, "rb") as file:
                hashed.update(hashlib.file_digest(file, "sha256").digest())
        else:  # A program can set the time of modification back, but not that of the last change.
            hashed.update(b"%d %d %d " % (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return hashed.hexdigest()[:24]


def _files_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*"))


def _seal(folder: Path) -> None:
    for path in _files_in(folder):
        with path.open("r+b") as file:  # Or a power cut could leave a sealed file of zeros.
            os.fsync(file.fileno())
    (folder / _SEAL).write_text(_state(_files_in(folder)))


def _is_whole(folder: Path) -> bool:
    try:
        return (folder / _SEAL).read_bytes() == _state(_files_in(folder)).encode()
    except OSError:
        return False


def _tidy(version: Path, keep: bool = False) -> None:
    """Forgets the users that have died, and removes a version that has no others."""
    if not version.is_dir():
        version.unlink()
    elif not locks.is_in_use(version) and not keep:
        shutil.rmtree(version, ignore_errors=True)


def _remove_idle(cache: Path) -> None:
    """Versions that nothing has opened for months, as those of data that has been moved."""

    def give_up() -> None:
        raise BlockingIOError

    for folder in [seal.parent for seal in cache.glob(f"*/*/{_SEAL}")]:
        with contextlib.suppress(OSError):
            if time.time() - folder.stat().st_mtime > _IDLE_SEC:  # Each use sets that time.
                with locks.held(folder.parent.with_suffix(".lock"), give_up):
                    _tidy(folder)
