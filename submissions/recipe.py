"""What the baselines share in both frameworks: their common settings, batches and logging."""

import dataclasses
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Self

from timetrial.common.errors import UsageError, unknown
from timetrial.workloads import families, spec

__all__ = ["BaselineSettings", "Settings", "data_selection", "get_batch_size", "log_loss"]

Batch = Mapping[str, spec.Tensor]
SCHEDULES = ("cosine", "linear", "constant", "wsd")
#: In the order of `from_optimizer`.
PluginFunctions = tuple[
    Callable[[str], int | None],
    Callable[..., spec.OptimizerState],
    Callable[..., Batch],
    Callable[..., spec.UpdateReturn],
    Callable[..., spec.UpdateReturn],
]


class Schedule(NamedTuple):
    """The steps at which the warm-up ends, the decay starts, and the decay ends."""

    name: str
    warmup: int
    decay_start: int
    end: int

    @classmethod
    def of(cls, warmup: int, whole: int, name: str = "cosine", decay_factor: float = 1) -> Self:
        start = whole - max(1, round(decay_factor * whole)) if name == "wsd" else 0
        return cls(name, warmup, max(warmup, start), max(warmup + 1, whole))


@dataclasses.dataclass(frozen=True)
class Settings:
    """The self-tuning defaults. A search space may set any of them, and a subclass may add more."""

    rate_times_width = 0.5  # No hyperparameter: it gives the default of `learning_rate`.
    learning_rate: float | None = None  # Default: that / the model's width, or / 128 if narrower.
    one_minus_beta1: float = 0.1
    beta2: float = 0.99
    epsilon: float = 1e-8
    weight_decay: float = 0.1
    warmup_factor: float | None = None  # Default: 0.05, or up to 0.25 to last 100 steps.
    step_hint_factor: float = 1.0  # The share of the step hint that the schedule is planned for.
    grad_clip: float | None = None  # The largest norm of all the gradients together.
    label_smoothing: float = 0.0
    dropout_rate: float | None = None  # Default: the model's own.
    batch_size: int | None = None  # The runner applies it.

    @classmethod
    def of(cls, hyperparameters: spec.Hyperparameters) -> Self:
        """With a search space's point, or with None under self-tuning.

        It leaves the hyperparameters that the plug-in reads itself, and refuses any others.
        """
        names, known = getattr(hyperparameters, "_fields", ()), cls.__dataclass_fields__
        for name in (name for name in names if name not in known):
            if not is_read_by_plugin(hyperparameters, name, hasattr(cls, name)):
                raise UsageError(unknown("hyperparameter", name, known))
        return cls(**{name: getattr(hyperparameters, name) for name in names if name in known})

    def __post_init__(self) -> None:
        if self.grad_clip is not None and not self.grad_clip > 0:
            raise UsageError(f"grad_clip must be above 0, or null for none, not {self.grad_clip}.")

    @property
    def betas(self) -> tuple[float, float]:
        return 1 - self.one_minus_beta1, self.beta2

    def rate(self, workload: spec.Workload, times_width: float | None = None) -> float:
        """The peak learning rate."""
        times_width = self.rate_times_width if times_width is None else times_width
        default = times_width / max(workload.model_width, 128)
        return default if self.learning_rate is None else self.learning_rate

    def steps(self, workload: spec.Workload) -> tuple[int, int]:
        """The lengths of the warm-up and of the whole schedule."""
        whole = max(2, round(self.step_hint_factor * workload.step_hint))
        default = min(max(0.05, 100 / whole), 0.25)
        share = default if self.warmup_factor is None else self.warmup_factor
        return max(1, int(whole * share)), whole


@dataclasses.dataclass(frozen=True)
class BaselineSettings(Settings):
    """With the choice of a schedule and of a weight average.

    They aren't in `Settings`, or a plug-in that applies neither would accept and ignore them.
    """

    schedule: str = "cosine"  # One of `SCHEDULES`: how the rate falls after the warm-up.
    decay_factor: float = 0.2  # The share of the schedule, at its end, in which `wsd` decays.
    ema_decay: float | None = None  # Evals use this moving average of the weights. Default: none.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.schedule not in SCHEDULES:
            raise UsageError(unknown("schedule", self.schedule, SCHEDULES))
        if not (isinstance(self.decay_factor, numbers.Real) and 0 < self.decay_factor <= 1):
            raise UsageError(f"decay_factor must be above 0, up to 1, not {self.decay_factor!r}.")
        if self.schedule != "wsd" and self.decay_factor != BaselineSettings.decay_factor:
            raise UsageError(f"decay_factor is for the schedule wsd, not {self.schedule}.")
        decay = self.ema_decay
        if decay is not None and not (isinstance(decay, numbers.Real) and 0 <= decay < 1):
            raise UsageError(f"ema_decay must be from 0 to below 1, or null, not {decay!r}.")

    def schedule_for(self, workload: spec.Workload) -> Schedule:
        return Schedule.of(*self.steps(workload), self.schedule, self.decay_factor)


def is_read_by_plugin(
    hyperparameters: spec.Hyperparameters, name: str, is_common_attribute: bool = True
) -> bool:
    """Whether the plug-in's own source reads this hyperparameter. Only a trial's point knows."""
    is_asked_for = getattr(hyperparameters, "_is_asked_for", None)
    return bool(is_asked_for and is_asked_for(name, is_common_attribute))


def get_batch_size(workload_name: str) -> int | None:
    """The workload's own, which None stands for."""
    task = families.built_in().get(workload_name)
    return task.batch_size if task else None


def data_selection(workload: spec.Workload, input_queue: Iterator[Batch], *unused: object) -> Batch:
    """The next batch."""
    return next(input_queue)


def log_loss(workload: spec.Workload, loss: spec.Tensor, global_step: int) -> None:
    """At every tenth step."""
    if workload.metrics_logger is not None and global_step % 10 == 0:
        workload.metrics_logger.append_scalar_metrics({"loss": loss}, global_step)
