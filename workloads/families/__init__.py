"""The built-in families. Each is a folder here with a `workload.py`, and is named nowhere else."""

import functools
import importlib
from pathlib import Path

from timetrial.workloads.family import Family
from timetrial.workloads.task import Task

#: Makes one of AlgoPerf's workloads.
algoperf_task = functools.partial(
    Task, reference_precision="tf32", group="algoperf", has_stated_period=True
)


@functools.cache
def built_in() -> dict[str, Task]:
    """Every built-in workload, by its name."""
    folders = sorted(file.parent.name for file in Path(__file__).parent.glob("*/workload.py"))
    modules = (importlib.import_module(f"{__name__}.{name}.workload") for name in folders)
    return {task.name: task for module in modules for task in module.BUILT_IN}


def tasks_of(family: Family) -> list[Task]:
    return [task for task in built_in().values() if task.family is family]


@functools.cache
def groups() -> dict[str, list[str]]:
    """The names that stand for several workloads, such as `algoperf` and `laptop`."""
    tasks = built_in().values()
    names = dict.fromkeys(task.group for task in tasks if task.group)
    return {group: [task.name for task in tasks if task.group == group] for group in names}
