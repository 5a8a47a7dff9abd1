"""The kinds of value that a plug-in's state is made of, their parts, and a hash of their data."""

import collections
import contextlib
import enum
import functools
import hashlib
import inspect
import pickle
import re
import sys
import types
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from timetrial.runners.checkpoints.codec import Codec

#: What an `id()` looks like within text.
ADDRESS = re.compile(r"(?<!\d)([1-9]\d{9,19})(?!\d)")
#: Objects from these modules belong to the process (meshes, streams, groups, locks, loggers).
_HANDLE_MODULES = (
    *("jax.", "jaxlib.", "torch._", "torch.cuda.", "torch.distributed.distributed_c10d."),
    *("torch.distributed.device_mesh.", "absl.", "logging.", "threading.", "_thread."),
    *("concurrent.futures.", "builtins.dict_keys", "builtins.dict_values", "builtins.dict_items"),
)
_NOT_HANDLES = ("jax.experimental.sparse.", "torch._C.Generator", "jax._src.core.Ref")
#: The standard library's other classes are left to pickle, as they may be shared constants.
_OPEN_MODULES = ("types", "argparse", "collections")
_KINDS: dict[str, Any] = {
    "enum": enum.Enum,
    "tuple": tuple | frozenset,
    "dict": dict,
    "sequence": list | set | collections.deque,
    "function": types.FunctionType,
    "cell": types.CellType,
    "method": types.MethodType,
    "partial": functools.partial,
    "weakref": weakref.ref,
}
_MAX_DIGEST_DEPTH = 12


def kind_of(value: Any, codec: Codec) -> str:
    if type(value) in (type(None), bool, int, float, str):
        return "plain"
    if codec.is_array(value):
        return "array"
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return "numpy" if value.dtype.kind not in "OSU" and not value.dtype.names else "pickle"
    for kind, cls in _KINDS.items():
        if issubclass(type(value), cls):  # Not isinstance, which a wrapper's __class__ can fool.
            return kind
    if has_state_dict(value):
        return "object"
    if _is_handle(value):
        return "handle"
    return "object" if _is_plain_object(value) else "pickle"


def entries(value: dict[Any, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Each key and item, after the step that a path takes to the item."""
    for position, (key, item) in enumerate(value.items()):
        yield f"[{key!r}]" if type(key) in (str, int) else f"[key {position}]", key, item


def attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", {}))
    for cls in type(value).__mro__:
        for name, slot in vars(cls).items():
            if isinstance(slot, types.MemberDescriptorType) and not name.startswith("__"):
                with contextlib.suppress(AttributeError):  # An unset slot.
                    found[name] = slot.__get__(value)
    return found


def captured(value: Any, kind: str) -> dict[str, Any]:
    """The values that a piece of code or a reference holds on to."""
    if kind == "function":
        return dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
    if kind == "partial":
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if kind == "method":
        return {"__self__": value.__self__, "__func__": value.__func__}
    if kind == "weakref":
        return {"referent": value()}
    with contextlib.suppress(ValueError):  # A variable that has no value yet.
        return {"cell_contents": value.cell_contents}
    return {}


def has_state_dict(value: Any) -> bool:
    methods = (getattr(type(value), name, None) for name in ("state_dict", "load_state_dict"))
    return all(map(callable, methods))


def _is_handle(value: Any) -> bool:
    if inspect.isbuiltin(value) or isinstance(value, type | types.ModuleType):
        return True
    if inspect.isgenerator(value):  # Until it has started, a fresh one is the same.
        return inspect.getgeneratorstate(value) == inspect.GEN_CREATED
    if callable(value) and hasattr(value, "__wrapped__"):  # As jax.jit returns.
        return True
    name = f"{type(value).__module__}.{type(value).__name__}"
    return name.startswith(_HANDLE_MODULES) and not name.startswith(_NOT_HANDLES)


def _is_plain_object(value: Any) -> bool:
    """Whether the attributes are all that there is to it."""
    if type(value) is types.SimpleNamespace:
        return True
    package = type(value).__module__.partition(".")[0]
    if package in sys.stdlib_module_names and package not in _OPEN_MODULES:
        return False
    return not any(inspect.isbuiltin(vars(cls).get("__new__")) for cls in type(value).__mro__[:-1])


def digest(value: Any, codec: Codec, own_modules: Collection[str] = ()) -> str:
    """A short hash of the data in a value, which is the same in any process.

    It tells whether something that no checkpoint holds has changed, and which of two values came
    from which. It ignores dict keys, dtypes and code, and reads only a sample of each array. It
    looks into objects that have a state_dict, or whose class is from `own_modules`.
    """
    visited = {id(part) for part in codec.known().values()}

    def leaves(value: Any, depth: int) -> Iterator[bytes]:
        kind = kind_of(value, codec)
        if kind in ("plain", "enum"):
            yield b"" if value is None else repr(value).encode()
        elif id(value) in visited or depth > _MAX_DIGEST_DEPTH:
            return
        elif kind == "array":
            yield codec.sample(value).tobytes()
        elif kind == "numpy":
            yield np.asarray(value).tobytes()
        elif kind == "pickle" and not inspect.isgenerator(value):
            with contextlib.suppress(Exception):  # An object's own __reduce__ may raise anything.
                yield pickle.dumps(value)
        else:
            visited.add(id(value))
            for part in list(_digested_parts(value, kind, own_modules)):
                yield from leaves(part, depth + 1)
            visited.remove(id(value))

    return hashlib.sha256(b"".join(leaves(value, 0))).hexdigest()[:16]


def _digested_parts(value: Any, kind: str, own_modules: Collection[str]) -> Iterable[Any]:
    if kind == "dict":
        return value.values()
    if kind in ("tuple", "sequence"):
        return sorted(value, key=repr) if isinstance(value, set | frozenset) else value
    if inspect.isgenerator(value):
        return [value.gi_frame.f_lasti, *value.gi_frame.f_locals.values()] if value.gi_frame else ()
    if kind == "cell":
        return captured(value, kind).values()
    is_code = isinstance(value, type | types.FunctionType)
    is_own = (value if is_code else type(value)).__module__ in own_modules
    if not (is_own or has_state_dict(value) or type(value) is types.SimpleNamespace):
        return ()
    members = [part for name, part in attributes(value).items() if name[:2] != "__"]
    return [*members, *(getattr(value, "__closure__", None) or ())]
