"""Model FLOPs utilisation (MFU), as the PaLM paper counts it."""

import re
from collections.abc import Mapping
from typing import Any


def _tpu(bf16: float) -> dict[str, float]:
    return {"bf16": bf16, "bf16x3": bf16 / 3, "bf16x6": bf16 / 6}


# The makers' dense TFLOP/s by realisation. A name must match whole, since a MIG slice and the
# PCIe and NVL cards have lower peaks than the cards that they are named after.
_PEAK_TFLOPS: dict[str, dict[str, float]] = {
    r"(NVIDIA )?A100[- ](SXM4-\d+GB|PCIE-\d+GB|\d+GB PCIe)": {
        "bf16": 312,
        "tf32": 156,
        "ieee_fp32": 19.5,
    },
    r"NVIDIA (H100 80GB HBM3|H200)": {"bf16": 989, "tf32": 494, "ieee_fp32": 67},
    r"TPU v5( lite|e)": _tpu(197),
    r"TPU v6( lite|e)": _tpu(918),
}


def mfu(flops_per_sec: float, devices: Mapping[str, Any], realisation: str) -> float | None:
    """None if the device's peak is not known."""
    for pattern, peaks in _PEAK_TFLOPS.items():
        if re.fullmatch(pattern, devices["kind"]) and realisation in peaks:
            peak = peaks[realisation] * 1e12 * devices["count"]
            return flops_per_sec / peak
    return None
