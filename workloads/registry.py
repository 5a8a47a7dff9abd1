"""Finds a workload by name or file, and builds it for a framework."""

import importlib

from timetrial.common.errors import UsageError, check_installed, unknown
from timetrial.workloads import custom, spec
from timetrial.workloads.execution import FRAMEWORKS, Execution
from timetrial.workloads.lm.definition import BUILT_IN, Definition
from timetrial.workloads.lm.workload import LmWorkload

__all__ = ["get_workload", "workload_names"]


def workload_names() -> list[str]:
    """The names of the built-in workloads."""
    return sorted(BUILT_IN)


def get_workload(name: str, framework: str, precision: str | None = None) -> spec.Workload:
    """Builds a workload outside a trial, for instance to test an optimizer. It needs no data.

    Like a trial, it sets the framework's process-wide matmul precision to match.

    Args:
        name: a built-in name, or the path of a workload file.
        framework: `pytorch` or `jax`.
        precision: `fp32`, `tf32` or `bf16`. The default is the workload's reference precision.
    """
    return _build(_definition(name), framework, Execution(precision=precision))


def _definition(name: str) -> Definition:
    if name.lower().endswith(".toml"):
        return custom.read(name)
    if name not in BUILT_IN:
        raise UsageError(f"{unknown('workload', name, BUILT_IN)} A workload file ends in .toml.")
    return BUILT_IN[name]


def _check_framework(framework: str) -> None:
    if framework not in FRAMEWORKS:
        raise UsageError(unknown("framework", framework, FRAMEWORKS))
    for module in ("torch",) if framework == "pytorch" else ("jax", "flax", "optax"):
        check_installed(module, extra=framework)


def _build(definition: Definition, framework: str, execution: Execution) -> LmWorkload:
    _check_framework(framework)
    module = importlib.import_module(f"timetrial.workloads.lm.{framework}.workload")
    workload = module.Workload(definition, execution)
    workload.set_matmul_precision(workload.precision)
    return workload
