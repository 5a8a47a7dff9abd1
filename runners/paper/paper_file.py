"""Reads a paper's TOML file, and checks all that needs no framework."""

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from timetrial.common import toml_text
from timetrial.common.errors import UsageError, unknown
from timetrial.runners.paper import search
from timetrial.runners.plugins import plugin_source
from timetrial.runners.sweeps import search_space
from timetrial.runners.sweeps.request import MAX_TRIALS
from timetrial.runners.sweeps.search_space import Point
from timetrial.scoring.paper_report.inputs import BUDGETS
from timetrial.scoring.verdicts.measures import CHOICES
from timetrial.workloads import families, registry, settings
from timetrial.workloads.execution import ATTENTIONS, FRAMEWORKS, OPTIMIZER_FORMATS, SHARDINGS
from timetrial.workloads.precision import EVAL_MODES, MODES
from timetrial.workloads.settings import COUNT, TEXT, Rule, one_of
from timetrial.workloads.task import Task

FORMAT_VERSION = 1
_SWITCH: Rule = ("true or false", lambda v: isinstance(v, bool))
#: The keys of [set] and [vary] that are flags of `timetrial run`.
RUN_KEYS: dict[str, Rule] = {
    **{key: one_of(choices) for key, choices in OPTIMIZER_FORMATS.items()},
    "precision": one_of(MODES),
    "eval_precision": one_of(EVAL_MODES),
    **dict.fromkeys(("batch_size", "micro_batch_size"), COUNT),
    **dict.fromkeys(("torch_compile", "remat", "deterministic"), _SWITCH),
    "attention": one_of(ATTENTIONS),
    "sharding": one_of(SHARDINGS),
}

_LABELS = {
    "adamw": "AdamW",
    "nadamw": "NAdamW",
    "muon": "Muon",
    "schedule_free_adamw": "Schedule-Free AdamW",
    "soap": "SOAP",
    "shampoo": "Shampoo",
    "ademamix": "AdEMAMix",
    "lion": "Lion",
}
_TABLE: Rule = ("a table", lambda v: isinstance(v, dict))
_TOP: dict[str, Rule] = {
    "format_version": (f"{FORMAT_VERSION} in this release", lambda v: v == FORMAT_VERSION),
    **dict.fromkeys(("title", "baseline"), TEXT),
    "framework": one_of(FRAMEWORKS),
    "workloads": (
        'a list of names or files, such as ["sotu_lm"]',
        lambda v: isinstance(v, list) and bool(v) and all(map(TEXT[1], v)),
    ),
    "baseline_budgets": ("a list of budgets, such as [1600]", lambda v: isinstance(v, list)),
    "metric": one_of(CHOICES),
    "seeds": COUNT,
    "rng_seed": ("a whole number", lambda v: type(v) is int),
    **dict.fromkeys(("set", "vary", "tuning", "optimizers", "slurm"), _TABLE),
}
_TUNING = {"trials": COUNT, "method": one_of(search.METHODS)}
_SLURM: dict[str, Rule] = {
    **dict.fromkeys(("partition", "account", "image", "options", "log_dir"), TEXT),
    **dict.fromkeys(("nodes", "gpus", "cpus", "ranks", "max_jobs"), COUNT),
    "time": ('minutes, or text such as "4:00:00"', lambda v: COUNT[1](v) or TEXT[1](v)),
    "exclusive": _SWITCH,
    "setup": ("a list of shell lines", lambda v: isinstance(v, list) and all(map(TEXT[1], v))),
}
_OPTIMIZER = {"path": TEXT, "label": TEXT, "set": _TABLE, "tune": _TABLE}
_SETTING_KEYS = {
    **{key: rule for key, rule in settings.OF_ANY_WORKLOAD.items() if key != "name"},
    "tokens_per_parameter": settings.number_above(0),
    **RUN_KEYS,
}


@dataclasses.dataclass(frozen=True)
class Optimizer:
    name: str
    label: str
    #: A baseline's name, or an absolute path.
    path: str
    fixed: Point
    axes: search.Axes

    @property
    def has_batch_size(self) -> bool:
        return "batch_size" in self.fixed | self.axes


@dataclasses.dataclass(frozen=True)
class Setting:
    """One workload under one combination of [vary]. `values` has those of [set] too."""

    #: A built-in name, or an absolute path.
    workload: str
    varied: dict[str, Any]
    values: dict[str, Any]
    #: Without any budget that `values` give.
    task: Task
    #: Its budget is one of `baseline_budgets`, so only the baseline runs.
    is_for_fit: bool

    @property
    def is_built_in(self) -> bool:
        own = families.built_in().get(self.task.name)
        return own is not None and own == dataclasses.replace(
            self.task, eval_every_steps=own.eval_every_steps, eval_period_sec=own.eval_period_sec
        )

    @property
    def has_budget(self) -> bool:
        return bool(
            self.values.keys() & BUDGETS or self.task.budget_steps or self.task.budget_tokens
        )


