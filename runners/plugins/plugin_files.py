"""All the source that a plug-in is made of, with the helpers that it imports later."""

import hashlib
import os
import sys
import sysconfig
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from timetrial.common import frozen_sources, python_source
from timetrial.common.errors import UsageError

#: The stand-in package that a plug-in runs in.
PACKAGE = "timetrial_plugin"
_INSTALLED = ("stdlib", "platstdlib", "purelib", "platlib")


def roots_of(path: Path) -> tuple[Path, Path]:
    """Where a plug-in's imports are looked for."""
    return path.parent, Path.cwd().resolve()


def own_file(module: object, roots: Sequence[Path]) -> Path | None:
    """The module's source, if it is the plug-in's own and not a library's."""
    members = members_of(module)
    origin = getattr(members.get("__spec__"), "origin", None)
    if not isinstance(origin, str) or not origin.endswith(".py"):
        return None
    file, top_name = Path(origin).resolve(), members["__name__"].partition(".")[0]
    if top_name == PACKAGE:
        return file
    on_own_path = any(file.is_relative_to(root / top_name) for root in roots)
    is_sibling = file in (root / f"{top_name}.py" for root in roots)
    return file if top_name != "timetrial" and (on_own_path or is_sibling) else None


class Sources:
    """Make it before the plug-in is loaded. Each file is read once, when it is first found."""

    def __init__(self, path: Path) -> None:
        self._path, self._roots = path, [*roots_of(path)]
        self._first_search_path = {*sys.path, *map(str, self._roots)}
        self._looked_at = dict(sys.modules)
        self._modules: dict[str, types.ModuleType] = {}
        self._names: dict[Path, str] = {}
        #: By a relative name, the plug-in's own file first.
        self.contents: dict[str, bytes] = {}
        self._add(path)

    @property
    def files(self) -> list[Path]:
        return list(self._names)

    @property
    def digest(self) -> str:
        """Of the files that are known so far, whatever their names."""
        parts = (hashlib.sha256(content).digest() for content in self.contents.values())
        return hashlib.sha256(b"".join(parts)).hexdigest()

    def check_unedited(self, digest: str | None) -> None:
        if digest not in (None, self.digest):
            raise UsageError(
                f"{self._path} was edited after this command had started. Run the command again."
            )

    def refresh(self) -> None:
        """Adds what has been imported in ways that the source doesn't spell out."""
        libraries = [Path(sysconfig.get_path(name)).resolve() for name in _INSTALLED]
        for entry in set(sys.path) - self._first_search_path:
            folder = Path(entry).resolve()
            if folder not in self._roots and not any(map(folder.is_relative_to, libraries)):
                self._roots.append(folder)
        for name, module in list(sys.modules.items()):
            if self._looked_at.get(name) is not module:
                self._looked_at[name] = module
                if (file := own_file(module, self._roots)) and frozen_sources.is_file(file):
                    self._modules[self._add(file)] = module

    def modules(self) -> dict[str, types.ModuleType]:
        self.refresh()
        return self._modules

    def digests(self, other_than: Sequence[Path]) -> dict[str, str]:
        names = (name for file, name in self._names.items() if file not in other_than)
        return {name: hashlib.sha256(self.contents[name]).hexdigest() for name in names}

    def _add(self, file: Path) -> str:
        if file not in self._names:
            root = next(filter(file.is_relative_to, self._roots), self._path.parent)
            name = os.path.relpath(file, root).replace("../", "up/")
            while name in self.contents:
                name = f"other/{name}"
            self._names[file], self.contents[name] = name, frozen_sources.read(file)
            for helper in python_source.imported_files(file, self._roots):
                self._add(helper)
        return self._names[file]


def members_of(module: object) -> dict[str, Any]:
    """Not by getattr, which makes a lazy module load."""
    is_module = issubclass(type(module), types.ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}
