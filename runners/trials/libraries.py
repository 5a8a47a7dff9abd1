"""The libraries that a plug-in's or a workload's files import, directly or through others.

An import of a module that is loaded already leaves no trace, so the imports are read from the
source of the loaded modules. Those by a computed name are seen as they first happen.
"""

import collections
import functools
import hashlib
import importlib.metadata
import importlib.util
import itertools
import json
import os
import re
import sys
import types
import urllib.parse
import urllib.request
from collections.abc import Collection, Iterable, Iterator
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from timetrial.common import python_source
from timetrial.runners.plugins.plugin_files import PACKAGE, members_of

_IMPORT = re.compile(
    rb"(?:from +([\w.]+) +import +\(?\s*([\w ,]*)|import +([\w., ]+)"
    rb"|import_module\(['\"]([\w.]+)|__import__\(['\"]([\w.]+))"
)
_OURS = (*python_source.NEVER_OWN, PACKAGE, "timetrial_workload", "__main__")
#: timetrial's only modules that are a part of a plug-in.
_RECIPES = "timetrial.submissions"
#: timetrial loads these and NumPy for every plug-in, so what they import tells nothing of this one.
_FRAMEWORKS = ("torch", "jax")
#: Many libraries can use these, in code that never runs here, and timetrial loads them itself.
_TOOLS = ("absl", "fsspec", "gcsfs", "psutil", "s3fs", "tensorboard", "tqdm", "wandb")


class _Watcher:
    """An import hook that finds nothing. Python consults it only for a module's first import."""

    def __init__(self) -> None:
        self.imports: dict[str, set[str]] = collections.defaultdict(set)

    def find_spec(self, name: str, *unused: Any) -> None:
        frame: types.FrameType | None = sys._getframe(1)
        while frame and _is_standard(importer := str(frame.f_globals.get("__name__"))):
            frame = frame.f_back
        self.imports[importer].add(name)


_watcher = _Watcher()


def watch() -> None:
    """Call it before any of a user's code runs."""
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)


def preload(module: str) -> Collection[str]:
    """Reads the sources of the libraries that a loaded module imports, and returns their names."""
    return Libraries().imported_by([Path(str(sys.modules[module].__file__)).resolve()]).keys()


class Libraries:
    """Of one trial. A version is read once, when its library is first seen."""

    def __init__(self) -> None:
        self._versions = functools.cache(_distribution_versions)

    def named(self, packages: Iterable[str]) -> dict[str, str]:
        """Whether or not they are loaded, which may depend on a cache."""
        specs = filter(None, map(importlib.util.find_spec, packages))
        found = (self._versions(spec.name, Path(spec.origin)) for spec in specs if spec.origin)
        return {name: version for each in found for name, version in each.items()}

    def imported_by(self, files: Collection[Path]) -> dict[str, str]:
        """The version of each distribution that these files, which are hashed, have imported."""
        paths, loaded = {str(file) for file in files}, collections.defaultdict(list)
        names = {file.name for file in files}
        left: list[str] = []
        own = set()
        for name, module in list(sys.modules.items()):
            loaded[name.partition(".")[0]].append(name)
            file = str(members_of(module).get("__file__"))
            if os.path.basename(file) in names and os.path.realpath(file) in paths:
                own.add(name)
                left += [*_imports_of(module, is_own=True), *_held_by(module)]
        seen, versions = set(), dict[str, str]()
        while left:
            if (library := _library_of(left.pop())) is None or library in seen:
                continue
            seen.add(library)
            module, top = sys.modules[library], library.partition(".")[0]
            if library.startswith(_RECIPES):
                left += _imports_of(module, is_own=True)
                continue
            versions |= self._versions(
                library, Path(members_of(module)["__file__"]), library in own
            )
            for part in loaded[top] if top not in (*_FRAMEWORKS, "numpy") else ():
                if f"{part}.".startswith(f"{library}."):
                    left += _imports_of(sys.modules.get(part), is_own=False)
        return dict(sorted(versions.items()))


def _library_of(name: str) -> str | None:
    """The outermost package that has a file, as `google.protobuf` has, if the module is loaded."""
    parts = name.split(".")
    if name not in sys.modules or _is_standard(name):
        return None
    if parts[0] in _OURS:
        return name if name.startswith(f"{_RECIPES}.") else None
    for package in (".".join(parts[: n + 1]) for n in range(len(parts))):
        members = members_of(sys.modules.get(package))
        if isinstance(members.get("__file__"), str) and members.get("__name__") == package:
            return package
    return None


