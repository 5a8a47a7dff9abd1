"""A short stand-in for the data in a value, which is the same in any process.

It tells whether something that no checkpoint holds has changed, and which of two values came from
which. It ignores dict keys and dtypes, reads only a sample of each array, and passes over code.
"""

import contextlib
import hashlib
import inspect
import pickle
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from timetrial.runners.checkpoints import anatomy
from timetrial.runners.checkpoints.codec import Codec

_DEEPEST = 12


def of(value: Any, codec: Codec, own_modules: Collection[str] = ()) -> str:
    """It looks into objects that have a state_dict, or whose class is from `own_modules`."""
    visited = {id(part) for part in codec.known().values()}

    def leaves(value: Any, depth: int) -> Iterator[bytes]:
        kind = anatomy.kind_of(value, codec)
        if kind in ("plain", "enum"):
            yield b"" if value is None else repr(value).encode()
        elif id(value) in visited or depth > _DEEPEST:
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
            for part in list(_parts(value, kind, own_modules)):
                yield from leaves(part, depth + 1)
            visited.remove(id(value))

    return hashlib.sha256(b"".join(leaves(value, 0))).hexdigest()[:16]


def _parts(value: Any, kind: str, own_modules: Collection[str]) -> Iterable[Any]:
    if kind == "dict":
        return value.values()
    if kind in ("tuple", "sequence"):
        return sorted(value, key=repr) if isinstance(value, set | frozenset) else value
    if inspect.isgenerator(value):
        return [value.gi_frame.f_lasti, *value.gi_frame.f_locals.values()] if value.gi_frame else ()
    if kind == "cell":
        return anatomy.captured(value, kind).values()
    is_code = isinstance(value, type | types.FunctionType)
    is_own = (value if is_code else type(value)).__module__ in own_modules
    if not (is_own or anatomy.has_state_dict(value) or type(value) is types.SimpleNamespace):
        return ()
    members = [part for name, part in anatomy.attributes(value).items() if name[:2] != "__"]
    return [*members, *(getattr(value, "__closure__", None) or ())]
