"""Tells from its source whether a plug-in is written for `jax.pmap`, as before AlgoPerf 1.0."""

import ast
import importlib
from collections.abc import Iterable
from pathlib import Path

from timetrial.common import frozen_sources, python_source

_GIVEN = {"current_param_container", "batch"}


def is_mentioned(files: Iterable[Path]) -> bool:
    return any(_is_pmap(node) for file in files for node in _statements(file))


def is_certain(files: Iterable[Path]) -> bool:
    """Whether `update_params` always hands its parameters and its batch to a pmap, as they are."""
    top = [node for file in files for node in _statements(file)]
    mapped = {name for node in top for name in _mapped_names(node)}
    updates = (n for n in top if isinstance(n, ast.FunctionDef) and n.name == "update_params")
    body = next((node.body for node in reversed(list(updates))), [])
    for statement in body:
        nodes = list(ast.walk(statement))
        mapped |= _mapped_names(statement)
        for call in nodes if isinstance(statement, ast.Assign | ast.Return) else ():
            if isinstance(call, ast.Call) and (
                ast.unparse(call.func) in mapped or _is_pmap(call.func)
            ):
                return set(map(ast.unparse, call.args)) >= _GIVEN
        names = (node for node in nodes if isinstance(node, ast.Name))
        if any(name.id in _GIVEN and isinstance(name.ctx, ast.Store) for name in names):
            break
    return False


def restore_tree_map() -> None:
    """JAX has removed the name that all of these plug-ins use."""
    jax = importlib.import_module("jax")
    vars(jax).setdefault("tree_map", jax.tree.map)


def _statements(file: Path) -> list[ast.stmt]:
    return python_source.parse(frozen_sources.read(file)).body


def _mapped_names(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.FunctionDef) and any(map(_is_pmap, node.decorator_list)):
        return {node.name}
    if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call) and _is_pmap(node.value):
        return set(map(ast.unparse, node.targets))
    return set()


def _is_pmap(tree: ast.AST) -> bool:
    return any("pmap" in (getattr(n, "attr", None), getattr(n, "id", None)) for n in ast.walk(tree))
