"""Finds a plug-in's file, and tells what it can from the source without running it."""

import ast
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from timetrial.common import frozen_sources, python_source
from timetrial.common.errors import UsageError
from timetrial.runners.plugins.plugin_files import Sources

_HELPERS = {name: {f"{name}_gradients", f"{name}_recipe"} for name in ("pytorch", "jax")}
#: timetrial's and AlgoPerf's modules that work only in one framework's trials.
_OWN_MODULES = {
    "pytorch": {"pytorch_utils", "pytorch_devices", *_HELPERS["pytorch"]},
    "jax": {"jax_sharding_utils", "jax_devices", *_HELPERS["jax"]},
}
_FRAMEWORK_MODULES = {
    "pytorch": {"torch", *_OWN_MODULES["pytorch"]},
    "jax": {"jax", "flax", "optax", *_OWN_MODULES["jax"]},
}
_SHIPPED = Path(__file__).parents[2] / "submissions"


def baseline_names() -> list[str]:
    return sorted({path.parts[-3] for path in _SHIPPED.glob("*/*/submission.py")})


def is_baseline(name: str) -> bool:
    """A user's own file of that name comes first."""
    return name in baseline_names() and not Path(name).is_file()


def shipped_file(name: str, file: str) -> str:
    """A file of the baseline `name`, or else `name` itself."""
    return str(_SHIPPED / name / file) if is_baseline(name) else name


def locate(submission_path: str, framework: str) -> Path:
    path = _checked(shipped_file(submission_path, f"{framework}/submission.py"))
    written_for = _frameworks_among(_imported_names(path), _FRAMEWORK_MODULES)
    if written_for and framework not in written_for:
        raise UsageError(
            f"{path} is a plug-in for {written_for[0]}, and --framework is {framework}. "
            f"Pass --framework={written_for[0]}."
        )
    return path.resolve()


def framework_of(file: str) -> str | None:
    """The one framework that the plug-in's imports, its helpers' or else its folder point to."""
    path = _checked(file).resolve()
    own = _imported_names(path)
    helpers = (python_source.parse(source) for source in Sources(path).contents.values())
    everywhere = {name for tree in helpers for name in _names_in(tree)}
    in_path = re.split(r"[\W_]", f"{path.parent.name} {path.stem}")
    clues = (
        _frameworks_among(own, _FRAMEWORK_MODULES),
        _frameworks_among(own, _OWN_MODULES),
        _frameworks_among(everywhere, _FRAMEWORK_MODULES),
        _frameworks_among(everywhere, _OWN_MODULES),
        [name for name in _HELPERS if name in in_path],
    )
    return next((found[0] for found in clues if len(found) == 1), None)


def _frameworks_among(imported: set[str], modules: Mapping[str, set[str]]) -> list[str]:
    return [framework for framework in modules if imported & modules[framework]]


def _checked(file: str) -> Path:
    path = Path(file).expanduser()
    if not path.is_file():
        raise UsageError(
            f"there is no plug-in file at {path}. Give the path of a .py file, or one of: "
            f"{', '.join(baseline_names())}."
        )
    if path.suffix.lower() != ".py":
        raise UsageError(f"the plug-in {path} must be a .py file.")
    return path


def short_name(path: Path) -> str:
    """`adamw`, for adamw.py, adamw/submission.py and adamw/jax/submission.py."""
    names = (path.stem, *reversed(path.parent.parts[1:]), "plugin")
    return next(name for name in names if name not in ("submission", *_FRAMEWORK_MODULES))


def uses_gradient_helper(files: Iterable[Path]) -> bool:
    return any(_imported_names(file) & (_HELPERS["pytorch"] | _HELPERS["jax"]) for file in files)


def uses_recipe(files: Iterable[Path]) -> bool:
    return any(_imported_names(file) & {"pytorch_recipe", "jax_recipe"} for file in files)


def _imported_names(path: Path) -> set[str]:
    try:
        return _names_in(ast.parse(frozen_sources.read(path), str(path)))
    except SyntaxError as error:
        raise UsageError(f"{path}, line {error.lineno}, is not valid Python: {error.msg}") from None
    except OSError as error:
        raise UsageError(f"can't read the plug-in {path}: {error.strerror}.") from None


def _names_in(tree: ast.AST) -> set[str]:
    """Every part of every dotted name that is imported."""
    dotted: list[str] = []
    for node in python_source.imports(tree):
        dotted += [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
    return {part for name in dotted for part in name.split(".")}
