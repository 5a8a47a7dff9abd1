"""NAdamW with a linear warm-up and a cosine decay to zero."""

import dataclasses
import functools
from typing import Any

import jax
import optax

from timetrial.submissions.jax_gradients import loss_and_gradients
from timetrial.workloads import spec


@dataclasses.dataclass(frozen=True)
class Settings:
    """The self-tuning defaults. A search space may set any of them."""

    learning_rate: float | None = None  # Default: 0.5 / the model's width, or / 128 if narrower.
    one_minus_beta1: float = 0.1
    beta2: float = 0.99
    weight_decay: float = 0.1
    warmup_factor: float | None = None  # Default: 0.05, or up to 0.25 to last 100 steps.
    step_hint_factor: float = 1.0  # The share of the step hint after which the rate is zero.
    label_smoothing: float = 0.0
    dropout_rate: float = 0.0  # In AlgoPerf's search spaces. This model has no dropout.

    def rate(self, workload: spec.Workload) -> float:
        default = 0.5 / max(workload.model_width, 128)
        return default if self.learning_rate is None else self.learning_rate

    def warmup(self, steps: int) -> int:
        default = min(max(0.05, 100 / steps), 0.25)
        return max(1, int(steps * (default if self.warmup_factor is None else self.warmup_factor)))


def get_batch_size(workload_name: str) -> int:
    return {"finewebedu_lm": 64, "sotu_lm": 16}[workload_name]


def data_selection(workload: spec.Workload, input_queue: Any, *unused: Any) -> Any:
    return next(input_queue)


def init_optimizer_state(
    workload: spec.Workload,
    model_params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    rng: spec.RandomState,
) -> spec.OptimizerState:
    settings = Settings(**hyperparameters._asdict()) if hyperparameters else Settings()
    steps = max(2, round(settings.step_hint_factor * workload.step_hint))
    warmup = settings.warmup(steps)
    peak = settings.rate(workload)
    rate = optax.warmup_cosine_decay_schedule(0.0, peak, warmup, max(steps, warmup + 1))
    optimizer = optax.nadamw(
        rate, 1 - settings.one_minus_beta1, settings.beta2, weight_decay=settings.weight_decay
    )
    return optimizer.init(model_params), optimizer.update


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=(3, 4))
def _train_step(
    workload: spec.Workload,
    update: Any,
    smoothing: float,
    state: Any,
    params: Any,
    batch: Any,
    rng: Any,
) -> tuple[Any, Any, jax.Array]:
    loss, gradients = loss_and_gradients(workload, params, batch, rng, smoothing)
    updates, state = update(gradients, state, params)
    return state, optax.apply_updates(params, updates), loss


def update_params(
    workload: spec.Workload,
    current_param_container: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    batch: dict[str, spec.Tensor],
    optimizer_state: spec.OptimizerState,
    global_step: int,
    rng: spec.RandomState,
    **unused: Any,
) -> spec.UpdateReturn:
    smoothing = getattr(hyperparameters, "label_smoothing", Settings.label_smoothing)
    state, update = optimizer_state
    state, params, loss = _train_step(
        workload, update, smoothing, state, current_param_container, batch, rng
    )
    if workload.metrics_logger is not None and global_step % 10 == 0:
        workload.metrics_logger.append_scalar_metrics({"loss": loss}, global_step)
    return (state, update), params, model_state
