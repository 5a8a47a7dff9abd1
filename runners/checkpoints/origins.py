"""The objects that `init_optimizer_state` made, each under the path where it was first found.

A resumed process initialises afresh, and so has the same objects under the same paths. Restoring
fills those in place, so that the closures, hooks and globals that hold them see the saved values.
"""

import collections
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from timetrial.runners.checkpoints import introspection, names
from timetrial.runners.checkpoints.codec import Codec

_CODE = ("function", "method", "partial", "weakref", "cell")
_CONTAINERS = ("dict", "sequence", "object")
# Each checkpoint lists them, and a schedule may be a table with a number for each step.
_MOST_INITIAL_VALUES = 5000


class Origins:
    def __init__(
        self,
        state: Mapping[str, Any],
        codec: Codec,
        known: Mapping[str, Any],
        own_files: Iterable[Path],
    ) -> None:
        self._own_files = {str(file) for file in own_files}
        self._objects: dict[str, Any] = {}
        self._paths: dict[int, str] = {}
        self._holds_data: set[str] = set()
        self._first_names: dict[str, set[str]] = {}
        # A copy of the model may have local classes, or those that `parametrize` makes.
        self._classes: dict[type, None] = dict.fromkeys(map(type, known.values()))
        #: The class, shape or length at each path, to tell whether another plug-in's state fits.
        self.outline: dict[str, str] = {}
        #: The numbers and texts nearest the top, to tell which depend on the devices.
        self.initial: dict[str, str] = {}
        skipped = {id(value) for value in known.values()}
        waiting = collections.deque(state.items())
        while waiting:
            path, value = waiting.popleft()
            if id(value) not in skipped and id(value) not in self._paths:
                waiting += self._visit(value, path, introspection.kind_of(value, codec))

    def path_of(self, value: Any) -> str | None:
        return self._paths.get(id(value))

    def path_of_id(self, address: int) -> str | None:
        return self._paths.get(address)

    def arrays(self, codec: Codec) -> list[Any]:
        return [value for value in self._objects.values() if codec.is_array(value)]

    def digests(self, codec: Codec, has_device_axis: bool) -> dict[str, str | None]:
        """Of the arrays and the random generators, to compare between ranks."""
        kinds = {path: introspection.kind_of(value, codec) for path, value in self._objects.items()}
        return {
            path: codec.whole_digest(value, has_device_axis)
            if kinds[path] == "array"
            else introspection.digest(value, codec)
            for path, value in self._objects.items()
            if kinds[path] in ("array", "numpy", "pickle")
            and not introspection.ADDRESS.search(path)
        }

    def at(self, path: str | None) -> Any:
        return self._objects.get(path or "")

    def removed(self, value: Any) -> list[str]:
        """The attributes and keys that an initial object has lost since."""
        return sorted(self._first_names.get(self.path_of(value) or "", set()) - _names(value))

    def is_own(self, function: types.FunctionType) -> bool:
        """What a library's closure holds is private to it, and is left as initialised."""
        file = function.__code__.co_filename
        return file in self._own_files or str(Path(file).resolve()) in self._own_files

    def find_class(self, name: str, fits: Callable[[Any], bool] = lambda cls: True) -> Any:
        """Also one that is local to a function, if the initial state has an instance of it."""
        alike = [cls for cls in self._classes if cls.__qualname__ == names.short(name)]
        for cls in alike:
            if names.name_of(cls) == name and fits(cls):
                return cls
        found = (cls for cls in (names.look_up(name), *alike) if isinstance(cls, type))
        return next(filter(fits, found), None)

    def keep_only(self, ids: Collection[int]) -> None:
        """Lets go of the data that the plug-in has replaced, which would hold memory."""
        for path in [path for path in self._holds_data if id(self._objects[path]) not in ids]:
            self._holds_data.remove(path)
            del self._paths[id(self._objects.pop(path))]

    def _visit(self, value: Any, path: str, kind: str) -> list[tuple[str, Any]]:
        """Notes the value, and returns its parts."""
        if kind == "plain":
            is_address = type(value) is not float and introspection.ADDRESS.search(f"{value}")
            if len(self.initial) < _MOST_INITIAL_VALUES and not (is_address or value is None):
                self.initial[path] = repr(value)[:200]
            return []
        self._classes[value if isinstance(value, type) else type(value)] = None
        if kind in (*_CONTAINERS, "tuple", "array", "numpy") and ".cell_contents" not in path:
            self.outline[introspection.ADDRESS.sub("id", path)] = _outline(value)
        if kind not in ("tuple", "enum"):
            self._objects[path], self._paths[id(value)] = value, path
            if kind not in ("handle", *_CODE):
                self._holds_data.add(path)
        parts: list[tuple[str, Any]] = []
        # A set's order may differ in another process, so its members have no paths.
        if isinstance(value, tuple | list | collections.deque):
            parts += [(f"{path}[{n}]", item) for n, item in enumerate(value)]
        if kind == "dict":
            for step, key, item in introspection.entries(value):
                parts += [(f"{path}{step}.key", key), (path + step, item)]
        if kind in _CONTAINERS:
            self._first_names[path] = _names(value)
            parts += [
                (f"{path}.{name}", part) for name, part in introspection.attributes(value).items()
            ]
        if kind in _CODE and (kind != "function" or self.is_own(value)):
            parts += [
                (f"{path}.{k}", part) for k, part in introspection.captured(value, kind).items()
            ]
        return parts


def _names(value: Any) -> set[str]:
    keys = value if isinstance(value, dict) else ()
    return {*introspection.attributes(value), *(key for key in keys if type(key) is str)}


def _outline(value: Any) -> str:
    if isinstance(shape := getattr(value, "shape", None), tuple):
        return f"array of shape {tuple(shape)}"
    length = f" of {len(value)}" if type(value) in (list, tuple) else ""
    return type(value).__qualname__ + length
