"""Whether this machine has what a case needs, and the running of the case's command.

Devices are counted by the system. A framework that has lost its GPU to a bad install would say that
there is none, and the case that should have failed would be skipped.
"""

import os
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from timetrial.benchmarks.suite.case import Case
from timetrial.common import machine, processes

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
# As in jax._src.hardware_utils. Google's network and disk devices have the same vendor.
_TPU_CHIPS = ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")
_LONGEST_REASON = 400


def python_of(case: Case, folder: Path) -> str | None:
    """None if it isn't there. A relative path starts in `folder`."""
    if case.python is None:
        return sys.executable
    found = processes.find_python(str(folder / os.path.expanduser(case.python)))
    return found or (None if "/" in case.python else shutil.which(case.python))


def lacking(case: Case, folder: Path) -> str | None:
    """Why the case must be skipped, if it must."""
    if python_of(case, folder) is None:
        return f"there is no Python at {case.python}"
    needs = (("GPU", case.gpus, machine.count_gpus), ("TPU chip", case.tpus, _tpu_chips))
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


def run(
    command: Sequence[str],
    folder: Path,
    env: Mapping[str, str],
    log: Path,
    limit_sec: float,
    stop: processes.Stop,
) -> str | None:
    """Returns why it failed, or None."""
    log.touch()  # A log that can't be written is the folder's fault, and not the case's.
    variables = {**os.environ, "PYTHONUNBUFFERED": "1", **env}
    try:
        exit_code = processes.run(command, log, variables, limit_sec, folder, stop)
    except OSError as error:
        return f"can't start {command[0]}: {error.strerror}"
    if exit_code is None and stop.signal:
        return f"interrupted by {signal.Signals(stop.signal).name}"
    if exit_code is None:
        return f"over its time limit of {limit_sec:g} s"
    if exit_code < 0:
        return f"killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    errors, last_line = processes.tail(log)
    cause = errors[-1] if errors else last_line or "no output"
    return f"exit status {exit_code}: {cause[:_LONGEST_REASON]}" if exit_code else None
