"""What this machine's processor is, and how much of it this process may use."""

import os
import platform
import re
import sys
from pathlib import Path


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def cpu_kind() -> str:
    """With the usable cores, since they set a CPU's speed as much as its model does."""
    if sys.platform != "linux":
        return f"{platform.processor()} CPU, {usable_cores()} cores"
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{model[1] if model else platform.machine()}, {usable_cores()} cores"
