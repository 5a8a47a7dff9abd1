"""JSON that means one thing to any parser: no NaN, no infinity, and no key twice."""

import hashlib
import json
import math
from typing import Any


class RepeatedKey(ValueError):
    pass


def dumps(value: Any, indent: int | None = 2) -> str:
    """A NaN or an infinity is written as null."""
    return json.dumps(_finite(value), indent=indent, allow_nan=False) + "\n"


def digest(value: Any) -> str:
    """Ten hex digits. It takes 1 and 1.0 for one value, as a resume does."""
    plain = json.loads(json.dumps(value), parse_int=float)
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:10]


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`. By default the last of two equal keys would win in silence."""
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise RepeatedKey(f"the key {key!r} is given twice")
        table[key] = value
    return table


def _finite(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value
