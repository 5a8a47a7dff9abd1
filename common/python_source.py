"""What a user's Python file imports, told from its source without running it."""

import ast
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from timetrial.common import frozen_sources

NEVER_OWN = ("timetrial", "algoperf", "algorithmic_efficiency")


def imported_files(path: Path, roots: Sequence[Path]) -> Iterator[Path]:
    """The files under `roots`, or relative to this one, that any import statement in it names."""
    for statement in imports(parse(frozen_sources.read(path))):
        level, package = getattr(statement, "level", 0), getattr(statement, "module", None)
        for alias in statement.names:
            parts = ".".join(filter(None, (package, alias.name))).split(".")
            if not level and parts[0] in NEVER_OWN:
                continue
            for root in path.parents[level - 1 : level] if level else roots:
                places = [root.joinpath(*parts[: n + 1]) for n in range(len(parts))]
                files = (f for at in places for f in (at / "__init__.py", at.with_suffix(".py")))
                yield from (file.resolve() for file in files if frozen_sources.is_file(file))


def names_bound_by_imports(source: bytes) -> set[str]:
    return {alias.asname or alias.name for node in imports(parse(source)) for alias in node.names}


@functools.lru_cache(maxsize=256)
def parse(source: bytes) -> ast.Module:
    """Empty for a helper that isn't valid Python, since it may never be imported."""
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def imports(tree: ast.AST) -> list[ast.Import | ast.ImportFrom]:
    return [n for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom)]
