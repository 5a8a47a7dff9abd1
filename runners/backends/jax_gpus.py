"""Which GPUs a JAX process takes, and how much of each. Both are settled before JAX starts."""

import math
import os
import re

from timetrial.common import machine
from timetrial.common.errors import UsageError

# XLA fits a program to its pool, so `run`, `bench` and `plan` must agree on it. JAX's own default
# of 0.75 would make steps recompute, or fail, on a card that can hold them.
_POOL_SHARE = "0.9"
_POOL_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")


def pool_environment() -> dict[str, str]:
    """The user's setting, or else ours. JAX refuses both of its names at once."""
    given = {name: os.environ[name] for name in _POOL_VARIABLES if os.environ.get(name)}
    return given or {_POOL_VARIABLES[0]: _POOL_SHARE}


def pool_share() -> float:
    name, text = pool_environment().popitem()
    try:
        share = float(text)
    except ValueError:
        share = math.nan
    if not 0 < share < math.inf:
        raise UsageError(f"{name} must be a share of a GPU's memory, such as 0.9, not {text!r}.")
    return share


def local_device_ids() -> list[int] | None:
    """This process's equal share of its host's GPUs, under Slurm or Open MPI.

    Left to itself, JAX gives each of their processes one GPU, however few processes there are.
    """
    place = _place_on_host()
    if place is None or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    (index, processes), gpus = place, machine.count_gpus()
    is_bound = "SLURM_GPUS_PER_TASK" in os.environ or "gpu" in os.getenv("SLURM_TRES_PER_TASK", "")
    if is_bound or gpus < processes:  # The launcher shows each process only its own.
        return list(range(gpus)) or None
    share = gpus // processes
    return list(range(index * share, (index + 1) * share))


def _place_on_host() -> tuple[int, int] | None:
    """This process's index among those on its host, and their number."""
    env = os.environ
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in env:
        return int(env["OMPI_COMM_WORLD_LOCAL_RANK"]), int(env["OMPI_COMM_WORLD_LOCAL_SIZE"])
    if "SLURM_LOCALID" not in env:
        return None
    # As in "2(x3),1": three nodes with two tasks each, then a node with one.
    listed = env.get("SLURM_STEP_TASKS_PER_NODE") or env.get("SLURM_TASKS_PER_NODE", "")
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", listed)
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    node = int(env.get("SLURM_NODEID", 0))
    return (int(env["SLURM_LOCALID"]), by_node[node]) if node < len(by_node) else None
