"""Each baseline's hyperparameters and their defaults, for both frameworks.

A class inherits what it doesn't state from `recipe.BaselineSettings`, which has the defaults of
AdamW and NAdamW.
"""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any

from timetrial.common.errors import UsageError
from timetrial.submissions.recipe import BaselineSettings

_Rule = tuple[str, Callable[[Any], bool]]
_BETA: _Rule = ("from 0 to below 1", lambda value: 0 <= value < 1)
_SHARE: _Rule = ("above 0, up to 1", lambda value: 0 < value <= 1)
_FRACTION: _Rule = ("above 0 and below 1", lambda value: 0 < value < 1)
_AMOUNT: _Rule = ("0 or more", lambda value: value >= 0)
_COUNT: _Rule = (
    "a whole number from 1 to below 2**31",
    lambda value: 1 <= value < 2**31 and value % 1 == 0,
)


@dataclasses.dataclass(frozen=True)
class ScheduleFreeSettings(BaselineSettings):
    """For an optimizer that needs no decay, and is evaluated at an average of its own."""

    schedule: str = "constant"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ema_decay is not None:
            raise UsageError("Schedule-Free is evaluated at its own average. Drop ema_decay.")


@dataclasses.dataclass(frozen=True)
class MuonSettings(BaselineSettings):
    rate_times_width = 1.0
    momentum: float = 0.95


@dataclasses.dataclass(frozen=True)
class LionSettings(BaselineSettings):
    """A sign is larger than Adam's update, so the rate is lower and the decay higher."""

    rate_times_width = 0.2
    weight_decay: float = 0.5
    beta2: float = 0.95  # With the published 0.99, short runs of small batches hardly learn.
    grad_clip: float | None = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _check(self, _SHARE, "one_minus_beta1")
        _check(self, _BETA, "beta2")
        if self.epsilon != LionSettings.epsilon:
            raise UsageError("Lion divides by nothing. Drop epsilon.")


@dataclasses.dataclass(frozen=True)
class AdEMAMixSettings(BaselineSettings):
    rate_times_width = 0.25
    alpha: float = 8.0  # The slow mean's weight.
    beta3: float | None = None  # The slow mean's decay. Default: see `beta3_at`.
    grad_clip: float | None = 1.0  # Or the slow mean would hold on to the first, large gradients.
    alpha_warmup_factor: float = 1.0  # A share of the schedule.
    beta3_warmup_factor: float = 1.0
    alpha_warmup_steps: int | None = None  # In place of the share.
    beta3_warmup_steps: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check(self, _SHARE, "one_minus_beta1")
        _check(self, _BETA, "beta2")
        _check(self, _FRACTION, "beta3")
        _check(self, _AMOUNT, "alpha")
        for name in ("alpha", "beta3"):
            share, steps = f"{name}_warmup_factor", f"{name}_warmup_steps"
            _check(self, _AMOUNT, share, steps)
            has_own_share = getattr(self, share) != getattr(AdEMAMixSettings, share)
            if has_own_share and getattr(self, steps) is not None:
                raise UsageError(f"{share} and {steps} set the same value. Drop one.")

    def alpha_at(self, step: Any, whole: int, minimum: Callable = min) -> Any:
        """Rises linearly from 0. `step` counts from 1, in a schedule of `whole` steps."""
        steps = _length(whole, self.alpha_warmup_factor, self.alpha_warmup_steps)
        return self.alpha * minimum(step / steps, 1)

    def beta3_at(self, step: Any, whole: int, minimum: Callable = min) -> Any:
        """Rises from the first beta, so that the slow mean's half-life grows linearly.

        By default the mean comes to span a 25th of the schedule, about as in the paper's runs.
        """
        last = self.beta3 or max(self.betas[0], 1 - 25 / whole)
        steps = _length(whole, self.beta3_warmup_factor, self.beta3_warmup_steps)
        start, end = (1 / math.log(beta) if beta else 0 for beta in (self.betas[0], last))
        return math.e ** (1 / (start + (end - start) * minimum(step / steps, 1)))


@dataclasses.dataclass(frozen=True)
class BlockSettings(BaselineSettings):
    """For an optimizer that keeps a factor for each side of each block of a matrix."""

    factor_beta: float | None = None  # The factors' decay. Default: `beta2`.
    precondition_frequency: int = 10  # The steps from one decomposition of the factors to the next.
    block_size: int = 256  # The longest side of a block.
    max_side: int = 10_000  # A matrix's longer sides aren't cut, and have no factor.

    def __post_init__(self) -> None:
        super().__post_init__()
        _check(self, _SHARE, "one_minus_beta1")
        _check(self, _BETA, "beta2", "factor_beta")
        _check(self, _COUNT, "precondition_frequency", "block_size", "max_side")

    @property
    def factor_decay(self) -> float:
        return self.beta2 if self.factor_beta is None else self.factor_beta


@dataclasses.dataclass(frozen=True)
class SoapSettings(BlockSettings):
    rate_times_width = 1.0
    one_minus_beta1: float = 0.05


@dataclasses.dataclass(frozen=True)
class ShampooSettings(BlockSettings):
    rate_times_width = 1.0
    ridge: float = 1e-6  # Is added to a factor's eigenvalues, as a share of the largest.

    def __post_init__(self) -> None:
        super().__post_init__()
        _check(self, _FRACTION, "ridge")


def _length(whole: int, share: float, steps: int | None) -> float:
    return max(1.0, float(share * whole if steps is None else steps))


def _check(settings: BaselineSettings, rule: _Rule, *names: str) -> None:
    """None is allowed where it is the default."""
    wanted, holds = rule
    for name in names:
        value = getattr(settings, name)
        is_unset = value is None and getattr(type(settings), name) is None
        if not (is_unset or (isinstance(value, numbers.Real) and holds(value))):
            raise UsageError(f"{name} must be {wanted}, not {value!r}.")
