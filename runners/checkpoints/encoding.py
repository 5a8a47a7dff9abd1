"""Takes a plug-in's state apart into a JSON tree, and arrays for the framework's serialiser.

Live states often can't be pickled: they hold closures, local classes and the model itself. So the
tree holds values, and notes the `origin` of each object that a new process will have made itself.
"""

import base64
import collections
import contextlib
import inspect
import math
import pickle
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from timetrial.runners.checkpoints import introspection, names
from timetrial.runners.checkpoints.codec import Codec, Node, Unsavable
from timetrial.runners.checkpoints.origins import Origins

MAX_DEPTH = 100
# Random states stay in the tree, so that they don't make the ranks' large files differ.
_MAX_INLINE_BYTES = 8192
_LOWEST_ADDRESS = 10**9


class Encoder:
    def __init__(self, codec: Codec, origins: Origins, known: Mapping[str, Any]) -> None:
        self._codec, self._origins = codec, origins
        self._depth = 0
        self._data_addresses = {at: name for name, at in codec.data_addresses().items()}
        self._large_numbers: set[int] = set()
        #: By id. The objects are kept too, so that no id is reused.
        self.seen: dict[int, tuple[int | str, Any]] = {
            id(value): (name, value) for name, value in known.items()
        }

    def encode(self, value: Any, path: str) -> Node:
        kind = introspection.kind_of(value, self._codec)
        if kind == "plain":
            return self._plain(value)
        if id(value) in self.seen:
            return {"kind": "same", "id": self.seen[id(value)][0]}
        if self._depth >= MAX_DEPTH:
            raise Unsavable(f"{path[:80]}..., which is nested more than {MAX_DEPTH} deep")
        node: Node = {"kind": kind}
        if kind not in ("tuple", "method", "partial", "weakref"):  # Made after their parts.
            node["id"] = len(self.seen)
            self.seen[id(value)] = (node["id"], value)
        if origin := self._origins.path_of(value):
            node["origin"] = origin
        self._depth += 1
        try:
            return node | getattr(self, f"_{kind}")(value, path)
        finally:
            self._depth -= 1

    def _plain(self, value: Any) -> Node:
        """An `id()` or a `data_ptr()`, as a number or within text, is saved as its object."""
        if isinstance(value, float) and not math.isfinite(value):
            return {"kind": "float", "value": str(value)}
        if isinstance(value, str) and len(pieces := introspection.ADDRESS.split(value)) > 1:
            nodes = [self._plain(int(piece)) if n % 2 else piece for n, piece in enumerate(pieces)]
            has_address = any(isinstance(node, dict) for node in nodes)
            return {"kind": "text", "parts": nodes} if has_address else value
        if type(value) is not int or value < _LOWEST_ADDRESS:
            return value
        if value in self.seen:
            return {"kind": "address", "of": self.seen[value][0]}
        if value in self._data_addresses:
            return {"kind": "address", "data_of": self._data_addresses[value]}
        if origin := self._origins.path_of_id(value):
            return {"kind": "address", "origin": origin}
        self._large_numbers.add(value)
        return value

    def has_stale_addresses(self) -> bool:
        """Whether an `id()` came before its object, and was saved as a mere number."""
        return not self._large_numbers.isdisjoint(self.seen)

    def _array(self, value: Any, path: str) -> Node:
        try:
            node = {"array": self._codec.put(value)}
        except (TypeError, NotImplementedError, pickle.PicklingError):
            raise _unsavable(value, path) from None
        extra = self._codec.attributes(value)
        return node | ({"attributes": self._each(extra, path, lenient=True)} if extra else {})

    def _numpy(self, value: Any, path: str) -> Node:
        order: Any = "F" if np.asarray(value).flags.fnc else "C"
        return {
            "dtype": str(value.dtype),
            "shape": value.shape if isinstance(value, np.ndarray) else None,
            "order": order,
            "bytes": self._bytes(np.asarray(value).tobytes(order=order)),
        }

    def _enum(self, value: Any, path: str) -> Node:
        return {"type": self._class(value, path), "value": self.encode(value.value, path)}

    def _pickle(self, value: Any, path: str) -> Node:
        if inspect.isgenerator(value) and value.gi_frame is None:  # As parameters() is, once read.
            value = iter(())
        try:
            return {"kind": "pickle", "bytes": self._bytes(pickle.dumps(value, 5))}
        except Exception:  # An object's own __reduce__ may raise anything.
            raise _unsavable(value, path) from None

    def _tuple(self, value: Any, path: str) -> Node:
        node = {"items": self._items(value, path)}
        if hasattr(value, "_fields"):  # A namedtuple can be made again from these.
            return node | {"type": names.name_of(type(value)), "fields": list(value._fields)}
        return node | {"type": self._class(value, path)}

    def _sequence(self, value: Any, path: str) -> Node:
        limit = {"maxlen": value.maxlen} if isinstance(value, collections.deque) else {}
        return self._object(value, path) | limit | {"items": self._items(value, path)}

    def _dict(self, value: Any, path: str) -> Node:
        node = self._object(value, path)
        node["items"] = [
            (self.encode(key, f"{path}{step}.key"), self.encode(item, path + step))
            for step, key, item in introspection.entries(value)
        ]
        return node

    def _object(self, value: Any, path: str) -> Node:
        """Attributes too: a state_dict() may leave out a counter, and loading it may cast."""
        node: Node = {"type": self._class(value, path)}
        vouched: list[Any] = []
        if introspection.has_state_dict(value):
            with contextlib.suppress(Exception):  # Some optimizers with sharded state refuse.
                vouched.append(value.state_dict())
        if vouched:
            node["state_dict"] = self.encode(vouched[0], f"{path}.state_dict()")
        if attributes := introspection.attributes(value):
            node["attributes"] = self._each(attributes, path, lenient=bool(vouched))
            if left_out := [name for name in attributes if name not in node["attributes"]]:
                node["left_out"] = {
                    n: introspection.digest(attributes[n], self._codec) for n in left_out
                }
        if removed := self._origins.removed(value):
            node["removed"] = removed
        return node

    def _handle(self, value: Any, path: str) -> Node:
        node = _named(value)
        if self._origins.path_of(value) or node["is_importable"]:
            return node
        first = self._origins.at(path)
        if type(first) is type(value) and first == value:
            return node | {"origin": path}
        return self._pickle(value, path)

    def _function(self, value: types.FunctionType, path: str) -> Node:
        node = _named(value)
        if self._origins.path_of(value):
            return node | (self._captured(value, path) if self._origins.is_own(value) else {})
        if node["is_importable"]:
            return node
        if (code := names.code_name(value)) is None:
            raise _unsavable(value, path)
        members = {name: getattr(value, name) for name in ("__defaults__", "__kwdefaults__")}
        node |= {"code": code} | self._captured(value, path)
        return node | {"attributes": self._each(members | vars(value), path)}

    def _captured(self, value: Any, path: str) -> Node:
        parts = introspection.captured(value, introspection.kind_of(value, self._codec))
        return {"captured": self._each(parts, path)}

    def _partial(self, value: Any, path: str) -> Node:
        return {"type": self._class(value, path)} | self._captured(value, path)

    _cell = _method = _weakref = _captured

    def _items(self, value: Any, path: str) -> list[Node]:
        return [self.encode(item, f"{path}[{n}]") for n, item in enumerate(value)]

    def _each(self, parts: Mapping[str, Any], path: str, lenient: bool = False) -> Node:
        """`lenient` leaves out what can't be saved, since a state_dict() has what matters."""
        nodes = {}
        for name, part in parts.items():
            before = len(self.seen)
            try:
                nodes[name] = self.encode(part, f"{path}.{name}")
            except Unsavable:
                if not lenient:
                    raise
                while len(self.seen) > before:
                    self.seen.popitem()
        return nodes

    def _class(self, value: Any, path: str) -> str:
        name = names.name_of(type(value))
        if self._origins.find_class(name) is None:
            raise _unsavable(value, path)
        return name

    def _bytes(self, content: bytes) -> Node:
        if len(content) <= _MAX_INLINE_BYTES:
            return base64.b64encode(content).decode()
        return {"stored": self._codec.put_bytes(content)}


def _named(value: Any) -> Node:
    name = names.name_of(value)
    return {"name": name, "is_importable": names.look_up(name, search=False) is value}


def _unsavable(value: Any, path: str) -> Unsavable:
    return Unsavable(f"{path.replace('.cell_contents', '')}, a {type(value).__name__}")
