"""Whether this machine has what a case needs. It asks the system, and loads no framework.

A framework that has lost its GPU to a bad install would say that there is none, and the case that
should have failed would be skipped.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from timetrial.benchmarks.suite_case import Case
from timetrial.common.errors import CommandError

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
# As in jax._src.hardware_utils. Google's network and disk devices have the same vendor.
_TPU_CHIPS = ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")
_NVIDIA_SMI_SEC = 120


def python_of(case: Case, folder: Path) -> str | None:
    """None if it isn't there. Links stay unresolved, since an environment's Python is one."""
    if case.python is None:
        return sys.executable
    path = os.path.abspath(folder / os.path.expanduser(case.python))
    if os.path.isdir(path):
        path = os.path.join(path, "bin", "python")
    return shutil.which(path) or (None if "/" in case.python else shutil.which(case.python))


def lacking(case: Case, folder: Path) -> str | None:
    """Why the case must be skipped, if it must."""
    if python_of(case, folder) is None:
        return f"there is no Python at {case.python}"
    for kind, needed, count in (("GPU", case.gpus, _gpus), ("TPU chip", case.tpus, _tpu_chips)):
        if needed and (found := count(os.environ | case.env)) < needed:
            return f"it needs {needed} {kind}{'s' * (needed > 1)}, and this machine has {found}"
    return None


def _gpus(env: dict[str, str]) -> int:
    program, visible = shutil.which("nvidia-smi"), env.get("CUDA_VISIBLE_DEVICES")
    if program is None or visible in ("", "-1"):
        return 0
    try:
        answer = subprocess.run(
            [program, "-L"], capture_output=True, text=True, timeout=_NVIDIA_SMI_SEC
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CommandError(f"nvidia-smi didn't answer: {error}") from None
    text = (answer.stdout + answer.stderr).strip()
    # A broken driver is a failure, and no reason to skip.
    if answer.returncode and "No devices" not in text:
        raise CommandError(f"nvidia-smi failed: {text.partition(chr(10))[0]}")
    count = sum(line.startswith("GPU ") for line in text.splitlines())
    return count if visible is None else min(count, len(visible.split(",")))


def _tpu_chips(env: dict[str, str]) -> int:
    return sum(
        vendor.read_text().strip() == _GOOGLE
        and vendor.with_name("device").read_text().strip() in _TPU_CHIPS
        for vendor in _PCI_DEVICES.glob("*/vendor")
    )
