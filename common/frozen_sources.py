"""Users' Python files as they were when a job was queued, whatever has become of them since.

They keep their own paths, so `__file__` still leads to the data beside them.
"""

import functools
import importlib.machinery
import importlib.util
import os
import pickle
import sys
import types
from collections.abc import Sequence
from pathlib import Path

#: Names a pickle of each file's content, by its real path. Child processes inherit it.
VARIABLE = "TIMETRIAL_FROZEN_SOURCES"


def read(path: Path) -> bytes:
    frozen = _frozen(path)
    return path.read_bytes() if frozen is None else frozen


def is_file(path: Path) -> bool:
    return _frozen(path) is not None or os.path.isfile(path)


def _frozen(path: str | Path) -> bytes | None:
    files = _files()
    return files.get(os.path.realpath(path)) if files else None


@functools.cache
def _files() -> dict[str, bytes]:
    """From the first call on, imports get these files too."""
    if not (location := os.environ.get(VARIABLE)):
        return {}
    files = pickle.loads(Path(location).read_bytes())
    sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), _Finder())
    return files


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        usual = importlib.machinery.PathFinder.find_spec(name, path)
        places = (os.path.join(entry, name.rpartition(".")[2]) for entry in path or sys.path)
        files = [file for at in places for file in (os.path.join(at, "__init__.py"), f"{at}.py")]
        for file in [usual.origin] if usual and usual.origin else files:  # It may be deleted.
            if _frozen(file) is not None:
                return importlib.util.spec_from_file_location(
                    name, file, loader=_Loader(name, file)
                )
        return None


class _Loader(importlib.machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> types.CodeType:
        return compile(read(Path(self.path)), self.path, "exec", dont_inherit=True)
