"""Which files a `--source` stands for, and in which format each is read."""

import collections
import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from timetrial.common.errors import UsageError
from timetrial.datasets import host
from timetrial.datasets.text.manifest import is_own_file
from timetrial.datasets.text.sources import columnar, formats, text
from timetrial.datasets.text.sources.formats import Format

# Where a folder has any of these, its other files are taken to be by-products.
_PREFERRED = (formats.TEXT, formats.JSON_LINES, formats.PARQUET)
_HUGGING_FACE_NOTES = re.compile(r"(dataset_(dict|infos?)|state)\.json")
_METADATA = re.compile(
    rf"{_HUGGING_FACE_NOTES.pattern}|(.*[-_.])?(meta|metadata|info|config|manifest|schema)\.json",
    re.IGNORECASE,
)
_NOTES = re.compile(r"(readme|licen[cs]e|changelog|citation)(\.\w+)?", re.IGNORECASE)


def find(pattern: str, format: Format | None) -> dict[Path, Format]:
    """The files in the order of reading. `format` is the user's choice, if they made one."""
    named = host.absolute(pattern)
    if named.is_file():
        if not (format := format or formats.of(named)):
            raise UsageError(
                f"can't tell the format of {named}. Name it with --format: {formats.NAMES}."
            )
        return {named: format}
    # The pattern is not made absolute first: the working folder's name may hold brackets.
    found = [named] if named.is_dir() else glob.glob(os.path.expanduser(pattern), recursive=True)
    matches = [host.absolute(str(match)) for match in found]
    matched = {path for path in matches if not path.is_dir() and not is_own_file(path.name)}
    held = matched.union(*(walk(path) for path in matches if path.is_dir()))
    kinds = {path: formats.of(path) for path in sorted(held)}
    chosen = _in_format(kinds, format) if format else _by_ending(kinds, matched, named)
    if not chosen:
        raise UsageError(
            f"no files to read in {named}, which holds {_inventory(held)}.\n"
            f"Where a name doesn't tell the format, name it with --format: {formats.NAMES}."
        )
    if set(chosen.values()) == {formats.ARROW}:
        held = {path for path in held - set(chosen) if not _HUGGING_FACE_NOTES.fullmatch(path.name)}
        chosen = dict.fromkeys(columnar.saved_shards(list(chosen), base(pattern)), formats.ARROW)
    _check_once(chosen)
    if skipped := held - set(chosen):
        host.notify(
            f"Files skipped for their ending: {len(skipped):,}, such as {min(skipped)} "
            f"({_inventory(skipped)}). --format chooses another kind."
        )
    return chosen


def base(pattern: str) -> Path:
    """The deepest folder that the pattern names outright."""
    named = host.absolute(pattern)
    if named.exists():
        return named if named.is_dir() else named.parent
    fixed = itertools.takewhile(lambda name: not glob.has_magic(name), Path(pattern).parts)
    return host.absolute(str(Path(*fixed)))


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


def _check_once(paths: Iterable[Path]) -> None:
    """`a.txt` beside `a.txt.gz` or `a.jsonl` is most likely one text, saved twice."""
    firsts: dict[Path, Path] = {}
    for path in filter(formats.of, paths):
        unpacked = path.with_suffix("") if path.suffix.lower() in text.DECOMPRESSORS else path
        if (first := firsts.setdefault(unpacked.with_suffix(""), path)) != path:
            raise UsageError(
                f"{first} and {path.name} may hold the same text. Keep one, or to read both, give "
                "each kind a --source of its own, such as a quoted pattern."
            )


def _raise(error: OSError) -> None:
    raise error


def _by_ending(
    kinds: dict[Path, Format | None], matched: set[Path], named: Path
) -> dict[Path, Format]:
    known = {path: kind for path, kind in kinds.items() if kind}
    saved = {path.parent for path in known if known[path] is formats.ARROW}
    saved |= {folder.parent for folder in saved}

    def is_preferred(path: Path) -> bool:
        # In a folder, a plain .json file is far more often metadata than documents.
        if known[path] is not formats.JSON:
            return known[path] in _PREFERRED
        is_note = path.parent in saved and _HUGGING_FACE_NOTES.fullmatch(path.name)
        return path.suffix.lower() != ".json" or (path in matched and not is_note)

    # A README.txt is no text to train on, and must not hide the tables beside it.
    data = [path for path in known if not _NOTES.fullmatch(path.name)] or list(known)
    if preferred := {path: known[path] for path in data if is_preferred(path)}:
        return preferred
    present = {known[path] for path in known if not _is_note(path)}
    present = present or {kind for kind in known.values() if set(kinds.values()) == {kind}}
    if len(present) > 1:
        choices = " or ".join(sorted(f"--format={kind.names[0]}" for kind in present))
        raise UsageError(f"{named} holds {_inventory(kinds)}. Choose with {choices}.")
    return _in_format(kinds, present.pop()) if present else {}


def _in_format(kinds: dict[Path, Format | None], format: Format) -> dict[Path, Format]:
    """The files with the format's ending, or else those with no known one, or else all."""
    data = [path for path in kinds if not _is_note(path)]
    own = [path for path in data if kinds[path] is format]
    untold = [path for path in data if kinds[path] is None]
    if format is formats.MARKDOWN and own:  # Among its kind, a README is a page like any other.
        own = [path for path in kinds if kinds[path] is format]
    elif format is formats.TEXT:
        own = [path for path in data if kinds[path] in (format, formats.MARKDOWN, None)]
    elif format is formats.JSON_LINES and not own:
        own = [path for path in data if kinds[path] is formats.JSON]
    if format is formats.TOKENS:  # Almost any file would pass for ids.
        return dict.fromkeys(own or (untold if len(untold) == len(kinds) else []), format)
    notes = [path for path in kinds if kinds[path] is format]
    return dict.fromkeys(own or untold or notes or data, format)


def _is_note(path: Path) -> bool:
    return bool(_METADATA.fullmatch(path.name) or _NOTES.fullmatch(path.name))


def _inventory(paths: Iterable[Path]) -> str:
    """Such as `2 files like a.pdf, notes.docx`, with the commonest endings first."""
    by_ending = collections.defaultdict(list)
    for path in sorted(paths):
        by_ending[path.suffix.lower()].append(path.name)
    entries = [
        names[0] if len(names) == 1 else f"{len(names):,} files like {names[0]}"
        for names in sorted(by_ending.values(), key=len, reverse=True)
    ]
    more = ["and others"] * (len(entries) > 6)
    return ", ".join(entries[:6] + more) or "no files, or only hidden ones"
