"""The choices that change how a workload is computed, and not what it is."""

import dataclasses

FRAMEWORKS = ("pytorch", "jax")
ATTENTIONS = ("fused", "reference")
SHARDINGS = ("data", "fsdp")


@dataclasses.dataclass(frozen=True)
class Execution:
    """A None means the default: the reference precision, or what suits the device."""

    precision: str | None = None
    eval_precision: str | None = None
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
