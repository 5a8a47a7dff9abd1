"""Writing the results into a folder that may hold a user's own files, or edits to ours."""

import hashlib
import posixpath
import re
from collections.abc import Iterable, Mapping

from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder

#: The files that were written last time, in the form of `sha256sum`.
LIST = ".timetrial_score.sha256"

_FIGURE = r"figures/[\w.]+\.pdf"
_LINE = re.compile(rf"^([0-9a-f]{{64}})  ({_FIGURE}|\w[\w.]*)$", re.MULTILINE)
_REPORT, _PROBE = "report.html", ".timetrial_probe"
# What each text file has in it, in a folder from before there was a list.
_SIGNS = {
    _REPORT: rb"<!DOCTYPE html>.*<footer>Written by timetrial",
    "scores.csv": rb"submission,score\n",
    "time_to_targets.csv": rb"submission\b",
    "trials.csv": rb"entry,workload,study,trial,optimizer,",
    "curves.csv": rb"entry,workload,study,trial,step,",
    "tables.tex": rb"% Needs \\usepackage\{booktabs,graphicx\}\.",
    "tables.md": rb"### .*, the median over studies\n",
}
# Writing such a folder takes less than the first, and a copy reorders its files within the second.
_WRITING_SEC, _COPYING_SEC = 60, 0.1

#: Names, each with the digest of its content.
Files = set[tuple[str, str]]


def write(folder: Folder, contents: Mapping[str, bytes]) -> dict[str, str]:
    """Replaces and removes only what `score` wrote. Returns the name that each file got."""
    try:
        listed = _listed(folder) if folder.has(LIST) else _recognised(folder, contents)
        ours = {(name, digest) for name, digest in listed if _digest_of(folder, name) == digest}
        replaceable = {name for name, _ in ours}
        names = {name: _free(folder, name, new, replaceable) for name, new in contents.items()}
        new = {(names[name], _digest(content)) for name, content in contents.items()}
        _list(folder, ours | new)  # First, so that an interruption disowns no file.
        for name, content in contents.items():
            folder.write_bytes(names[name], content)
        for name in replaceable - set(names.values()):
            if _digest_of(folder, name) not in {d for n, d in new if n.lower() == name.lower()}:
                folder.remove(name)  # Unless this disk ignores case, and it is one of the new.
        _list(folder, new)
    except OSError as error:
        where = error.filename or folder
        raise UsageError(f"can't write {where}: {error.strerror or error}.") from None
    return names


def kept(written: Mapping[str, str]) -> list[str]:
    """A warning for each of the user's files that `write` went around."""
    return [
        f"{name} is not as timetrial wrote it, so it is kept. The new results are in {other}."
        for name, other in written.items()
        if other != name
    ]


def check_writable(folder: Folder) -> None:
    """For a command that has long work to do before it writes."""
    try:
        folder.write_bytes(_PROBE, b"")
        folder.remove(_PROBE)
    except OSError as error:
        raise UsageError(f"can't write to {folder}: {error.strerror or error}.") from None


def _free(folder: Folder, name: str, content: bytes, replaceable: set[str]) -> str:
    """`tables.tex`, or `tables.new.tex` if that is the user's."""
    while name not in replaceable and folder.has(name) and _read(folder, name) != content:
        name = ".new".join(posixpath.splitext(name))
    return name


def _list(folder: Folder, files: Files) -> None:
    lines = (f"{digest}  {name}\n" for name, digest in sorted(files))
    folder.write_bytes(LIST, "".join(lines).encode())


def _listed(folder: Folder) -> Files:
    lines = _LINE.findall("\n".join(folder.read_bytes(LIST).decode(errors="replace").splitlines()))
    return {(name, digest) for digest, name in lines}


def _recognised(folder: Folder, wanted: Iterable[str]) -> Files:
    """Ours in a folder without a list, where the report was the last text file to be written."""
    found = {name: _read(folder, name) or b"" for name in _SIGNS}
    found = {name: one for name, one in found.items() if re.match(_SIGNS[name], one, re.DOTALL)}
    if _REPORT not in found:
        return set()
    times = {name: folder.fs.modified(folder.file(name)).timestamp() for name in found}
    latest = min(times[_REPORT] + _COPYING_SEC, min(times.values()) + _WRITING_SEC)
    files = {name: content for name, content in found.items() if times[name] <= latest}
    named = re.findall(f">({_FIGURE})<", found[_REPORT].decode(errors="replace"))
    for name in (*named, *(name for name in wanted if name not in _SIGNS)):
        content = _read(folder, name) or b""
        if b"Matplotlib" in content and not re.search(rb"/(Creation|Mod)Date", content):
            files[name] = content  # Another program, or a user's own script, dates a PDF.
    return {(name, _digest(content)) for name, content in files.items()}


def _read(folder: Folder, name: str) -> bytes | None:
    is_file = folder.has(name) and folder.fs.isfile(folder.file(name))
    return folder.read_bytes(name) if is_file else None


def _digest_of(folder: Folder, name: str) -> str | None:
    return None if (content := _read(folder, name)) is None else _digest(content)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
