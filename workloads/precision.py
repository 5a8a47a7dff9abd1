"""The precision modes, and how each kind of device realises them."""

import dataclasses
from collections.abc import Collection

from timetrial.common.errors import UsageError, unknown
from timetrial.workloads import formats

__all__ = ["EVAL_MODES", "MODES", "Policy"]

#: The modes that an eval, and so a workload's reference precision, can have.
EVAL_MODES = ("fp32", "tf32", "bf16")
MODES = (*EVAL_MODES, "fp16", *formats.RECIPES)
_FP16_OPERANDS = "fp16_operands"


@dataclasses.dataclass(frozen=True)
class Policy:
    """How the model's matmuls, convolutions and recurrent layers multiply.

    Parameters, gradients, the statistics of norms and softmax, and the loss are fp32 in every mode.

    Attributes:
        mode: one of `MODES`, as the user asked.
        realisation: what the device does for it: `ieee_fp32`, `tf32`, `bf16`, `fp16`, on a TPU
            `bf16x6` and `bf16x3` (that many bf16 passes), or `emulated_` and the mode.
    """

    mode: str
    realisation: str

    @property
    def recipe(self) -> formats.Recipe | None:
        """What an 8 or 4-bit mode does to the layers that it covers."""
        if self.mode == _FP16_OPERANDS:
            return formats.FP16_OPERANDS
        return formats.RECIPES.get(self.mode)

    @property
    def half(self) -> str | None:
        """The 16-bit type of the products that no recipe covers: `bf16`, `fp16` or None."""
        if self.recipe:
            return "bf16"
        return self.mode if self.mode in ("bf16", "fp16") else None


#: The mantissa bits of each mode's operands.
MANTISSA_BITS = {"fp32": 23, "tf32": 10, "bf16": 7, "fp16": 10}


def for_counting(policy: Policy) -> Policy:
    """The policy whose recipe counts the values that this one loses, if it has a short range."""
    return Policy(_FP16_OPERANDS, "emulated") if policy.mode == "fp16" else policy


def policy_for(
    mode: str, platform: str, has_tf32: bool, cpu_types: Collection[str] = ("bf16",)
) -> Policy:
    """Chooses how a device realises a precision mode.

    Args:
        mode: one of `MODES`.
        platform: `cpu`, `gpu` or `tpu`.
        has_tf32: whether the device has TF32 matmuls. Without them, tf32 is emulated.
        cpu_types: which of `bf16` and `fp16` the framework multiplies natively on this CPU.

    Returns:
        The mode and its realisation.

    Raises:
        UsageError: if the mode is unknown.
    """
    if mode not in MODES:
        raise UsageError(unknown("precision", mode, MODES))
    if platform == "tpu":
        native = {"fp32": "bf16x6", "tf32": "bf16x3", "bf16": "bf16"}
    else:
        # A GPU got its bf16 instructions together with TF32.
        types = ["tf32", "bf16"] * has_tf32 + list(cpu_types if platform == "cpu" else ["fp16"])
        native = {"fp32": "ieee_fp32"} | {name: name for name in types}
    return Policy(mode, native.get(mode, f"emulated_{mode}"))
