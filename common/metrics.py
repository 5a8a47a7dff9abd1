"""What a trial measures: a metric against its target, and the time lost waiting for data."""

import dataclasses
import math

_MOST_STALL_SHARE = 0.05
# In a run of a few steps, less than this is the noise of starting.
_LEAST_STALL_SEC = 0.5

#: Starts the mark of a trial that other work may have slowed.
SHARED_SECONDS = "seconds are shared"
#: Starts the mark of a trial that was resumed on another number of devices.
MIXED_SECONDS = "seconds are mixed"
#: How the non-standard reasons start that concern only a trial's seconds.
ONLY_SECONDS = (SHARED_SECONDS, MIXED_SECONDS)


@dataclasses.dataclass(frozen=True)
class Metric:
    """What a workload's target is set in.

    Attributes:
        name: its key among an eval's metrics, such as `accuracy`. The CSV files have it as
            `validation/<name>`.
        higher_is_better: True for an accuracy, False for a loss or an error rate.
    """

    name: str
    higher_is_better: bool

    @property
    def column(self) -> str:
        return f"validation/{self.name}"

    def shortfall(self, value: float, target: float) -> float:
        """How far `value` is from meeting the target: zero or less once it does."""
        if not math.isfinite(value):
            return math.inf
        return target - value if self.higher_is_better else value - target

    def distance(self, value: float, target: float) -> float:
        """As `shortfall`, but a perplexity's is in logs, so that it moves as the loss does."""
        is_exponential = self == PERPLEXITY and target > 0 and 0 < value < math.inf
        return math.log(value / target) if is_exponential else self.shortfall(value, target)

    def meets(self, value: float, target: float | None) -> bool:
        return target is not None and self.shortfall(value, target) <= 0


#: A record that names no metric has this one.
PERPLEXITY = Metric("ppl", higher_is_better=False)


def perplexity(loss: float) -> float:
    try:
        return math.exp(loss)
    except OverflowError:
        return math.inf


def is_data_bound(stall_sec: float, training_sec: float) -> bool:
    """Whether a trial waited so long for data that its seconds partly time the loader."""
    return stall_sec >= _LEAST_STALL_SEC and stall_sec > _MOST_STALL_SHARE * training_sec > 0
