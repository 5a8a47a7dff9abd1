"""Finds a plug-in's file, and tells what it can from the source without running it."""

import ast
from collections.abc import Iterable
from pathlib import Path

from timetrial.common.errors import UsageError

_HELPERS = {name: {f"{name}_gradients", f"{name}_recipe"} for name in ("pytorch", "jax")}
_FRAMEWORK_MODULES = {
    "pytorch": {"torch", "pytorch_utils", "pytorch_devices", *_HELPERS["pytorch"]},
    "jax": {"jax", "flax", "optax", "jax_sharding_utils", "jax_devices", *_HELPERS["jax"]},
}
_SHIPPED = Path(__file__).parents[2] / "submissions"


def baseline_names() -> list[str]:
    return sorted({path.parts[-3] for path in _SHIPPED.glob("*/*/submission.py")})


def shipped_file(name: str, file: str) -> str:
    """A file of the shipped baseline `name`, unless `name` is the user's own file."""
    if name in baseline_names() and not Path(name).is_file():
        return str(_SHIPPED / name / file)
    return name


def locate(submission_path: str, framework: str) -> Path:
    path = Path(shipped_file(submission_path, f"{framework}/submission.py")).expanduser()
    if not path.is_file():
        raise UsageError(
            f"there is no plug-in file at {path}. Give the path of a .py file, or one of: "
            f"{', '.join(baseline_names())}."
        )
    if path.suffix.lower() != ".py":
        raise UsageError(f"the plug-in {path} must be a .py file.")
    imported = _imported_names(path)
    written_for = [name for name, modules in _FRAMEWORK_MODULES.items() if imported & modules]
    if written_for and framework not in written_for:
        raise UsageError(
            f"{path} is a plug-in for {written_for[0]}, and --framework is {framework}. "
            f"Pass --framework={written_for[0]}."
        )
    return path.resolve()


def short_name(path: Path) -> str:
    """`adamw`, for adamw.py, adamw/submission.py and adamw/jax/submission.py."""
    names = (path.stem, *reversed(path.parent.parts[1:]), "plugin")
    return next(name for name in names if name not in ("submission", *_FRAMEWORK_MODULES))


def uses_gradient_helper(files: Iterable[Path]) -> bool:
    return any(_imported_names(file) & (_HELPERS["pytorch"] | _HELPERS["jax"]) for file in files)


def _imported_names(path: Path) -> set[str]:
    """Every part of every dotted name that the file imports."""
    dotted: list[str] = []
    for node in _nodes(path):
        if isinstance(node, ast.Import | ast.ImportFrom):
            dotted += [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
    return {part for name in dotted for part in name.split(".")}


def _nodes(path: Path) -> Iterable[ast.AST]:
    try:
        return ast.walk(ast.parse(path.read_bytes(), str(path)))
    except SyntaxError as error:
        raise UsageError(f"{path}, line {error.lineno}, is not valid Python: {error.msg}") from None
    except OSError as error:
        raise UsageError(f"can't read the plug-in {path}: {error.strerror}.") from None