def _imports_of(module: object, is_own: bool) -> Iterator[str]:
    members = members_of(module)
    file = str(members.get("__file__"))
    has_source = file.endswith(".py") and os.path.isfile(file)
    always, maybe = _statements(file, os.stat(file).st_mtime_ns) if has_source else ((), ())
    yield from always
    for name in (*maybe, *_watcher.imports.get(str(members.get("__name__")), ())):
        if is_own or name.partition(".")[0] not in (*_TOOLS, *_FRAMEWORKS):
            yield name


@functools.cache
def _statements(file: str, modified_ns: int) -> tuple[set[str], set[str]]:
    """The modules that it names at its top level, and those inside a function or a condition."""
    source = Path(file).read_bytes()
    always, maybe = set[str](), set[str]()
    for match in _IMPORT.finditer(source):
        before = source[source.rfind(b"\n", 0, match.start()) + 1 : match.start()]
        if any(sign in before for sign in (b"#", b">>>", b'"', b"'", b"`")):
            continue
        package, members, *listed = (each.decode() for each in match.groups(b""))
        names = [
            each.split()[0] for each in (members or "".join(listed)).split(",") if each.split()
        ]
        found = [package, *(f"{package}.{name}" for name in names)] if package else names
        (maybe if before else always).update(found)
    return always, maybe


def _held_by(module: types.ModuleType) -> Iterator[str]:
    for value in list(members_of(module).values()):
        if issubclass(type(value), types.ModuleType):
            yield str(members_of(value).get("__name__"))
        elif type(value) in (type, types.FunctionType):
            yield str(value.__module__)


def _is_standard(name: str) -> bool:
    return name.partition(".")[0] in sys.stdlib_module_names


def _distribution_versions(package: str, file: Path, is_hashed: bool = False) -> dict[str, str]:
    """`{distribution: version}` for the package whose own file that is.

    A library from a folder or a repository can change under one version, or have none. So it gets
    a digest under `<name> (source)`, unless its source `is_hashed` already.
    """
    root = file.parents[package.count(".") + (file.stem == "__init__")]
    owner = _beside(package, root, file)
    # A folder's own egg-info has no METADATA, and neither has Debian's.
    is_built = owner and (owner.read_text("METADATA") or root.name.endswith("-packages"))
    if owner is None and not is_hashed:
        editable = (each for each in importlib.metadata.distributions() if _is_from(each, file))
        owner = next((each for each in editable if _claims(each, package)), None)
    found = {owner.name: owner.version} if owner else {}
    if is_hashed or (owner and is_built and not _origin(owner).keys() & {"dir_info", "vcs_info"}):
        return found
    return found | {f"{owner.name if owner else package} (source)": _digest(file)}


def _beside(package: str, root: Path, file: Path) -> Distribution | None:
    listed = f"\n{file.relative_to(root).as_posix()},"
    namesakes = importlib.metadata.distributions(name=package, path=[str(root)])
    every = [*importlib.metadata.distributions(path=[str(root)])]
    by_files = (
        each
        for each in itertools.chain(namesakes, every)
        if listed in f"\n{each.read_text('RECORD')}"
    )
    return next(itertools.chain(by_files, (e for e in every if _claims(e, package))), None)


def _claims(distribution: Distribution, package: str) -> bool:
    """For one that doesn't list its files."""
    if names := distribution.read_text("top_level.txt"):
        return package.partition(".")[0] in names.split()
    return _plain(distribution.name or "") == _plain(package)


def _plain(name: str) -> str:
    return re.sub(r"[-_.]", "", name).lower()


def _is_from(distribution: Distribution, file: Path) -> bool:
    origin = _origin(distribution)
    folder = urllib.request.url2pathname(urllib.parse.urlparse(origin.get("url", "")).path)
    return "dir_info" in origin and file.resolve().is_relative_to(Path(folder).resolve())


def _origin(distribution: Distribution) -> dict[str, Any]:
    return json.loads(distribution.read_text("direct_url.json") or "{}")


def _digest(file: Path) -> str:
    files = sorted(file.parent.rglob("*.py")) if file.stem == "__init__" else [file]
    content = b"\0".join(each.read_bytes() for each in files if each.is_file())
    return hashlib.sha256(content).hexdigest()[:16]
