"""A hash of a user's model as it was built, which its file alone doesn't settle.

It leaves out what differs between processes and between a framework's releases.
"""

import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import json
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from timetrial.workloads import source_file

_FRAMEWORKS = ("torch", "flax")
_NO_SETTING = re.compile(r"^_|^(training|parent|name)$|(^|_)(device|rank|world_size|seed|version)$")
_DEEPEST = 6


def digest(arrays: Mapping[str, Any], layers: Mapping[str, Any]) -> str:
    """`arrays` has each weight's shape, type and role, and `layers` what `of_layer` gave."""
    return hashlib.sha256(json.dumps([arrays, layers], sort_keys=True).encode()).hexdigest()


def of_layer(layer: Any, settings: Mapping[str, Any]) -> list[Any]:
    """Its class, its settings, and the constants that the user's code in it reads."""
    classes = type(layer).__mro__
    inits = [vars(cls)["__init__"] for cls in classes[:-1] if "__init__" in vars(cls)]
    if inits[0].__module__.partition(".")[0] in _FRAMEWORKS:
        # A later release may add attributes, and arguments with a default.
        each = (inspect.signature(init).parameters for init in reversed(inits))
        arguments = {name: argument for found in each for name, argument in found.items()}
        settings = {
            name: value
            for name, value in settings.items()
            if name in arguments and _plain(value) != _plain(arguments[name].default)
        }
    methods = {
        name: constants
        for cls in reversed(classes)
        for name, member in vars(cls).items()
        if isinstance(member, types.FunctionType) and (constants := _constants(member, 1))
    }
    return [classes[0].__name__, _plain(settings), methods]


def _plain(value: Any, depth: int = 0) -> Any:
    """As JSON can hold it. None stands for what is no setting, such as an array or a path."""
    inner = functools.partial(_plain, depth=depth + 1)
    if depth > _DEEPEST or value is inspect.Parameter.empty:
        return None
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.generic):
        return inner(value.item())
    if isinstance(value, str):
        return None if re.search(r"[/\\]|^(cpu|cuda|meta)(:\d+)?$", value) else value
    if isinstance(value, int | float):
        return repr(value)
    if isinstance(value, Mapping):
        items = ((str(k), v) for k, v in value.items() if isinstance(k, str | int))
        named = {key: inner(part) for key, part in items if not _NO_SETTING.search(key)}
        return {key: part for key, part in named.items() if part is not None} or None
    if isinstance(value, list | tuple | set | frozenset):
        parts = list(map(inner, value))
        return parts if isinstance(value, list | tuple) else sorted(parts, key=str)
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, types.FunctionType):
        # An initialiser keeps its scale in a closure.
        numbers = sorted(repr(v) for v in _closure(value).values() if isinstance(v, float))
        return [value.__name__, numbers, _constants(value, depth + 1)]
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    if dataclasses.is_dataclass(value) or type(value).__name__.endswith(("Config", "Namespace")):
        return inner(getattr(value, "__dict__", None))
    return str(value) if "dtype" in type(value).__name__.lower() else None


def _constants(function: Any, depth: int) -> Any:
    """What a function of the user's file reads from around it. Of a table, only the keys that it
    names, and no list, which may be data or a log."""
    function = inspect.unwrap(function)
    if getattr(function, "__module__", None) != source_file.MODULE or not inspect.isfunction(
        function
    ):
        return None
    steps = list(_instructions(function.__code__))
    words = {step.argval for step in steps if isinstance(step.argval, str)}
    around = {s.argval: function.__globals__.get(s.argval) for s in steps if "GLOBAL" in s.opname}
    changing = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}

    def part_read(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {word: part_read(value[word]) for word in words if word in value}
        return None if isinstance(value, list | set) else value

    read = around | _closure(function)
    return _plain({k: part_read(v) for k, v in read.items() if k not in changing}, depth)


def _closure(function: types.FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _instructions(inner)
