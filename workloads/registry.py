"""Finds a workload by name or file, and builds it for a framework."""

import dataclasses

from timetrial.common.errors import UsageError, check_installed, unknown
from timetrial.datasets.examples import Data
from timetrial.workloads import families, spec, toml_files
from timetrial.workloads.adapter import Adapter
from timetrial.workloads.execution import FRAMEWORKS, Execution
from timetrial.workloads.task import Task
from timetrial.workloads.user import definitions

__all__ = ["get_workload", "workload_names"]


def workload_names() -> list[str]:
    """The names of the built-in workloads."""
    return sorted(families.built_in())


def get_workload(
    name: str, framework: str, precision: str | None = None, *, data_dir: str = "~/data"
) -> spec.Workload:
    """Builds a workload outside a trial, for instance to test an optimizer.

    Like a trial, it sets the framework's process-wide matmul precision to match.

    Args:
        name: a built-in name, or the path of a workload file.
        framework: `pytorch` or `jax`.
        precision: one of `precision.MODES`. The default is the workload's reference precision.
        data_dir: for the `data` function of a .py file. Other workloads need no data.
    """
    task = find_task(name)
    return build(task, framework, Execution(precision), shaping_data(task, data_dir))


def find_task(name: str) -> Task:
    if name.lower().endswith(".toml"):
        return toml_files.read(name, _named)
    return _named(name)


def shaping_data(task: Task, data_dir: str) -> Data | None:
    """The data, if the model can't be built without it."""
    return None if task.family.synthetic else task.open(task.locate(data_dir))


def check_framework(framework: str) -> None:
    if framework not in FRAMEWORKS:
        raise UsageError(unknown("framework", framework, FRAMEWORKS))
    for module in ("torch",) if framework == "pytorch" else ("jax", "flax", "optax"):
        check_installed(module, extra=framework)


def build(
    task: Task,
    framework: str,
    execution: Execution,
    data: Data | None = None,
    variant: str | None = None,
) -> Adapter:
    check_framework(framework)
    if not task.family.has_module(framework):
        raise UsageError(f"{task.name} has no model for --framework={framework}.")
    arguments = (task, dataclasses.replace(execution, plain=variant == "plain"), data, variant)
    if framework == "jax":
        from timetrial.workloads.jax.adapter import JaxWorkload

        workload: Adapter = JaxWorkload(*arguments)
    else:
        from timetrial.workloads.pytorch.adapter import PyTorchWorkload

        workload = PyTorchWorkload(*arguments)
    workload.set_matmul_precision(workload.precision)
    return workload


def _named(name: str) -> Task:
    if name.lower().endswith(".py"):
        return definitions.read(name)
    if name in families.groups():
        members = ", ".join(families.groups()[name])
        raise UsageError(f"only `run` and `prepare` take the group {name}. Name one of: {members}.")
    if name not in (known := families.built_in()):
        raise UsageError(
            f"{unknown('workload', name, known)} A workload file ends in .py or .toml."
        )
    return known[name]