@dataclasses.dataclass(frozen=True)
class Paper:
    path: Path
    text: str
    title: str
    framework: str | None
    #: One of `score`'s measures. Tuning and comparisons both use it.
    metric: str
    seeds: int
    rng_seed: int
    method: str
    trials: int
    #: The baseline comes first.
    optimizers: list[Optimizer]
    settings: list[Setting]
    #: The table [slurm], as the flags that it stands for.
    slurm: dict[str, Any]


def read(location: str | os.PathLike[str]) -> Paper:
    path = Path(os.path.abspath(os.path.expanduser(location)))
    table, text = toml_text.read(path, "paper's file")
    try:
        return _paper(table, path, text)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _paper(table: dict[str, Any], path: Path, text: str) -> Paper:
    settings.check(table, _TOP)
    for key in (key for key in ("workloads", "optimizers") if not table.get(key)):
        raise UsageError(f"`{key}` is missing. docs/comparison.md has an example.")
    settings.check(table.get("tuning", {}), _TUNING, "tuning.")
    tuning = {"method": "descent", "trials": 24} | table.get("tuning", {})
    settings.check(table["optimizers"], dict.fromkeys(table["optimizers"], _TABLE), "optimizers.")
    optimizers = [
        _optimizer(name, own, path.parent, tuning) for name, own in table["optimizers"].items()
    ]
    if len({each.label for each in optimizers}) < len(optimizers):
        raise UsageError("two optimizers have the same `label`.")
    baseline = table.get("baseline", optimizers[0].name)
    if baseline not in table["optimizers"]:
        raise UsageError(unknown("baseline", baseline, table["optimizers"]))
    seeds = table.get("seeds", 6)
    most = MAX_TRIALS // (len(optimizers) * (tuning["trials"] + seeds))
    found = list(itertools.islice(_settings(table, path.parent), most + 1))
    if len(found) > most:
        raise UsageError(f"it could take over {MAX_TRIALS:,} trials, which is the limit.")
    metric = table.get("metric", "loss" if all(each.has_budget for each in found) else "seconds")
    if metric != "loss" and table.get("baseline_budgets"):
        raise UsageError(f"`baseline_budgets` serve a fit to losses, but `metric` is {metric}.")
    for setting in found:
        _check_setting(setting, metric, optimizers)
    return Paper(
        path=path,
        text=text,
        title=table.get("title", path.stem),
        framework=table.get("framework"),
        metric=metric,
        seeds=seeds,
        rng_seed=table.get("rng_seed", 0),
        optimizers=sorted(optimizers, key=lambda each: each.name != baseline),
        settings=found,
        slurm=_slurm(table.get("slurm", {}), path.parent),
        **tuning,
    )


def _slurm(table: dict[str, Any], home: Path) -> dict[str, Any]:
    settings.check(table, _SLURM, "slurm.")
    beside = functools.partial(_beside, home)
    forms: dict[str, Any] = {"time": str, "setup": "\n".join, "image": beside, "log_dir": beside}
    return {f"slurm_{key}": forms[key](v) if key in forms else v for key, v in table.items()}


def _optimizer(name: str, table: dict[str, Any], home: Path, tuning: dict[str, Any]) -> Optimizer:
    where = f"optimizers.{name}"
    settings.check(table, _OPTIMIZER, f"{where}.")
    path, baselines = table.get("path", name), plugin_source.baseline_names()
    if "path" not in table and name not in baselines:
        raise UsageError(f"[{where}] needs a `path`, as it is none of {', '.join(baselines)}.")
    fixed, axes = table.get("set", {}), dict(table.get("tune", {}))
    for key in fixed.keys() & axes.keys():
        raise UsageError(f"{key!r} is in both `set` and `tune` of [{where}]. Keep one.")
    try:
        search_space.checked([fixed])
        for key, axis in axes.items():
            is_range = isinstance(axis, dict)
            if not (isinstance(axis, list) or (is_range and tuning["method"] == "halton")):
                raise UsageError(
                    f"`tune.{key}` must be a list of values. A range needs `tuning.method` halton."
                )
            space = search_space.checked({key: axis if is_range else {"feasible_points": axis}})
            spec = (space.dimensions or {}).get(key, {})
            if is_range and "min" not in spec:
                raise UsageError(f"the range `tune.{key}` needs min, max and scaling.")
            axes[key] = spec if is_range else axis
    except UsageError as error:
        raise UsageError(f"[{where}]: {error}") from None
    if (
        tuning["method"] == "grid"
        and (size := math.prod(map(len, axes.values()))) > tuning["trials"]
    ):
        raise UsageError(
            f"the grid of [{where}] has {size:,} points, and `tuning.trials` is {tuning['trials']}."
        )
    path = path if path in baselines else _beside(home, path)
    return Optimizer(name, table.get("label", _LABELS.get(name, name)), path, fixed, axes)


