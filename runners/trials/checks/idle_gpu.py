"""Notices a GPU that the framework has silently passed over for the CPU, and says why."""

import importlib
import importlib.metadata
import os

from timetrial.common import machine
from timetrial.common.errors import CommandError, UsageError
from timetrial.workloads import families
from timetrial.workloads.task import Task

MARK = "it trained on the CPU, beside a GPU that the framework couldn't use"

#: The first Linux driver of each major version of CUDA. The newest comes first.
_DRIVERS = {13: 580, 12: 525, 11: 450}
_NAMES = {"pytorch": "PyTorch", "jax": "JAX"}


def refuse_if_needed(problem: str, task: Task, allow_cpu: bool) -> None:
    """On a CPU an official workload would take weeks, and nobody starts the CUDA image for one."""
    is_official = any(
        (each.name, each.group) == (task.name, "algoperf")
        for each in families.tasks_of(task.family)
    )
    in_cuda_image = os.environ.get("TIMETRIAL_BUILD_DEVICE") == "cuda"
    if (is_official or in_cuda_image) and not allow_cpu:
        raise UsageError(f"{problem}\nTo use the CPU all the same, add --allow_cpu.")


def explain(framework: str) -> str | None:
    """Why the framework is on the CPU. None if there is no GPU, or the user has hidden it."""
    if framework == "jax" and os.environ.get("JAX_PLATFORMS", "").lower() == "cpu":
        return None
    try:
        if not machine.count_gpus():
            return None
        driver, fault = machine.driver_version(), None
    except CommandError as error:
        driver, fault = None, str(error).rstrip(".")
    return f"{_NAMES[framework]} can't use this machine's GPU: {_cause(framework, driver, fault)}"


def _cause(framework: str, driver: str | None, fault: str | None) -> str:
    cuda = _cuda_version(framework)
    if cuda is None:
        newest = next(iter(_DRIVERS))
        build = f"'jax[cuda{newest}]'" if framework == "jax" else f"torch for CUDA {newest}"
        return (
            f"this build has no CUDA. Install {build}, which needs driver {_DRIVERS[newest]} or "
            f"later{f' (here: {driver})' if driver else ''}."
        )
    needed = _DRIVERS.get(cuda)
    need = f"its CUDA {cuda} needs driver {f'{needed} or later' if needed else 'support'}"
    if driver is None:
        return f"{need}, and {fault or 'there is no nvidia-smi to show one'}. Repair the driver."
    major = driver.partition(".")[0]
    if needed and major.isdigit() and int(major) < needed:
        return (
            f"{need}, and this one is {driver}. Upgrade it, or install a build for an older CUDA."
        )
    return (
        f"{need}. This one is {driver}, yet CUDA didn't start: see the framework's own message, "
        "CUDA_VISIBLE_DEVICES and LD_LIBRARY_PATH."
    )


def _cuda_version(framework: str) -> int | None:
    """The major version that the installed framework is built for."""
    if framework == "pytorch":
        version = importlib.import_module("torch").version.cuda
        return int(version.partition(".")[0]) if version else None
    plugins = {cuda: f"jax-cuda{cuda}-plugin" for cuda in _DRIVERS}
    found = (c for c, name in plugins.items() if any(importlib.metadata.distributions(name=name)))
    return next(found, None)
