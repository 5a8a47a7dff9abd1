"""Nested dicts, lists and tuples of arrays, such as a batch, with no framework."""

from collections.abc import Callable, Mapping
from typing import Any


def apply(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Maps over the leaves of trees of one structure. None stays None, and a mapping is a dict."""
    if isinstance(tree, Mapping):
        return {key: apply(function, tree[key], *(other[key] for other in others)) for key in tree}
    if isinstance(tree, list | tuple):
        items = [apply(function, *parts) for parts in zip(tree, *others, strict=True)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return None if tree is None else function(tree, *others)


def named_leaves(tree: Any, name: str = "") -> list[tuple[str, Any]]:
    """Each with its dotted path."""
    if isinstance(tree, Mapping | list | tuple):
        items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
        paths = ((f"{name}.{key}" if name else str(key), part) for key, part in items)
        return [leaf for path, part in paths for leaf in named_leaves(part, path)]
    return [] if tree is None else [(name, tree)]


def leaves(tree: Any) -> list[Any]:
    return [leaf for _, leaf in named_leaves(tree)]


def describe(tree: Any) -> str:
    """For a message: `inputs (8, 3) float32, targets (8,) int64`."""
    return ", ".join(
        f"{name} {tuple(leaf.shape)} {str(leaf.dtype).removeprefix('torch.')}".strip()
        for name, leaf in named_leaves(tree)
        if hasattr(leaf, "shape")
    )
