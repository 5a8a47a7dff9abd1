"""This machine's cores and GPUs. It loads no framework, since one may have lost the GPUs."""

import contextlib
import importlib.util
import math
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from timetrial.common.errors import CommandError

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_NVIDIA_SMI_SEC = 120
_DEVICES = Path("/dev")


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


def count_gpus(env: Mapping[str, str] = os.environ) -> int:
    """The NVIDIA GPUs that a process with `env` may use. A broken driver is a CommandError."""
    visible = env.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1"):
        return 0
    if shutil.which("nvidia-smi"):
        count = sum(line.startswith("GPU ") for line in _nvidia_smi("-L").splitlines())
    else:  # A container may be given the devices without the driver's programs.
        count = len(list(_DEVICES.glob("nvidia[0-9]*")))
    return count if visible is None else min(count, len(visible.split(",")))


def may_have_tpu() -> bool:
    return importlib.util.find_spec("libtpu") is not None


def driver_version() -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    return (
        _nvidia_smi("--query-gpu=driver_version", "--format=csv,noheader").partition("\n")[0]
        or None
    )


def _nvidia_smi(*arguments: str) -> str:
    try:
        answer = subprocess.run(
            ["nvidia-smi", *arguments], capture_output=True, text=True, timeout=_NVIDIA_SMI_SEC
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CommandError(f"nvidia-smi didn't answer: {error}") from None
    text = (answer.stdout + answer.stderr).strip()
    if answer.returncode and "No devices" not in text:
        raise CommandError(f"nvidia-smi failed: {text.partition(chr(10))[0]}")
    return text
