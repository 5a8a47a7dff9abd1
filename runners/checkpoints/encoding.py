"""Takes a plug-in's state apart into a JSON tree and a list of arrays.

Live states often can't be pickled: they hold closures, local classes and the model itself. So the
tree holds values only, and `decoding` lays them over a freshly initialised state.
"""

import abc
import argparse
import collections
import contextlib
import enum
import functools
import inspect
import pickle
import sys
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from timetrial.common.errors import UsageError

Node = Any

# Objects from these modules are handles on the runtime (meshes, streams, process groups).
_HANDLE_MODULES = (
    "jax.",
    "jaxlib.",
    "torch._",
    "torch.cuda.",
    "torch.distributed.distributed_c10d",
)


class Arrays(abc.ABC):
    """A framework's arrays, collected for its own serialiser or read back from it."""

    @abc.abstractmethod
    def is_array(self, value: Any) -> bool: ...

    @abc.abstractmethod
    def put(self, array: Any) -> Node: ...

    @abc.abstractmethod
    def get(self, node: Node, fresh: Any) -> Any:
        """`fresh` is what the fresh state has in that place. It may be reused."""

    @abc.abstractmethod
    def put_bytes(self, content: bytes) -> Node: ...

    @abc.abstractmethod
    def get_bytes(self, node: Node) -> bytes: ...


class Encoder:
    def __init__(self, arrays: Arrays, known: Mapping[str, Any]) -> None:
        self._arrays = arrays
        # The objects are kept too, so that no id is reused.
        self._seen: dict[int, tuple[int | str, Any]] = {
            id(value): (name, value) for name, value in known.items() if value is not None
        }

    def encode(self, value: Any, path: str, optional: bool = False) -> Node:
        """`optional` is for attributes that a `state_dict()` vouches for: what can't be saved
        among them is left as initialised."""
        if type(value) in (type(None), bool, int, float, str):
            return value
        if id(value) in self._seen:
            return {"kind": "same", "id": self._seen[id(value)][0]}
        if isinstance(value, tuple) and not _has_state_dict(value):
            return self._sequence(value, path, optional) | {"kind": "tuple"}
        if _is_fixed(value) and not self._arrays.is_array(value):
            return _fixed(value, optional)
        identity = len(self._seen)
        self._seen[id(value)] = (identity, value)
        return self._contents(value, path, optional) | {"id": identity}

    def _contents(self, value: Any, path: str, optional: bool) -> Node:
        if self._arrays.is_array(value):
            return {"kind": "array", "array": self._arrays.put(value)}
        if isinstance(value, dict):
            return self._dict(value, path, optional)
        if isinstance(value, list | set | collections.deque):
            return self._sequence(value, path, optional)
        if _has_state_dict(value) or _is_plain_object(value):
            return self._object(value, path, optional)
        try:
            return {"kind": "pickle", "bytes": self._arrays.put_bytes(pickle.dumps(value, 5))}
        except (TypeError, AttributeError, RuntimeError, ValueError, pickle.PicklingError):
            if optional:
                return _fixed(value, optional)
        raise UsageError(
            f"{path}, a {type(value).__name__}, can't be saved in a checkpoint. Hold it in an "
            "object with state_dict() and load_state_dict(), or pass --nosave_checkpoints."
        )

    def _sequence(self, value: Any, path: str, optional: bool) -> Node:
        items = [self.encode(item, f"{path}[{n}]", optional) for n, item in enumerate(value)]
        node = {"kind": "sequence", "type": name_of(type(value)), "items": items}
        if isinstance(value, collections.deque):
            node["maxlen"] = value.maxlen
        if hasattr(value, "_fields"):
            node["fields"] = list(value._fields)
        return node

    def _dict(self, value: dict[Any, Any], path: str, optional: bool) -> Node:
        node: Node = {"kind": "dict", "type": name_of(type(value)), "items": []}
        for key, item in value.items():
            label = repr(key) if isinstance(key, str | int) else f"a {type(key).__name__}"
            pair = (
                self.encode(key, f"a key of {path}"),
                self.encode(item, f"{path}[{label}]", optional),
            )
            node["items"].append(pair)
        if isinstance(value, collections.defaultdict):
            node["default"] = self.encode(value.default_factory, path, optional=True)
        return node

    def _object(self, value: Any, path: str, optional: bool) -> Node:
        node: Node = {"kind": "object", "type": name_of(type(value))}
        # Attributes too: a state_dict() may leave out a counter, and loading it may cast a moment.
        node["attributes"] = {
            name: self.encode(item, f"{path}.{name}", optional or _has_state_dict(value))
            for name, item in attributes(value).items()
        }
        if _has_state_dict(value):
            node["state_dict"] = self.encode(value.state_dict(), f"{path}.state_dict()", optional)
        return node


def attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", {}))
    for cls in type(value).__mro__:
        for name, slot in vars(cls).items():
            if isinstance(slot, types.MemberDescriptorType) and not name.startswith("__"):
                with contextlib.suppress(AttributeError):  # An unset slot.
                    found[name] = slot.__get__(value)
    return found


def name_of(value: Any) -> str:
    """`module:qualified name` of a class or function, or else of the value's class."""
    named = value if isinstance(getattr(value, "__qualname__", None), str) else type(value)
    return f"{getattr(named, '__module__', None)}:{named.__qualname__}"


def _fixed(value: Any, optional: bool) -> Node:
    is_named = inspect.isfunction(value) or inspect.isbuiltin(value) or isinstance(value, type)
    return {"kind": "fixed", "name": name_of(value), "is_named": is_named, "optional": optional}


def _is_fixed(value: Any) -> bool:
    """Code and handles, which are taken from the fresh state."""
    if inspect.isroutine(value) or isinstance(value, type | types.ModuleType | functools.partial):
        return True
    if _has_state_dict(value) or type(value).__name__ == "Generator":
        return False
    is_wrapper = callable(value) and hasattr(value, "__wrapped__")
    return is_wrapper or f"{type(value).__module__}.".startswith(_HANDLE_MODULES)


def _has_state_dict(value: Any) -> bool:
    return all(
        callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict")
    )


def _is_plain_object(value: Any) -> bool:
    """Whether the attributes are all that there is to it."""
    if isinstance(value, types.SimpleNamespace | argparse.Namespace):
        return True
    if isinstance(value, enum.Enum | np.ndarray | np.generic):
        return False
    packages = {cls.__module__.partition(".")[0] for cls in type(value).__mro__}
    has_native_state = type(value).__new__ is not object.__new__ and not attributes(value)
    is_library = type(value).__module__.partition(".")[0] in (*sys.stdlib_module_names, "numpy")
    return not (is_library or has_native_state or packages & {"random", "_random", "_io"})
