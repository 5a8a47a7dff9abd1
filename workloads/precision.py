"""The precision modes, and how each kind of device realises them."""

import dataclasses

from timetrial.common.errors import UsageError, unknown

__all__ = ["MODES", "Policy"]

MODES = ("fp32", "tf32", "bf16")


@dataclasses.dataclass(frozen=True)
class Policy:
    """How the model's matmuls, convolutions and recurrent layers multiply.

    Parameters, gradients, the statistics of norms and softmax, and the loss are fp32 in every mode.

    Attributes:
        mode: `fp32`, `tf32` or `bf16`, as the user asked.
        realisation: what the device does for it: `ieee_fp32`, `tf32`, `emulated_tf32`, `bf16`, or
            on a TPU `bf16x6` and `bf16x3` (that many bf16 passes).
    """

    mode: str
    realisation: str


#: The mantissa bits of each mode's operands.
MANTISSA_BITS = {"fp32": 23, "tf32": 10, "bf16": 7}


def policy_for(mode: str, platform: str, has_tf32: bool) -> Policy:
    """Chooses how a device realises a precision mode.

    Args:
        mode: one of `MODES`.
        platform: `cpu`, `gpu` or `tpu`.
        has_tf32: whether the device has TF32 matmuls. Without them, tf32 is emulated.

    Returns:
        The mode and its realisation.

    Raises:
        UsageError: if the mode is unknown.
    """
    if mode not in MODES:
        raise UsageError(unknown("precision", mode, MODES))
    if platform == "tpu":
        realisations = {"fp32": "bf16x6", "tf32": "bf16x3"}
    else:
        realisations = {"fp32": "ieee_fp32", "tf32": "tf32" if has_tf32 else "emulated_tf32"}
    return Policy(mode, realisations.get(mode, "bf16"))
