"""The user's own files, named one by one, by folder or by glob pattern."""

import collections
import functools
import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from timetrial.common.errors import UsageError
from timetrial.datasets import host
from timetrial.datasets.manifest import is_own_file
from timetrial.datasets.sources import parquet, text
from timetrial.datasets.sources.source import Part, Source, file_version

_FORMATS = {".txt": "text", ".jsonl": "JSON Lines", ".ndjson": "JSON Lines", ".json": "JSON Lines"}
_KNOWN = ".txt, .jsonl and .parquet; the first two also as .gz, .bz2, .xz or .zst"
_COMPRESSION_RATIO = 3  # Typical of prose.


def open_source(patterns: Sequence[str], field: str) -> Source:
    found = [path for pattern in patterns for path in _find(pattern)]
    unique: dict[Path, Path] = {}
    for path in found:
        unique.setdefault(path.resolve(), path)
    paths = list(unique.values())
    counts = collections.Counter(map(_format, paths))
    host.notify(f"Files to read: {', '.join(f'{n:,} {name}' for name, n in counts.items())}.")
    flags = " ".join(f"--source={host.absolute(pattern)}" for pattern in patterns)
    if field != "text":
        flags += f" --text_field={field}"
    parts = [_part(path, field) for path in paths]
    # Reading each file's start shows a wrong field or encoding now, and not in an hour.
    if empty := [part.name for part in parts if not any(map(len, part.read()))]:
        host.notify(f"Files with no text: {len(empty):,}, such as {empty[0]}.")
    return Source("files", flags, parts, {"files": len(paths)})


def walk(folder: Path) -> Iterator[Path]:
    """The files at any depth, through links, without hidden ones and a data set's own."""
    seen = set()
    for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in names:
            if not name.startswith(".") and not is_own_file(name):
                yield Path(parent, name)


def _raise(error: OSError) -> None:
    raise error


def _find(pattern: str) -> list[Path]:
    named = host.absolute(pattern)
    if named.is_file():
        if _format(named) is None:
            raise UsageError(f"can't tell the format of {named}. The known endings are {_KNOWN}.")
        return [named]
    # The pattern is not made absolute first: the working folder's name may hold brackets.
    matches = glob.glob(os.path.expanduser(pattern), recursive=True)
    wanted: set[Path] = set()
    skipped: set[Path] = set()
    for match in [named] if named.is_dir() else map(host.absolute, matches):
        if not match.is_dir():
            if not is_own_file(match.name):
                (wanted if _format(match) else skipped).add(match)
            continue
        for path in walk(match):
            # In a folder, a plain .json file is far more often metadata than documents.
            (wanted if _format(path) and path.suffix.lower() != ".json" else skipped).add(path)
    if not wanted:
        raise UsageError(f"no files to read in {named}. The known endings are {_KNOWN}.")
    if skipped := skipped - wanted:
        host.notify(f"Files skipped for their ending: {len(skipped):,}, such as {min(skipped)}.")
    return sorted(wanted)


def _format(path: Path) -> str | None:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return "Parquet"
    return _FORMATS.get(Path(path.stem).suffix.lower() if suffix in text.DECOMPRESSORS else suffix)


def _part(path: Path, field: str) -> Part:
    if _format(path) == "Parquet":
        return parquet.part(path, field)
    read = functools.partial(text.read_text, path)
    if _format(path) == "JSON Lines":
        read = functools.partial(text.read_json_lines, path, field)
    ratio = _COMPRESSION_RATIO if path.suffix.lower() in text.DECOMPRESSORS else 1
    return Part(str(path), file_version(path), path.stat().st_size * ratio, read)
