"""Whether this machine has what a case needs. It asks the system, and loads no framework.

A framework that has lost its GPU to a bad install would say that there is none, and the case that
should have failed would be skipped.
"""

import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from timetrial.benchmarks.suite.case import Case
from timetrial.common import nvidia

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
# As in jax._src.hardware_utils. Google's network and disk devices have the same vendor.
_TPU_CHIPS = ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")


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
    needs = (("GPU", case.gpus, nvidia.count_gpus), ("TPU chip", case.tpus, _tpu_chips))
    for kind, needed, count in needs:
        if needed and (found := count(os.environ | case.env)) < needed:
            return f"it needs {needed} {kind}{'s' * (needed > 1)}, and this machine has {found}"
    return None


def _tpu_chips(env: Mapping[str, str]) -> int:
    return sum(
        vendor.read_text().strip() == _GOOGLE
        and vendor.with_name("device").read_text().strip() in _TPU_CHIPS
        for vendor in _PCI_DEVICES.glob("*/vendor")
    )
