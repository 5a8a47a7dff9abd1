"""Data that is converted once, into the cache, to a form that can be read at random."""

import contextlib
import hashlib
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.datasets import host

_STAMP = "sources.sha256"


def place(kind: str, origin: Path, settings: Any = ()) -> Path:
    """`kind` needs a new name whenever what is stored under it changes."""
    key = hashlib.sha256(repr((str(origin.resolve()), settings)).encode()).hexdigest()
    return host.cache_dir() / "converted" / f"{kind}-{key[:16]}"


@contextlib.contextmanager
def working_in(folder: Path) -> Iterator[None]:
    """Alone, so that of several ranks or trials one converts and the others wait."""
    waiting = f"Waiting for another process that prepares {folder}."
    try:
        with host.locked(folder.with_suffix(".lock"), waiting):
            yield
    except OSError as error:
        is_ours = str(error.filename or folder).startswith(str(host.cache_dir()))
        raise UsageError(
            f"can't prepare the data: {error}. {host.CACHE_ADVICE * is_ours}"
        ) from None


def arrays(
    kind: str,
    sources: Sequence[Path],
    convert: Callable[[], Mapping[str, np.ndarray]],
    settings: Any = (),
) -> dict[str, np.ndarray]:
    """What `convert` returns, memory-mapped. It is called again if a source has changed."""
    folder = place(kind, sources[0], settings)
    with working_in(folder):
        versions = repr([(str(path), host.file_version(path)) for path in sources])
        stamp = hashlib.sha256(versions.encode()).hexdigest()
        if not (folder / _STAMP).exists() or (folder / _STAMP).read_text() != stamp:
            converted = convert()
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            for name, array in converted.items():
                np.save(folder / f"{name}.npy", array)
            (folder / _STAMP).write_text(stamp)
        return {path.stem: np.asarray(np.load(path, "r")) for path in sorted(folder.glob("*.npy"))}


def under(prefix: str, named: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Those named `<prefix>.<key>`, by key."""
    parts = ((name.partition("."), array) for name, array in named.items())
    return {key: array for (start, _, key), array in parts if start == prefix}
