"""The NVIDIA GPUs that the system shows. It loads no framework, since one may have lost them."""

import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from timetrial.common.errors import CommandError

_NVIDIA_SMI_SEC = 120
_DEVICES = Path("/dev")


def count_gpus(env: Mapping[str, str] = os.environ) -> int:
    """Those that a process with this environment may use. A broken driver is a CommandError."""
    visible = env.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1"):
        return 0
    if shutil.which("nvidia-smi"):
        count = sum(line.startswith("GPU ") for line in _ask("-L").splitlines())
    else:  # A container may be given the devices without the driver's programs.
        count = len(list(_DEVICES.glob("nvidia[0-9]*")))
    return count if visible is None else min(count, len(visible.split(",")))


def driver_version() -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    return _ask("--query-gpu=driver_version", "--format=csv,noheader").partition("\n")[0] or None


def _ask(*arguments: str) -> str:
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
