"""Finds a plug-in's file, and tells what it can from the source without running it."""

import ast
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from timetrial.common.errors import UsageError

_FRAMEWORK_MODULES = {
    "pytorch": {"torch", "pytorch_utils", "pytorch_devices", "pytorch_gradients"},
    "jax": {"jax", "flax", "optax", "jax_sharding_utils", "jax_devices", "jax_gradients"},
}
_NEVER_OWN = ("timetrial", "algoperf", "algorithmic_efficiency")
_SHIPPED = Path(__file__).parent.parent / "submissions"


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
    return any(_imported_names(file) & {"pytorch_gradients", "jax_gradients"} for file in files)


def imported_files(path: Path, roots: Sequence[Path]) -> Iterator[Path]:
    """The files under `roots`, or relative to this one, that any import statement in it names."""
    for statement in _imports(path.read_bytes()):
        level, package = getattr(statement, "level", 0), getattr(statement, "module", None)
        for alias in statement.names:
            parts = ".".join(filter(None, (package, alias.name))).split(".")
            if not level and parts[0] in _NEVER_OWN:
                continue
            for root in path.parents[level - 1 : level] if level else roots:
                places = [root.joinpath(*parts[: n + 1]) for n in range(len(parts))]
                files = (f for at in places for f in (at / "__init__.py", at.with_suffix(".py")))
                yield from (file.resolve() for file in files if os.path.isfile(file))


def names_bound_by_imports(source: bytes) -> set[str]:
    return {alias.asname or alias.name for node in _imports(source) for alias in node.names}


@functools.lru_cache(maxsize=256)
def parse(source: bytes) -> ast.Module:
    """Empty for a helper that isn't valid Python, since it may never be imported."""
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _imports(source: bytes) -> list[ast.Import | ast.ImportFrom]:
    return [n for n in ast.walk(parse(source)) if isinstance(n, ast.Import | ast.ImportFrom)]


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
