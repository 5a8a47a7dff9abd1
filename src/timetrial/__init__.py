"""Times training algorithms. `run` trains, `paper` runs a whole comparison from a file, and `load`
reads the results as pandas frames.

Importing this loads no framework, and each name loads its own code when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from timetrial.common.errors import CommandError as Error
    from timetrial.runners.commands.paper import paper
    from timetrial.runners.commands.run import run
    from timetrial.scoring.frames import load

__all__ = ["Error", "load", "paper", "run"]

_HOMES = {
    "Error": ("common.errors", "CommandError"),
    "load": ("scoring.frames", "load"),
    "paper": ("runners.commands.paper", "paper"),
    "run": ("runners.commands.run", "run"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'timetrial' has no attribute {name!r}")
    module, member = _HOMES[name]
    return getattr(importlib.import_module(f"timetrial.{module}"), member)


def __dir__() -> list[str]:
    return __all__
