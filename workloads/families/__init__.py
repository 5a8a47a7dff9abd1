"""The built-in families. Each is a folder here with a `workload.py`, and is named nowhere else."""

import dataclasses
import functools
import importlib
from pathlib import Path
from typing import Any

from timetrial.workloads.family import Family
from timetrial.workloads.task import Task

#: Makes one of AlgoPerf's workloads.
algoperf_task = functools.partial(
    Task, reference_precision="tf32", group="algoperf", has_stated_period=True
)


def proxy_task(twin: Task, *, steps: int, **changes: Any) -> Task:
    """Makes a proxy from its family's twin. It has the length and the ten evals with which
    docs/proxies.md measured it, on any machine."""
    return dataclasses.replace(
        twin,
        group="proxy",
        step_hint=steps,
        budget_steps=steps,
        eval_every_steps=steps // 10,
        budget_sec=900,
        **changes,
    )


@functools.cache
def built_in() -> dict[str, Task]:
    """Every built-in workload, by its name."""
    folders = sorted(file.parent.name for file in Path(__file__).parent.glob("*/workload.py"))
    modules = (importlib.import_module(f"{__name__}.{name}.workload") for name in folders)
    return {task.name: task for module in modules for task in module.BUILT_IN}


def tasks_of(family: Family) -> list[Task]:
    return [task for task in built_in().values() if task.family is family]


def twin_of(family: Family) -> Task:
    """Its last workload that isn't a proxy."""
    return [task for task in tasks_of(family) if task.group != "proxy"][-1]


@functools.cache
def groups() -> dict[str, list[str]]:
    """The names that stand for several workloads, such as `algoperf`, `laptop` and `proxy`."""
    tasks = built_in().values()
    names = dict.fromkeys(task.group for task in tasks if task.group)
    return {group: [task.name for task in tasks if task.group == group] for group in names}
