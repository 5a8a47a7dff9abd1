"""Reads a suite's TOML file, checks it and expands its matrices into cases."""

import dataclasses
import hashlib
import itertools
import math
import os
import re
import reprlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from timetrial.benchmarks.suite.case import COMMANDS, RESERVED_FLAGS, Case, as_text
from timetrial.common import toml_text
from timetrial.common.errors import UsageError, unknown

FORMAT_VERSION = 1
#: What may name a folder, on a disk or in a bucket.
NAME = re.compile(r"\w[\w-]{0,59}")
_MOST_CASES = 1000
_LONGEST_ID_BYTES = 120
_DEFAULT_LIMIT_SEC = 3600


@dataclasses.dataclass(frozen=True)
class Suite:
    name: str
    #: The file's folder. Cases run in it, so the file's relative paths start there.
    folder: Path
    cases: list[Case]


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and "\0" not in value


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_scalar(value: Any) -> bool:
    return _is_text(value) or _is_number(value) or isinstance(value, bool)


def _list_of(is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda v: isinstance(v, list) and bool(v) and all(map(is_valid, v))


_Rule = tuple[str, Callable[[Any], bool]]
_TEXT: _Rule = ("text in quotes", lambda v: _is_text(v) and v != "")
_NAME: _Rule = (
    "one word of up to 60 letters, digits, _ and -, in quotes",
    lambda v: isinstance(v, str) and bool(NAME.fullmatch(v)),
)
_SECONDS: _Rule = ("a number of seconds above 0", lambda v: _is_number(v) and 0 < v < 1e12)
_COUNT: _Rule = ("a whole number above 0", lambda v: type(v) is int and v > 0)
_TABLE: _Rule = ("a table, such as { key = value }", lambda v: isinstance(v, dict))
_FLAG: _Rule = (
    "text, a number, true, false, or a list of those",
    lambda v: _is_scalar(v) or _list_of(_is_scalar)(v),
)
_TOP_LEVEL: dict[str, _Rule] = {
    "format_version": (f"{FORMAT_VERSION} in this release", lambda v: v == FORMAT_VERSION),
    "name": _NAME,
    "time_limit_sec": _SECONDS,
    "case": ("tables that each start with [[case]]", _list_of(_TABLE[1])),
}
# The rule for each value within a case's tables.
_TABLES: dict[str, _Rule] = {
    "flags": _FLAG,
    "matrix": ("a list of the flag's values, not empty", _list_of(_FLAG[1])),
    "env": ("text in quotes or a whole number", lambda v: _is_text(v) or type(v) is int),
    "at_least": ("a number", _is_number),
    "at_most": ("a number", _is_number),
}
_CASE: dict[str, _Rule] = {
    "name": _NAME,
    "command": (f"one of {', '.join(COMMANDS)}", lambda v: _is_text(v) and v.lower() in COMMANDS),
    "time_limit_sec": _SECONDS,
    **dict.fromkeys(("python", "trial", "trial_dir"), _TEXT),
    **dict.fromkeys(("gpus", "tpus", "torchrun"), _COUNT),
    **dict.fromkeys(_TABLES, _TABLE),
}


def read(location: str) -> Suite:
    if "://" in location:
        raise UsageError(f"a suite file must be local, since its cases run beside it: {location}")
    path = Path(os.path.abspath(os.path.expanduser(location)))
    table, _ = toml_text.read(path, "suite file")
    try:
        return _suite(table, path)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _suite(table: dict[str, Any], path: Path) -> Suite:
    _check(table, _TOP_LEVEL)
    if "case" not in table:
        raise UsageError("there is no [[case]].")
    cases: dict[str, Case] = {}
    for number, entry in enumerate(table["case"], 1):
        limit = {"time_limit_sec": table.get("time_limit_sec", _DEFAULT_LIMIT_SEC)}
        try:
            for case in _expand(limit | entry, list(cases.values())):
                # Some disks don't tell letter case apart.
                if cases.setdefault(case.id.lower(), case) is not case:
                    raise UsageError(f"two cases would both be called {case.id}.")
                case.check_flags(path.parent)
        except UsageError as error:
            label = f" ({entry['name']})" if _NAME[1](entry.get("name")) else ""
            raise UsageError(f"case {number}{label}: {error}") from None
    return Suite(table.get("name", _slug(path.stem) or "suite"), path.parent, list(cases.values()))


def _expand(entry: dict[str, Any], earlier: list[Case]) -> Iterator[Case]:
    _check_case(entry)
    if any(case.name == entry["name"] for case in earlier):
        raise UsageError("an earlier case has this name.")
    matrix, flags = entry.pop("matrix", {}), entry.pop("flags", {})
    entry["command"] = entry["command"].lower()
    entry["env"] = {name: str(value) for name, value in entry.get("env", {}).items()}
    trials = _trials(entry.pop("trial", None), earlier)
    if len(earlier) + len(trials) * math.prod(map(len, matrix.values())) > _MOST_CASES:
        raise UsageError(f"with this matrix the suite has over {_MOST_CASES:,} cases, the limit.")
    for trial, values in itertools.product(trials, itertools.product(*matrix.values())):
        own = dict(zip(matrix, values, strict=True))
        point = {key: as_text(v) if isinstance(v, list) else v for key, v in own.items()}
        case_id = _id(entry["name"] + (trial.id.removeprefix(trial.name) if trial else ""), point)
        point |= {f"trial_{key}": value for key, value in trial.point.items()} if trial else {}
        yield Case(case_id, flags=flags | own, point=point, trial=trial and trial.id, **entry)


def _check_case(entry: dict[str, Any]) -> None:
    _check(entry, _CASE)
    for key in ("name", "command"):
        if key not in entry:
            raise UsageError(f"`{key}` is missing. It must be {_CASE[key][0]}.")
    for key, rule in _TABLES.items():
        for name, value in entry.get(key, {}).items():
            if not re.fullmatch(r"\w+", name, re.ASCII):
                raise UsageError(f"a key of `{key}` has only letters, digits and _, not {name!r}.")
            _check_value(f"{key}.{name}", value, rule)
    command = entry["command"].lower()
    flags, matrix = entry.get("flags", {}), entry.get("matrix", {})
    for name in (*flags, *matrix):
        if name in RESERVED_FLAGS:
            raise UsageError(f"a case can't set --{name}. Its files go under the suite's output.")
        if name in flags and name in matrix:
            raise UsageError(f"{name} is in both `flags` and `matrix`.")
    if len(entry.keys() & {"trial", "trial_dir"}) != (command == "infer"):
        raise UsageError(
            "an infer case, and no other, has either `trial`, the name of an earlier run case, or "
            "`trial_dir`, a folder."
        )
    frameworks = {as_text(v).lower() for v in matrix.get("framework", [flags.get("framework")])}
    if "torchrun" in entry and (command, frameworks) != ("run", {"pytorch"}):
        raise UsageError("`torchrun` is for run cases in PyTorch.")
    if "gpus" in entry and "tpus" in entry:
        raise UsageError("give either `gpus` or `tpus`, not both.")


def _check(table: dict[str, Any], rules: dict[str, _Rule]) -> None:
    for key, value in table.items():
        if key not in rules:
            raise UsageError(unknown("key", key, rules))
        _check_value(key, value, rules[key])


def _check_value(key: str, value: Any, rule: _Rule) -> None:
    if not rule[1](value):
        raise UsageError(f"`{key}` must be {rule[0]}, not {reprlib.repr(value)}.")


def _trials(name: str | None, earlier: list[Case]) -> Sequence[Case | None]:
    if name is None:
        return [None]
    trials = [case for case in earlier if case.name == name and case.command == "run"]
    if not trials:
        raise UsageError(f"`trial` must name an earlier run case, and {name!r} is none.")
    return trials


def _id(name: str, point: dict[str, Any]) -> str:
    """Such as train_jax_bf16_batch_size-32_noremat."""
    parts = [name]
    for key, value in point.items():
        if isinstance(value, bool):
            parts.append(key if value else f"no{key}")
        else:
            parts.append(_slug(value if isinstance(value, str) else f"{key}-{value}"))
    whole = "_".join(parts).encode()
    if len(whole) <= _LONGEST_ID_BYTES:
        return whole.decode()
    start = whole[: _LONGEST_ID_BYTES - 9].decode(errors="ignore")  # The cut may split a letter.
    return f"{start}-{hashlib.sha256(whole).hexdigest()[:8]}"


def _slug(text: str) -> str:
    return re.sub(r"\W+", "-", text).strip("-")
