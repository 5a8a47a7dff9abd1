"""The choices that change how a workload is computed, and not what it is."""

import dataclasses

from timetrial.common.errors import UsageError

FRAMEWORKS = ("pytorch", "jax")
ATTENTIONS = ("fused", "reference")
SHARDINGS = ("data", "fsdp")
#: The optimizer's own precision: the choices of each flag. Plain `bf16` rounds to the nearest.
OPTIMIZER_FORMATS = {
    "state_precision": ("fp32", "bf16", "8bit"),
    "weight_precision": ("fp32", "bf16", "bf16_stochastic", "bf16_kahan"),
}


@dataclasses.dataclass(frozen=True)
class Execution:
    """A None means the default: the reference precision, or what suits the device."""

    precision: str | None = None
    eval_precision: str | None = None
    state_precision: str = "fp32"
    weight_precision: str = "fp32"
    attention: str = "fused"
    torch_compile: bool | None = None
    sharding: str = "data"
    micro_batch_size: int | None = None
    remat: bool = False
    deterministic: bool = False
    #: Moves each initial weight by one rounding error, as a control for the precision modes.
    nudged: bool = False
    #: Without the tuning, for `bench`. Only the families that have no plain model of their own.
    plain: bool = False

    @property
    def narrow_formats(self) -> dict[str, str]:
        """Those of the optimizer's formats that aren't fp32, by their flag's name."""
        return {name: value for name in OPTIMIZER_FORMATS if (value := vars(self)[name]) != "fp32"}


def check_is_no_format(hyperparameter: str) -> None:
    """Tuning keeps the best point, and would hide which format a result is of."""
    if hyperparameter in OPTIMIZER_FORMATS:
        raise UsageError(
            f"{hyperparameter} is no hyperparameter: each format is an entry of its own. Pass "
            f"--{hyperparameter}, or put it in a paper's [set] or [vary]."
        )
