"""Names for classes and functions, which still find them after a module has moved."""

import contextlib
import importlib
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any


def name_of(value: Any) -> str:
    """`module:qualified name` of a class or function, or else of the value's class."""
    named = value if isinstance(getattr(value, "__qualname__", None), str) else type(value)
    return f"{getattr(named, '__module__', None)}:{named.__qualname__}"


def short(name: str) -> str:
    return name.partition(":")[2]


def look_up(name: str, search: bool = True) -> Any:
    """What the name stands for, or None.

    If its module doesn't have it, `search` looks for the one such thing in an imported module of
    the same package (a library has moved it) or of the same file name (the package was renamed).
    """
    module, _, qualified = name.partition(":")
    if search and module not in sys.modules:
        with contextlib.suppress(ImportError, ValueError, TypeError):
            importlib.import_module(module)
    if (found := _inside(sys.modules.get(module), qualified)) is not None or not search:
        return found
    parts, candidates = module.split("."), {}
    for other, home in list(sys.modules.items()):
        if other.partition(".")[0] == parts[0] or other.rpartition(".")[2] == parts[-1]:
            found = _inside(home, qualified)
            if getattr(found, "__qualname__", None) == qualified:
                candidates[id(found)] = found
    return candidates.popitem()[1] if len(candidates) == 1 else None


def code_name(function: types.FunctionType) -> tuple[str, int] | None:
    """What `find_code` needs to find the code of a nested function, if it can."""
    name = f"{function.__globals__.get('__name__')}:{function.__code__.co_qualname}"
    codes = [code for code, _ in find_code(name)]
    return (name, codes.index(function.__code__)) if function.__code__ in codes else None


def find_code(name: str) -> list[tuple[types.CodeType, dict[str, Any]]]:
    """The code and globals of each nested function of that name. Lambdas share theirs."""
    outer = inspect.unwrap(look_up(name.partition(".<locals>")[0]))
    outer = getattr(outer, "__func__", outer)
    if not isinstance(outer, types.FunctionType):
        return []
    nested = _nested(outer.__code__)
    return [(code, outer.__globals__) for code in nested if code.co_qualname == short(name)]


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from _nested(constant)


def _inside(module: Any, qualified: str) -> Any:
    first, *rest = qualified.split(".")
    # Not getattr, which makes some packages import a module or warn.
    found = getattr(module, "__dict__", {}).get(first)
    for part in rest:
        found = getattr(found, part, None)
    return found
