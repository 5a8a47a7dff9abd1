"""Errors that end a command with a short message instead of a traceback."""

import difflib
import importlib
import importlib.util
import os
import re
from collections.abc import Iterable
from types import ModuleType
from typing import TextIO

OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemory|MemoryError|RESOURCE_EXHAUSTED|can't allocate memory|bad_alloc",
    re.IGNORECASE,
)


class CommandError(Exception):
    """Work that failed for a cause that the message states in full, such as a full disk."""

    exit_status = 1


class UsageError(CommandError):
    """A user's mistake. The message names the cause and the fix, in one or two lines."""

    exit_status = 2


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """The message for a name that is not among `known`, with the nearest one if any is near."""
    names = list(known)
    near = difflib.get_close_matches(str(name).lower(), names, n=1)
    hint = f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(names)}."
    return f"unknown {what} {name!r}. {hint}"


def check_installed(module: str, extra: str) -> None:
    """Refuses to go on without a top-level module, and names the extra that brings it."""
    if importlib.util.find_spec(module) is None:
        raise UsageError(
            f"{module} is not installed. Install timetrial's {extra!r} extra: "
            f"pip install '.[{extra}]' in its checkout."
        )


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency."""
    check_installed(module.partition(".")[0], extra)
    return importlib.import_module(module)


def drop_output(stream: TextIO) -> None:
    """For a stream whose reader has left. Later writes, and the last flush, then succeed."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
