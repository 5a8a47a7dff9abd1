"""A user's .py file: its digest, the module that it makes, and its errors as short messages."""

import contextlib
import dataclasses
import hashlib
import importlib.machinery
import importlib.util
import os
import sys
import traceback
import types
from collections.abc import Iterable, Iterator
from pathlib import Path

from timetrial.common import frozen_sources, generators, python_source
from timetrial.common.errors import OUT_OF_MEMORY, CommandError, UsageError

#: One name for any file, so that a checkpoint finds its classes wherever it has moved.
MODULE = "timetrial_workload"
_LONGEST_CAUSE = 400


@dataclasses.dataclass(frozen=True)
class SourceFile:
    """The digests cover the files beside it that it imports too."""

    path: str
    sha256: str
    #: What the digest was when the target was calibrated, if that was another.
    calibrated_sha256: str | None = None


def identify(path: Path) -> SourceFile:
    """Neither a BOM nor the kind of line ending changes the digest."""
    return SourceFile(str(path), _digest(_read(path).values()))


def contents(path: Path) -> dict[str, bytes]:
    """Its own and those of the files beside it that it imports, by a relative name."""
    files = _read(path).items()
    return {os.path.relpath(f, path.parent).replace("../", "up/"): text for f, text in files}


def unedited_files(file: SourceFile) -> dict[Path, bytes]:
    """The same by their paths. Refuses them if they no longer have the file's digest."""
    files = _read(Path(file.path))
    if _digest(files.values()) != file.sha256:
        raise UsageError(
            f"{file.path} was edited after this command had started, or differs between hosts."
        )
    return files


def _digest(texts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(map(_decoded, texts))).hexdigest()


def _read(path: Path) -> dict[Path, bytes]:
    files = [path]
    try:
        for file in files:
            found = python_source.imported_files(file, [path.parent])
            files += [each for each in dict.fromkeys(found) if each not in files]
        return {file: frozen_sources.read(file) for file in files}
    except OSError as error:
        raise UsageError(
            f"can't read the workload file {error.filename}: {error.strerror}."
        ) from None


def load(file: SourceFile) -> types.ModuleType:
    """It runs once in a process, until another file or version is asked for."""
    path, identity = Path(file.path), (file.path, file.sha256)
    if getattr(sys.modules.get(MODULE), "__identity__", None) == identity:
        return sys.modules[MODULE]
    unedited_files(file)
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    module_spec = importlib.machinery.ModuleSpec(MODULE, None, origin=str(path))
    module_spec.has_location = True
    sys.modules[MODULE] = module = importlib.util.module_from_spec(module_spec)
    with explaining(file, "running it"), generators.seeded(0):
        exec(compile(frozen_sources.read(path), path, "exec", dont_inherit=True), vars(module))
    vars(module)["__identity__"] = identity
    return module


@contextlib.contextmanager
def explaining(file: SourceFile, doing: str) -> Iterator[None]:
    """Names the user's line that an error came through. For work before the clock starts."""
    try:
        yield
    except (Exception, SystemExit) as error:
        cause = " ".join((str(error).strip().partition("\n")[0], *getattr(error, "__notes__", ())))
        is_ours = isinstance(error, CommandError)
        if OUT_OF_MEMORY.search(f"{type(error).__name__} {cause}") or (
            is_ours and file.path in cause
        ):
            raise
        own = {str(Path(file.path).parent / name) for name in contents(Path(file.path))}
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in own]
        place = f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else file.path
        if not is_ours:
            cause = f"{doing} raised {type(error).__name__}: {cause[:_LONGEST_CAUSE]}"
        raise UsageError(f"{place}: {cause}") from error


def _decoded(content: bytes) -> bytes:
    try:
        return importlib.util.decode_source(content).encode()
    except (SyntaxError, UnicodeError):  # Running it will say so.
        return content
