"""Remembers the code that a workload runs on, from before a plug-in could replace any of it."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

_OWN_MODULES = ("timetrial.workloads", "timetrial_workload", "timetrial.runners.trials.evaluation")
#: A compiler replaces these on its own account.
_IGNORED = ("__init__", "__setstate__", "__annotations__", "__slotnames__")
_ABSENT = object()


class Originals:
    """Of timetrial's workload modules, their classes, and the functions of the given libraries."""

    def __init__(self, libraries: Sequence[Any]) -> None:
        own = [
            module for name, module in list(sys.modules.items()) if name.startswith(_OWN_MODULES)
        ]
        values = [value for module in own for value in vars(module).values()]
        classes = [
            value
            for value in (*values, *libraries)
            if isinstance(value, type) and (value in libraries or "timetrial" in value.__module__)
        ]
        # PyTorch's compiler adds and removes globals whose names start with two underscores.
        self._homes: dict[Any, dict[str, Any]] = {
            module: {name: v for name, v in vars(module).items() if not name.startswith("__")}
            for module in own
        }
        for home in (*libraries, *(base for cls in classes for base in cls.__mro__[:-1])):
            self._homes[home] = {name: v for name, v in vars(home).items() if _is_code(v)}

    def replaced(self) -> list[tuple[Any, str]]:
        """Each home and name. A class's new method counts, since it may hide its base's."""
        found = []
        for home, before in self._homes.items():
            now = vars(home)
            added = [name for name in now if _is_code(now[name])] if isinstance(home, type) else []
            found += [
                (home, name)
                for name in {*before, *added}.difference(_IGNORED)
                if now.get(name, _ABSENT) is not before.get(name, _ABSENT)
            ]
        return found

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for home, name in self.replaced():
                stack.callback(_put, home, name, vars(home).get(name, _ABSENT))
                _put(home, name, self._homes[home].get(name, _ABSENT))
            yield


def _is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, property | staticmethod | classmethod)


def _put(home: Any, name: str, value: Any) -> None:
    if value is _ABSENT:
        delattr(home, name)
    else:
        setattr(home, name, value)
