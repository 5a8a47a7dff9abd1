"""Lays the tree that `encoding` made over a freshly initialised state.

Fresh containers and objects are filled in place wherever they match, so that the closures and
schedulers that hold them see the restored values. Whatever has no match is built anew.
"""

import collections
import functools
import pickle
import sys
from collections.abc import Mapping
from typing import Any

from timetrial.common.errors import UsageError
from timetrial.runners.checkpoints.encoding import Arrays, Node, attributes, name_of

#: Stands for a place that the fresh state doesn't have, and for a value to leave out.
ABSENT: Any = object()


class Decoder:
    def __init__(self, arrays: Arrays, known: Mapping[str, Any]) -> None:
        self._arrays = arrays
        self._by_id: dict[int | str, Any] = dict(known.items())
        self._taken = {id(value): value for value in known.values()}

    def decode(self, node: Node, fresh: Any, path: str) -> Any:
        if not isinstance(node, dict):
            return node
        if node["kind"] == "same":
            return self._by_id[node["id"]]
        # One fresh object can't stand for two saved ones.
        if node["kind"] not in ("fixed", "tuple") and id(fresh) in self._taken:
            fresh = ABSENT if node["kind"] == "array" else _stand_in(fresh)
        return self._remember(node, getattr(self, f"_{node['kind']}")(node, fresh, path))

    def _remember(self, node: Node, value: Any) -> Any:
        if "id" in node:
            self._by_id[node["id"]] = self._taken[id(value)] = value
        return value

    def _array(self, node: Node, fresh: Any, path: str) -> Any:
        return self._arrays.get(node["array"], fresh)

    def _pickle(self, node: Node, fresh: Any, path: str) -> Any:
        return pickle.loads(self._arrays.get_bytes(node["bytes"]))

    def _fixed(self, node: Node, fresh: Any, path: str) -> Any:
        if fresh is not ABSENT and _same_name(name_of(fresh), node["name"]):
            return fresh
        found = _look_up(node["name"])
        if found is not None and node["is_named"]:
            return found
        if node["optional"]:
            return fresh
        raise _cannot_rebuild(path, node["name"])

    def _items(self, node: Node, fresh: Any, path: str) -> list[Any]:
        old = list(fresh) if isinstance(fresh, tuple | list | collections.deque) else []
        old += [ABSENT] * (len(node["items"]) - len(old))
        items = (self.decode(item, old[n], f"{path}[{n}]") for n, item in enumerate(node["items"]))
        return [None if item is ABSENT else item for item in items]

    def _tuple(self, node: Node, fresh: Any, path: str) -> Any:
        items = self._items(node, fresh, path)
        cls = type(fresh) if _matches(fresh, node) else _look_up(node["type"])
        if "fields" not in node:
            return (cls or tuple)(items)
        name = node["type"].rpartition(":")[2].rpartition(".")[2]
        return tuple.__new__(cls or collections.namedtuple(name, node["fields"]), items)

    def _sequence(self, node: Node, fresh: Any, path: str) -> Any:
        if "maxlen" in node and getattr(fresh, "maxlen", ABSENT) != node["maxlen"]:
            target = self._remember(node, collections.deque(maxlen=node["maxlen"]))
        else:
            target = self._target(node, fresh, path)
        items = self._items(node, fresh, path)
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(items)
        return target

    def _dict(self, node: Node, fresh: Any, path: str) -> Any:
        old = dict(fresh) if isinstance(fresh, dict) else {}
        target, items = self._target(node, fresh, path), []
        # A key that is an object, such as a tensor of the plug-in's own, is matched by position.
        old_keys = [*old, *[ABSENT] * len(node["items"])]
        for (key_node, item), old_key in zip(node["items"], old_keys, strict=False):
            key = self.decode(key_node, old_key, path)
            label = repr(key) if isinstance(key, str | int) else "..."
            items.append((key, self.decode(item, old.get(key, ABSENT), f"{path}[{label}]")))
        target.clear()
        for key, value in items:
            if value is not ABSENT:
                target[key] = value
        if "default" in node:
            factory = self.decode(node["default"], target.default_factory, path)
            target.default_factory = factory
        return target

    def _object(self, node: Node, fresh: Any, path: str) -> Any:
        target, old = self._target(node, fresh, path), attributes(fresh)
        values = {
            name: self.decode(item, old.get(name, ABSENT), f"{path}.{name}")
            for name, item in node["attributes"].items()
        }
        _set_attributes(target, values)
        if "state_dict" in node:
            saved = self.decode(node["state_dict"], target.state_dict(), f"{path}.state_dict()")
            kept = {name: _shallow_copy(value) for name, value in values.items()}
            target.load_state_dict(saved)
            # Loading may cast and copy, so the exact attributes go back on top. Those that could
            # not be saved keep what loading made of them.
            exact = {name for name, item in node["attributes"].items() if _is_whole(item)}
            _set_attributes(target, {name: _refill(values[name], kept[name]) for name in exact})
        return target

    def _target(self, node: Node, fresh: Any, path: str) -> Any:
        """The object to fill. It is registered first, since its contents may refer back to it."""
        if _matches(fresh, node):
            return self._remember(node, fresh)
        if (cls := _look_up(node["type"])) is None:
            raise _cannot_rebuild(path, node["type"])
        return self._remember(node, cls.__new__(cls))


def _stand_in(fresh: Any) -> Any:
    """A twin of a fresh object that is in use already, for its class and the code that it holds."""
    if isinstance(fresh, dict | list | set | collections.deque):
        return fresh.copy()
    if type(fresh).__new__ is not object.__new__:
        return ABSENT
    twin = object.__new__(type(fresh))
    _set_attributes(twin, attributes(fresh))
    return twin


def _shallow_copy(value: Any) -> Any:
    return value.copy() if isinstance(value, dict | list | collections.deque) else value


def _refill(value: Any, contents: Any) -> Any:
    if contents is not value:
        value.clear()
        (value.update if isinstance(value, dict) else value.extend)(contents)
    return value


def _is_whole(node: Node) -> bool:
    if isinstance(node, dict):
        return node.get("kind") != "fixed" and all(map(_is_whole, node.values()))
    return not isinstance(node, list) or all(map(_is_whole, node))


def _set_attributes(target: Any, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if value is not ABSENT:
            object.__setattr__(target, name, value)


def _matches(fresh: Any, node: Node) -> bool:
    return _same_name(name_of(type(fresh)), node["type"])


def _same_name(first: str, second: str) -> bool:
    """Without the module, which changes when a library moves a class or a plug-in is renamed."""
    return first.partition(":")[2] == second.partition(":")[2]


def _look_up(name: str) -> Any:
    """A class or function of a module that is imported already, or None."""
    module, _, qualified = name.partition(":")
    try:
        return functools.reduce(getattr, qualified.split("."), sys.modules[module])
    except (KeyError, AttributeError):
        return None


def _cannot_rebuild(path: str, name: str) -> UsageError:
    return UsageError(
        f"can't restore {path}, a {name.partition(':')[2]}: init_optimizer_state doesn't create it "
        "and it can't be imported. Create it there, or define it at the top of a module."
    )
