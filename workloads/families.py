"""The families, and what can be told of a definition from them, with no framework."""

import dataclasses
import functools
import importlib
import importlib.machinery
import importlib.util
from collections.abc import Mapping
from typing import Any

from timetrial.common.metrics import Metric
from timetrial.workloads.definition import DataChoice, Definition, SourceFile
from timetrial.workloads.family import Task

#: Each is a package beside this file, with the modules `task`, `pytorch` and `jax`.
_FAMILIES = (
    "resnet",
    "vit",
    "unet",
    "dlrm",
    "gnn",
    "translation",
    "conformer",
    "deepspeech",
    "lm",
    "user",
)


def task_class(family: str) -> type[Task]:
    return importlib.import_module(f"{__package__}.{family}.task").Task


def task_for(definition: Definition, paths: Mapping[str, str] | None = None) -> Task:
    task = task_class(definition.family)(definition)
    task.paths = paths or {}
    return task


def model_class(family: str, framework: str, variant: str | None = None) -> Any:
    """A `variant`, such as `plain`, is a model that `bench` measures beside the family's own."""
    name = (variant and _variant_module(family, framework, variant)) or framework
    return importlib.import_module(f"{__package__}.{family}.{name}").Model


def has_variant(family: str, framework: str, variant: str) -> bool:
    """A built-in family without a plain model has its own, under `Execution.plain`."""
    if variant == "plain":
        return not task_class(family).is_users
    return _variant_module(family, framework, variant) is not None


def _variant_module(family: str, framework: str, variant: str) -> str | None:
    """In the framework's package, or beside its module. It doesn't import the framework."""
    found = importlib.util.find_spec(f"{__package__}.{family}.{framework}")
    folders = (found and found.submodule_search_locations) or []
    if importlib.machinery.PathFinder.find_spec(variant, folders):
        return f"{framework}.{variant}"
    beside = f"{framework}_{variant}"
    return beside if importlib.util.find_spec(f"{__package__}.{family}.{beside}") else None


@functools.cache
def built_in() -> dict[str, Definition]:
    return {each.name: each for family in _FAMILIES for each in task_class(family).built_in}


@functools.cache
def groups() -> dict[str, list[str]]:
    """The names that stand for several workloads: AlgoPerf's, and their twins."""
    official = [name for family in _FAMILIES for name in task_class(family).official]
    return {"algoperf": official, "laptop": [name for name in built_in() if name not in official]}


def from_record(table: Mapping[str, Any]) -> Definition:
    """Undoes `dataclasses.asdict`, of this release or an earlier one."""
    parts = {"data": DataChoice, "metric": Metric, "file": SourceFile}
    built = {key: kind(**table[key]) for key, kind in parts.items() if table.get(key)}
    definition = Definition(**{**table, **built})
    model = task_class(definition.family).model_from(table["model"])
    return dataclasses.replace(definition, model=model)


def default_for_bench(platform: str) -> Definition:
    return built_in()["sotu_lm" if platform == "cpu" else "finewebedu_lm"]