def _settings(table: dict[str, Any], home: Path) -> Iterator[Setting]:
    fixed, axes = _flat(table.get("set", {})), _flat(table.get("vary", {}))
    for key, values in axes.items():
        if not (isinstance(values, list) and values):
            raise UsageError(f"`vary.{key}` must be a list of values. One value goes in [set].")
        if any(value in values[:place] for place, value in enumerate(values)):
            raise UsageError(f"`vary.{key}` must list each of its values once.")
    budget, extra = next((key for key in BUDGETS if key in axes), ""), table.get("baseline_budgets")
    if extra:
        if not budget:
            raise UsageError(f"`baseline_budgets` needs one of {', '.join(BUDGETS)} in [vary].")
        settings.check(
            {"baseline_budgets": extra}, {"baseline_budgets": _more(budget, axes[budget])}
        )
        axes[budget] = [*axes[budget], *extra]
    groups, names = families.groups(), set[str]()
    for name in (name for item in table["workloads"] for name in groups.get(item, [item])):
        name = _beside(home, name) if name.lower().endswith((".py", ".toml")) else name
        base = registry.find_task(name)
        if base.name in names:
            raise UsageError(f"two of the workloads are named {base.name}.")
        names.add(base.name)
        for row in itertools.product(*axes.values()):
            varied = _flat(dict(zip(axes, row, strict=True)))
            for key in varied.keys() & fixed.keys():
                raise UsageError(f"{key!r} is in both [set] and [vary]. Keep one.")
            task = _changed(base, fixed | varied)
            # Stating a default must find the trials that ran without it.
            defaults = [(key, "fp32") for key in OPTIMIZER_FORMATS]
            values = dict(item for item in (fixed | varied).items() if item not in defaults)
            yield Setting(name, varied, values, task, varied.get(budget) in (extra or ()))


def _more(key: str, given: list[Any]) -> Rule:
    words, is_valid = _SETTING_KEYS[key]
    return (
        f"a list of values that `vary.{key}` lacks, each {words} and given once",
        lambda v: all(is_valid(each) and [*given, *v].count(each) == 1 for each in v),
    )


def _flat(table: Mapping[str, Any]) -> dict[str, Any]:
    """`model.width = ...` means the same with and without quotes around the key."""
    flat = {}
    for key, value in table.items():
        is_nested = key == "model" and isinstance(value, dict)
        for name, item in value.items() if is_nested else [(key, value)]:
            if (name := f"model.{name}" if is_nested else name) in flat:
                raise UsageError(f"{name!r} is given twice.")
            flat[name] = item
    return flat


def _changed(base: Task, values: Mapping[str, Any]) -> Task:
    model = {key[6:]: value for key, value in values.items() if key.startswith("model.")}
    # A user's model takes any keywords, and is the judge of them.
    known = settings.rules_of(base.family.config) or dict.fromkeys(model, settings.JSON_VALUE)
    try:
        settings.check(values, _SETTING_KEYS | {f"model.{key}": known[key] for key in known})
        task = base.with_config(**model)
    except UsageError as error:
        raise UsageError(f"for {base.name}, {error}") from None
    if len(given := values.keys() & BUDGETS) > 1:
        raise UsageError(f"give only one of {', '.join(sorted(given))}.")
    own = settings.OF_ANY_WORKLOAD.keys() - {*BUDGETS, *RUN_KEYS}
    changes = {key: value for key, value in values.items() if key in own}
    if "eval_period_sec" in changes:
        changes |= {"eval_every_steps": None, "has_stated_period": True}
    task = dataclasses.replace(task, **changes)
    # The workload's target was measured for its own model and validation set.
    is_alike = (task.config, task.num_validation_examples) == (
        base.config,
        base.num_validation_examples,
    )
    return task if is_alike or "target" in changes else dataclasses.replace(task, target=None)


def _check_setting(setting: Setting, metric: str, optimizers: list[Optimizer]) -> None:
    name = setting.task.name
    if metric == "loss" and not setting.has_budget:
        raise UsageError(f"to compare losses, {name} needs one of {', '.join(BUDGETS)}.")
    if metric != "loss" and setting.task.target is None:
        raise UsageError(
            f"{name} has no target for this model, so there are no {metric} to compare. Give a "
            "`target`, or compare losses at a `budget_steps`, in [set] or [vary]."
        )
    for optimizer in (each for each in optimizers if each.has_batch_size):
        if "batch_size" in setting.values:
            raise UsageError(
                f"batch_size is both a setting and a hyperparameter of {optimizer.name}."
            )
        in_steps = not setting.values.keys() & BUDGETS[1:] and (
            "budget_steps" in setting.values or not setting.task.budget_tokens
        )
        if metric == "steps" or (metric == "loss" and in_steps):
            raise UsageError(
                f"{optimizer.name} has its own batch_size, so its steps would see other amounts of "
                "data. Use `budget_tokens`, or compare tokens or seconds."
            )


def _beside(home: Path, name: str) -> str:
    return os.path.abspath(home / os.path.expanduser(name))
