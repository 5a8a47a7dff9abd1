"""The values that each setting of a workload file may have, in TOML or in Python."""

import dataclasses
import json
import math
import numbers
import re
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, TypeVar, get_type_hints

from timetrial.common.errors import UsageError, unknown
from timetrial.workloads.precision import EVAL_MODES

#: What a value must be, in words and as a test.
Rule = tuple[str, Callable[[Any], bool]]


def _is_number(value: Any, kind: type = numbers.Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and abs(value) < math.inf  # type: ignore[arg-type]


def _fits_json(value: Any) -> bool:
    try:
        return bool(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return False


def number_above(low: float) -> Rule:
    return f"a number above {low}", lambda v: _is_number(v) and v > low


def one_of(choices: Collection[str]) -> Rule:
    return f"one of {', '.join(choices)}", lambda v: isinstance(v, str) and v in choices


COUNT: Rule = ("a whole number above 0", lambda v: _is_number(v, numbers.Integral) and v > 0)
TEXT: Rule = ("text in quotes", lambda v: isinstance(v, str) and v != "")
JSON_VALUE: Rule = ("a value that JSON can hold", _fits_json)
COLUMNS: Rule = (
    "a column's name in quotes, or a list of such names",
    lambda v: all(map(TEXT[1], v)) if isinstance(v, list) else TEXT[1](v),
)
OF_ANY_WORKLOAD: dict[str, Rule] = {
    "name": TEXT,
    "target": ("a finite number", _is_number),
    "budget_sec": number_above(0),
    "budget_steps": COUNT,
    "budget_tokens": COUNT,
    "eval_period_sec": number_above(0),
    "eval_every_steps": COUNT,
    "step_hint": COUNT,
    "batch_size": COUNT,
    "eval_batch_size": COUNT,
    "num_validation_examples": COUNT,
    "num_eval_train_examples": COUNT,
    "reference_precision": one_of(EVAL_MODES),
}


def whole(low: int, high: int) -> Rule:
    return f"a whole number from {low} to {high:,}", lambda v: type(v) is int and low <= v <= high


def _several(low: int, high: int) -> Rule:
    is_whole = whole(low, high)[1]
    return (
        f"a list of 1 to 16 whole numbers from {low} to {high:,}",
        lambda v: isinstance(v, list) and 0 < len(v) <= 16 and all(map(is_whole, v)),
    )


MAX_DEPTH, MAX_SIZE = 1000, 2**24
# The types of a config's fields. Each carries the rule for its key under [model].
Size = Annotated[int, whole(1, MAX_SIZE)]
SizeOrZero = Annotated[int, whole(0, MAX_SIZE)]
Sizes = Annotated[tuple[int, ...], _several(1, MAX_SIZE)]
Depth = Annotated[int, whole(1, MAX_DEPTH)]
DepthOrZero = Annotated[int, whole(0, MAX_DEPTH)]
Depths = Annotated[tuple[int, ...], _several(1, MAX_DEPTH)]
Rate = Annotated[
    float, ("a number from 0 up to 1", lambda v: type(v) in (int, float) and 0 <= v < 1)
]
Flag = Annotated[bool, ("true or false", lambda v: isinstance(v, bool))]

_ConfigT = TypeVar("_ConfigT")


def rules_of(config: type) -> dict[str, Rule]:
    """Empty for `dict`, which is the config of a user's model."""
    fields = get_type_hints(config, include_extras=True)
    return {name: kind.__metadata__[0] for name, kind in fields.items()}


def make_config(config: type[_ConfigT], values: Mapping[str, Any]) -> _ConfigT:
    if dataclasses.is_dataclass(config):  # It is frozen, and so holds no list.
        values = {key: tuple(v) if isinstance(v, list) else v for key, v in values.items()}
    return config(**values)


def check_multiple(key: str, value: int, factor: int, name: str | None = None) -> None:
    """For a config's own checks. `name` is the factor's key, if it has one."""
    if value % factor:
        of = f"`model.{name}`" if name else factor
        raise UsageError(f"`model.{key}` ({value}) must be a multiple of {of}.")


def check(table: Mapping[str, Any], rules: Mapping[str, Rule], prefix: str = "") -> None:
    for key, value in table.items():
        if key not in rules:
            raise UsageError(unknown("key", prefix + key, (prefix + name for name in rules)))
        expected, is_valid = rules[key]
        if not is_valid(value):
            raise UsageError(f"`{prefix}{key}` must be {expected}, not {value!r}.")
    for first, second in (
        ("eval_period_sec", "eval_every_steps"),
        ("budget_steps", "budget_tokens"),
    ):
        if first in table and second in table:
            raise UsageError(f"give either `{first}` or `{second}`, not both.")


def check_name(name: str, built_in: Collection[str]) -> str:
    if name in built_in:
        raise UsageError(f"{name!r} is a built-in workload. Give this one another `name`.")
    if not re.fullmatch(r"\w[\w .+-]*", name):
        raise UsageError(
            f"{name!r} can't name a folder. Set `name` to letters, digits and any of _ . + -"
        )
    return name
