"""What this machine's CPU has instructions for."""

import functools
import re
import subprocess
import sys
from pathlib import Path


@functools.cache
def has_bf16() -> bool:
    """Without them, XLA widens bf16 operands and multiplies in fp32."""
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "hw.optional.arm.FEAT_BF16"]
        return subprocess.run(command, capture_output=True, check=False).stdout.strip() == b"1"
    listing = Path("/proc/cpuinfo")
    return listing.exists() and bool(re.search(r"\b(avx512_|amx_)?bf16\b", listing.read_text()))
