"""Shares a machine's cores and GPUs among the trials that run on it at once."""

import dataclasses
import os
import sys

import psutil

from timetrial.common import machine
from timetrial.runners.backends import jax_gpus

_BYTES_PER_TRIAL = 3 * 2**30


@dataclasses.dataclass(frozen=True)
class Share:
    cores: list[int]
    variables: dict[str, str]

    def take(self) -> None:
        """In the trial's process, before it loads a framework."""
        os.environ.update(self.variables)
        if sys.platform == "linux":
            os.sched_setaffinity(0, self.cores)


def divide(count: int) -> list[Share]:
    """Equal shares, so that no trial is favoured. What doesn't divide stays idle."""
    on_linux = sys.platform == "linux"
    cores = sorted(os.sched_getaffinity(0)) if on_linux else list(range(machine.usable_cores()))
    visible, found = os.environ.get("CUDA_VISIBLE_DEVICES"), machine.count_gpus()
    gpus = (visible.split(",") if visible else [str(n) for n in range(found)])[:found]
    shares = []
    for number in range(count):
        own = _part(cores, number, count)
        variables = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NPROC"), str(len(own)))
        if gpus:
            # Each JAX process would otherwise take most of a GPU that several have.
            pool = str(jax_gpus.pool_share() / -(-count // len(gpus)))
            variables |= dict.fromkeys(jax_gpus.pool_environment(), pool)
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(_part(gpus, number, count))
        shares.append(Share(own, variables))
    return shares


def most(framework: str) -> int:
    """How many trials fill the machine: one for each GPU, or else for each core."""
    gpus = machine.count_gpus()
    if framework == "jax" and (gpus or machine.may_have_tpu()):
        return 1  # A trial uses all the devices.
    fitting = psutil.virtual_memory().total // _BYTES_PER_TRIAL
    return gpus or max(min(machine.cores_per_rank(), fitting), 1)


def _part(items: list, number: int, count: int) -> list:
    size = len(items) // count
    return items[number * size : (number + 1) * size] or [items[number % len(items)]]
