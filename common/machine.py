"""What this machine's processor is, and how much of it this process may use."""

import contextlib
import math
import os
import platform
import re
import sys
from pathlib import Path

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def ranks_on_host() -> int:
    """torchrun's ranks all see the same cores, whereas parallel trials each have their own."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def cores_per_rank() -> int:
    """This process's share of the cores, within a container's quota."""
    cores = usable_cores()
    with contextlib.suppress(OSError, ValueError):  # There is no quota.
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return max(cores // ranks_on_host(), 1)


def cpu_kind() -> str:
    """With the usable cores, since they set a CPU's speed as much as its model does."""
    if sys.platform != "linux":
        return f"{platform.processor()} CPU, {usable_cores()} cores"
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{model[1] if model else platform.machine()}, {usable_cores()} cores"
