"""Workload files: a TOML file that names a base workload and overrides parts of it."""

import dataclasses
import math
import os
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tomli_w

from timetrial.common.errors import UsageError, unknown
from timetrial.workloads.lm.definition import BUILT_IN, DataChoice, Definition, ModelShape
from timetrial.workloads.precision import MODES

FORMAT_VERSION = 1
MAX_LAYERS = 100_000

_Rule = tuple[str, Callable[[Any], bool]]


def _number_above(low: float) -> _Rule:
    return f"a number above {low}", lambda v: type(v) in (int, float) and low < v < math.inf


def _one_of(choices: Any) -> _Rule:
    return f"one of {', '.join(choices)}", lambda v: isinstance(v, str) and v in choices


_COUNT: _Rule = ("a whole number above 0", lambda v: type(v) is int and v > 0)
_TEXT: _Rule = ("text in quotes", lambda v: isinstance(v, str) and v != "")
_TABLE: _Rule = ("a table, such as [model]", lambda v: isinstance(v, dict))
_TOP_LEVEL: dict[str, _Rule] = {
    "format_version": (f"{FORMAT_VERSION} in this release", lambda v: v == FORMAT_VERSION),
    "base": _one_of(BUILT_IN),
    "name": _TEXT,
    "target": _number_above(1),
    "budget_sec": _number_above(0),
    "eval_period_sec": _number_above(0),
    "eval_every_steps": _COUNT,
    "step_hint": _COUNT,
    "batch_size": _COUNT,
    "eval_batch_size": _COUNT,
    "num_validation_examples": _COUNT,
    "num_eval_train_examples": _COUNT,
    "reference_precision": _one_of(MODES),
    "model": _TABLE,
    "data": _TABLE,
    "calibration": _TABLE,
}
_MODEL = {field.name: _COUNT for field in dataclasses.fields(ModelShape)} | {
    "layers": (
        f"a whole number from 1 to {MAX_LAYERS:,}",
        lambda v: _COUNT[1](v) and v <= MAX_LAYERS,
    )
}
_DATA = {"dir": _TEXT, "fingerprint": _TEXT}


def read(location: str) -> Definition:
    path = Path(location).expanduser()
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"can't read the workload file {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML in UTF-8: {error}") from None
    try:
        return _from_table(table, path)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def dumps(definition: Definition, calibration: dict[str, Any], folder: Path) -> str:
    """A file for `folder` that spells out `definition` and how its figures were obtained."""
    values = dataclasses.asdict(definition)
    data_dir, folder = Path(definition.data.dir or ""), Path(os.path.abspath(folder))
    if data_dir.is_relative_to(folder):  # So that the two can be moved together.
        values["data"]["dir"] = str(data_dir.relative_to(folder))
    base = next((b for b in BUILT_IN.values() if b.data.source == definition.data.source), None)
    table = {"format_version": FORMAT_VERSION, "base": base.name if base else "sotu_lm"}
    table |= {key: values[key] for key in _TOP_LEVEL if values.get(key) is not None}
    table["data"] = {key: values["data"][key] for key in _DATA if values["data"][key]}
    return tomli_w.dumps(table | {"calibration": calibration})


def _from_table(table: dict[str, Any], path: Path) -> Definition:
    _check(table, _TOP_LEVEL, "")
    if "base" not in table:
        raise UsageError(f"`base` is missing. It must be {_TOP_LEVEL['base'][0]}.")
    if "eval_period_sec" in table and "eval_every_steps" in table:
        raise UsageError("give either `eval_period_sec` or `eval_every_steps`, not both.")
    base = BUILT_IN[table["base"]]
    model = dataclasses.replace(base.model, **_check(table.get("model", {}), _MODEL, "model."))
    _check_shape(model)
    data = _data_choice(_check(table.get("data", {}), _DATA, "data."), base.data, path)
    fields = {field.name for field in dataclasses.fields(Definition)}
    changes = {key: value for key, value in table.items() if key in fields}
    changes |= {"name": _name(table, path), "model": model, "data": data}
    # The base's target was measured for its own model, data and validation set.
    measured_on = ("model", "data", "num_validation_examples")
    if any(changes.get(key, getattr(base, key)) != getattr(base, key) for key in measured_on):
        changes.setdefault("target", None)
    return dataclasses.replace(base, **changes)


def _check(table: dict[str, Any], rules: dict[str, _Rule], prefix: str) -> dict[str, Any]:
    for key, value in table.items():
        if key not in rules:
            homes = {"the top, before any table": _TOP_LEVEL, "[model]": _MODEL, "[data]": _DATA}
            for home, keys in homes.items():
                if key in keys:
                    raise UsageError(f"unknown key {prefix + key!r}. `{key}` belongs at {home}.")
            raise UsageError(unknown("key", prefix + key, (prefix + name for name in rules)))
        expected, is_valid = rules[key]
        if not is_valid(value):
            raise UsageError(f"`{prefix}{key}` must be {expected}, not {value!r}.")
    return table


def _check_shape(model: ModelShape) -> None:
    if model.width % (2 * model.heads):
        raise UsageError(
            f"`model.width` ({model.width}) must split into `model.heads` ({model.heads}) heads "
            "of an even size, because RoPE rotates pairs."
        )
    for key in ("context", "vocab_size"):
        if getattr(model, key) < 2:
            raise UsageError(f"`model.{key}` must be at least 2.")


def _data_choice(table: dict[str, str], base: DataChoice, path: Path) -> DataChoice:
    if "dir" not in table:
        return dataclasses.replace(base, fingerprint=table.get("fingerprint", base.fingerprint))
    folder = table["dir"]
    if "://" not in folder:
        folder = os.path.abspath(path.parent / os.path.expanduser(folder))
    return DataChoice(None, None, dir=folder, fingerprint=table.get("fingerprint"))


def _name(table: dict[str, Any], path: Path) -> str:
    name = table.get("name", path.stem)
    if name in BUILT_IN:
        raise UsageError(f"{name!r} is a built-in workload. Give this one another `name`.")
    if not re.fullmatch(r"\w[\w .+-]*", name):
        raise UsageError(
            f"{name!r} can't name a folder. Set `name` to letters, digits and any of _ . + -"
        )
    return name
