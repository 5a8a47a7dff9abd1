"""Workload files in TOML, which name a base workload and override parts of it."""

import dataclasses
import os
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from timetrial.common.errors import UsageError
from timetrial.common.metrics import PERPLEXITY
from timetrial.workloads import families, settings
from timetrial.workloads.task import DataChoice, Task

FORMAT_VERSION = 1

_TABLE: settings.Rule = ("a table, such as [model]", lambda v: isinstance(v, dict))
_DATA = {"dir": settings.TEXT, "fingerprint": settings.TEXT}
_SIZES = ("num_train_examples", "num_validation_examples", "num_eval_train_examples")

_Finder = Callable[[str], Task]


def read(location: str, find_base: _Finder) -> Task:
    path = Path(location).expanduser()
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"can't read the workload file {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML in UTF-8: {error}") from None
    try:
        return _from_table(table, path, find_base)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def dumps(task: Task, calibration: dict[str, Any], folder: Path) -> str:
    """A file for `folder` that spells out `task` and how its figures were obtained."""
    import tomli_w  # Only here, so that `bench` and `gpu-check` start on an image without it.

    values = task.record()
    values["data"]["dir"] = task.data.dir and _nearby(task.data.dir, folder)
    values["data"] = {key: values["data"][key] for key in _DATA if values["data"][key]}
    values["data"] |= task.data.columns or {}
    values |= {"format_version": FORMAT_VERSION, "calibration": calibration}
    if task.eval_every_steps:
        del values["eval_period_sec"]
    if task.file:
        values["base"] = _nearby(task.file.path, folder)
        values["calibration"] = calibration | {"base_sha256": task.file.sha256}
    else:
        kin = families.tasks_of(task.family)
        same_data = (each for each in kin if each.data.source == task.data.source)
        values["base"] = next(same_data, families.twin_of(task.family)).name
    return tomli_w.dumps({key: values[key] for key in _top_level() if values[key] is not None})


def _top_level() -> dict[str, settings.Rule]:
    names, is_built_in = settings.one_of(sorted(families.built_in()))
    return {
        "format_version": (f"{FORMAT_VERSION} in this release", lambda v: v == FORMAT_VERSION),
        "base": (f"{names}, or a .py file", lambda v: is_built_in(v) or _is_python(v)),
        **settings.OF_ANY_WORKLOAD,
        **dict.fromkeys(("model", "data", "calibration"), _TABLE),
    }


def _from_table(table: dict[str, Any], path: Path, find_base: _Finder) -> Task:
    top, name = _top_level(), table.get("base")
    if not top["base"][1](name):
        settings.check(table, top)
        raise UsageError(f"`base` is missing. It must be {top['base'][0]}.")
    base = find_base(_beside(path, table["base"]) if _is_python(name) else table["base"])
    family, model_rules = base.family, settings.rules_of(base.family.config)
    if base.metric == PERPLEXITY:  # Below 1 it would be a loss that was taken for a perplexity.
        top["target"] = settings.number_above(1)
    data = _DATA | dict(family.data_columns)
    homes = {"the top, before any table": top, "[model]": model_rules, "[data]": data}
    _check(table, top, "", homes)
    given = table.get("model", {})
    any_value = dict.fromkeys(given, settings.JSON_VALUE)
    _check(given, model_rules or any_value, "model.", homes)
    _check(table.get("data", {}), data, "data.", homes)

    changes = {key: table[key] for key in settings.OF_ANY_WORKLOAD if key in table}
    # Not other families' names, or a new family could make a user's file unreadable.
    taken = [each.name for each in families.tasks_of(family)] or families.built_in()
    changes["name"] = settings.check_name(table.get("name", path.stem), taken)
    changes["config"] = base.with_config(**given).config
    changes["data"] = _data_choice(table.get("data", {}), base.data, path)
    if family.sizes_follow_data and "dir" in table.get("data", {}):
        changes = dict.fromkeys(_SIZES) | changes
    if "eval_period_sec" in table:
        changes["eval_every_steps"] = None
        changes["has_stated_period"] = "eval_period_rule" not in table.get("calibration", {})
    calibrated = table.get("calibration", {}).get("base_sha256")
    if base.file and calibrated not in (None, base.file.sha256):
        changes["file"] = dataclasses.replace(base.file, calibrated_sha256=str(calibrated))
    # The base's target was measured for its own model, data and validation set.
    measured_on = ["config", "data", "num_validation_examples"]
    if any(b"_objective" in text for text in base.sources().values()):
        measured_on.append("eval_batch_size")
    if any(changes.get(key, getattr(base, key)) != getattr(base, key) for key in measured_on):
        changes.setdefault("target", None)
    if None not in family.data and "dir" in table.get("data", {}):
        raise UsageError(f"{base.name} can't train on other data. Take `data.dir` out.")
    budget = map(table.get, ("budget_steps", "budget_tokens", "step_hint"))
    return dataclasses.replace(base, **changes, group=None).with_budget(*budget)


def _check(
    table: dict[str, Any], rules: Mapping[str, settings.Rule], prefix: str, homes: dict[str, Any]
) -> None:
    for key in (key for key in table if key not in rules):
        for home in (home for home, keys in homes.items() if key in keys):
            raise UsageError(f"unknown key {prefix + key!r}. `{key}` belongs at {home}.")
    settings.check(table, rules, prefix)


def _data_choice(table: dict[str, Any], base: DataChoice, path: Path) -> DataChoice:
    columns = {key: table[key] for key in sorted(table) if key not in _DATA}
    if "dir" not in table:
        for key in columns:
            raise UsageError(
                f"`data.{key}` is for your own tables. Name their folder in `data.dir`."
            )
        return dataclasses.replace(base, fingerprint=table.get("fingerprint", base.fingerprint))
    folder = table["dir"] if "://" in table["dir"] else _beside(path, table["dir"])
    return DataChoice(dir=folder, fingerprint=table.get("fingerprint"), columns=columns or None)


def _is_python(base: Any) -> bool:
    return isinstance(base, str) and base.lower().endswith(".py")


def _beside(file: Path, name: str) -> str:
    return os.path.abspath(file.parent / os.path.expanduser(name))


def _nearby(path: str, folder: Path) -> str:
    """Relative if it is inside the folder, so that the two can be moved together."""
    inside = Path(path).is_relative_to(os.path.abspath(folder))
    return os.path.relpath(path, folder) if inside else path
