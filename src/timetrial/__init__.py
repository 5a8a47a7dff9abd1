"""Times training algorithms. `run` trains, and `load` reads the results as pandas frames.

Importing this loads no framework, and each name loads its own code when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from timetrial.common.errors import CommandError as Error
    from timetrial.runners.commands.run import run
    from timetrial.scoring.frames import load

__all__ = ["Error", "load", "run"]

_HOMES = {
    "Error": ("common.errors", "CommandError"),
    "load": ("scoring.frames", "load"),
    "run": ("runners.commands.run", "run"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'timetrial' has no attribute {name!r}")
    module, member = _HOMES[name]
    return getattr(importlib.import_module(f"timetrial.{module}"), member)


def __dir__() -> list[str]:
    return __all__
