"""Rebuilds the state from the tree that `encoding` made, over a freshly initialised one."""

import base64
import collections
import contextlib
import io
import pickle
import random
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.runners.base import console
from timetrial.runners.checkpoints import introspection, names
from timetrial.runners.checkpoints.codec import Codec, Node
from timetrial.runners.checkpoints.merge_state import StateMerger, write
from timetrial.runners.checkpoints.origins import Origins


class Decoder:
    def __init__(self, codec: Codec, origins: Origins, known: Mapping[str, Any]) -> None:
        self._codec, self._origins = codec, origins
        self.by_id: dict[int | str, Any] = dict(known.items())
        self._merger = StateMerger(codec)
        self._loads: list[tuple[Any, Any, dict[str, str]]] = []
        #: What didn't come back as it was.
        self.lost: list[str] = []

    def restore(self, tree: Mapping[str, Node]) -> dict[str, Any]:
        state = self._each(tree)
        for load in self._loads:
            self._load(*load)
        if self._loads:
            self._merger.merge()
        return {name: self._merger.current(value) for name, value in state.items()}

    def _load(self, target: Any, state_dict: Any, left_out: dict[str, str]) -> None:
        owner, before = type(target).__name__, introspection.attributes(target)
        try:
            target.load_state_dict(state_dict)
        except Exception as error:
            self.lost.append(f"{owner}, whose load_state_dict raised {type(error).__name__}")
            console.warn(f"{owner}.load_state_dict raised {error!r}.")
        now = introspection.attributes(target)
        for name, digest in left_out.items():
            is_rebuilt = now.get(name) is not before.get(name)
            if not is_rebuilt and introspection.digest(now.get(name), self._codec) != digest:
                self.lost.append(f"{owner}.{name}")

    def _decode(self, node: Node) -> Any:
        if not isinstance(node, dict):
            return node
        if node["kind"] == "same":
            return self.by_id[node["id"]]
        if node["kind"] == "float":
            return float(node["value"])
        if node["kind"] == "address":
            if "data_of" in node:
                return self._codec.data_addresses()[node["data_of"]]
            return id(self.by_id[node["of"]] if "of" in node else self._origins.at(node["origin"]))
        if node["kind"] == "text":
            return "".join(str(self._decode(part)) for part in node["parts"])
        fresh = self._origins.at(node.get("origin"))
        if introspection.kind_of(fresh, self._codec) != node["kind"]:
            fresh = None
        return self._remember(node, getattr(self, f"_{node['kind']}")(node, fresh))

    def _remember(self, node: Node, value: Any) -> Any:
        """A container is remembered before it is filled, as its contents may refer back to it."""
        if "id" in node:
            self.by_id[node["id"]] = value
        return value

    def _each(self, nodes: Mapping[str, Node]) -> dict[str, Any]:
        return {name: self._decode(node) for name, node in nodes.items()}

    def _array(self, node: Node, fresh: Any) -> Any:
        array = self._remember(node, self._codec.get(node["array"], fresh))
        _assign(array, self._each(node.get("attributes", {})))
        return array

    def _numpy(self, node: Node, fresh: Any) -> Any:
        flat = np.frombuffer(self._bytes(node["bytes"]), node["dtype"])
        if node["shape"] is None:
            return flat[0]
        array = flat.reshape(node["shape"], order=node["order"])
        if getattr(fresh, "shape", None) == array.shape and fresh.dtype == array.dtype:
            with contextlib.suppress(ValueError, TypeError):  # It is read-only.
                fresh[...] = array
                return fresh
        return array.copy(order="K")

    def _enum(self, node: Node, fresh: Any) -> Any:
        return self._class(node)(self._decode(node["value"]))

    def _pickle(self, node: Node, fresh: Any) -> Any:
        value = _Unpickler(io.BytesIO(self._bytes(node["bytes"]))).load()
        if isinstance(fresh, np.random.Generator):
            fresh.bit_generator.state = value.bit_generator.state
        elif isinstance(fresh, random.Random):
            fresh.setstate(value.getstate())
        elif hasattr(fresh, "set_state") and hasattr(value, "get_state"):
            fresh.set_state(value.get_state())
        else:
            return value
        return fresh

    def _tuple(self, node: Node, fresh: Any) -> Any:
        items = [self._decode(item) for item in node["items"]]
        if "fields" not in node:
            return self._class(node)(items)
        fields = tuple(node["fields"])
        cls = self._origins.find_class(node["type"], lambda c: getattr(c, "_fields", 0) == fields)
        name = names.short(node["type"]).rpartition(".")[2]
        return tuple.__new__(cls or collections.namedtuple(name, fields, rename=True), items)

    def _sequence(self, node: Node, fresh: Any) -> Any:
        target = self._object(node, fresh)
        write(target, "items", ())
        if "maxlen" in node:
            collections.deque.__init__(target, (), node["maxlen"])
        self._merger.fill(target, "items", [self._decode(item) for item in node["items"]])
        return target

    def _dict(self, node: Node, fresh: Any) -> Any:
        target = self._object(node, fresh)
        # A key that the saving process never had is new in a later release of a library.
        known = {*node.get("removed", ()), *(key for key, _ in node["items"] if type(key) is str)}
        new = {key: target[key] for key in target if type(key) is str and key not in known}
        write(target, "items", ())
        items = {self._decode(key): self._decode(item) for key, item in node["items"]}
        self._merger.fill(target, "items", items | {k: new[k] for k in new if k not in items})
        return target

    def _object(self, node: Node, fresh: Any) -> Any:
        target = self._remember(node, self._new(node) if fresh is None else fresh)
        # Containers are emptied before their saved parts are built, so that memory holds one set.
        members = getattr(target, "__dict__", {})
        members.update(dict.fromkeys(members.keys() & node.get("attributes", ())))
        state_dict = self._decode(node.get("state_dict"))
        values = self._each(node.get("attributes", {}))
        for name in introspection.attributes(target).keys() & node.get("removed", ()):
            object.__delattr__(target, name)
        self._merger.fill(target, "attributes", values)
        if "state_dict" in node:
            self._loads.append((target, state_dict, node.get("left_out", {})))
        return target

    def _handle(self, node: Node, fresh: Any) -> Any:
        found = names.look_up(node["name"]) if fresh is None and node["is_importable"] else fresh
        if found is None:
            raise _cannot_rebuild(node["name"])
        return found

    def _function(self, node: Node, fresh: Any) -> Any:
        if "code" not in node:
            function = self._remember(node, self._handle(node, fresh))
            self._each(node.get("captured", {}))  # Its cells are filled in place.
            return function
        name, position = node["code"]
        code, scope = next(iter(names.find_code(name)[position:]), (None, {}))
        if code is None or code.co_freevars != tuple(node["captured"]):
            raise _cannot_rebuild(name)
        # The cells come first and their contents last, since those may hold the function.
        cells = [self._empty_cell(cell) for cell in node["captured"].values()]
        function = self._remember(node, types.FunctionType(code, scope, closure=tuple(cells)))
        self._each(node["captured"])
        _assign(function, self._each(node["attributes"]))
        return function

    def _empty_cell(self, node: Node) -> types.CellType:
        if node["id"] not in self.by_id:
            fresh = self._origins.at(node.get("origin"))
            self._remember(node, fresh if isinstance(fresh, types.CellType) else types.CellType())
        return self.by_id[node["id"]]

    def _cell(self, node: Node, fresh: Any) -> Any:
        cell = self._empty_cell(node)
        self._merger.fill(cell, "attributes", self._each(node["captured"]))
        return cell

    def _method(self, node: Node, fresh: Any) -> Any:
        parts = self._each(node["captured"])
        return fresh or types.MethodType(parts["__func__"], parts["__self__"])

    def _partial(self, node: Node, fresh: Any) -> Any:
        parts = self._each(node["captured"])
        return fresh or self._class(node)(parts["func"], *parts["args"], **parts["keywords"])

    def _weakref(self, node: Node, fresh: Any) -> Any:
        referent = self._decode(node["captured"]["referent"])
        return fresh or weakref.ref(set() if referent is None else referent)

    def _new(self, node: Node) -> Any:
        cls = self._class(node)
        # Not the class's own __new__, which may want arguments.
        bases = (vars(base).get("__new__") for base in cls.__mro__)
        return next(new for new in bases if isinstance(new, types.BuiltinFunctionType))(cls)

    def _class(self, node: Node) -> Any:
        if (cls := self._origins.find_class(node["type"])) is None:
            raise _cannot_rebuild(node["type"])
        return cls

    def _bytes(self, node: Node) -> bytes:
        if isinstance(node, str):
            return base64.b64decode(node)
        return self._codec.get_bytes(node["stored"])


def with_origins(node: Node) -> Iterator[Node]:
    """The nodes of a saved tree that stand for initial objects."""
    if isinstance(node, dict) and isinstance(node.get("origin"), str):
        yield node
    for part in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from with_origins(part)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = names.look_up(f"{module}:{name}")
        return super().find_class(module, name) if found is None else found


def _assign(target: Any, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        setattr(target, name, value)


def _cannot_rebuild(name: str) -> UsageError:
    return UsageError(
        f"can't resume: the checkpoint holds a {names.short(name)}, which the plug-in and its "
        "libraries no longer create. Go back to the versions that wrote it."
    )
