"""Schedule-Free AdamW (Defazio et al., 2024).

It takes gradients at y, between the iterate z and the average x, and is evaluated at x.
"""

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
    optimizer = optax.contrib.schedule_free_adamw(
        settings.rate(workload),
        warmup_steps=settings.warmup(workload.step_hint),
        b1=1 - settings.one_minus_beta1,
        b2=settings.beta2,
        weight_decay=settings.weight_decay,
    )
    # While the parameters are x, the state keeps y.
    return (optimizer.init(model_params), None), optimizer.update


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
    (state, y), update = optimizer_state
    y = current_param_container if y is None else y
    state, y, loss = _train_step(workload, update, smoothing, state, y, batch, rng)
    if workload.metrics_logger is not None and global_step % 10 == 0:
        workload.metrics_logger.append_scalar_metrics({"loss": loss}, global_step)
    return ((state, None), update), y, model_state


_average = jax.jit(optax.contrib.schedule_free_eval_params)


def prepare_for_eval(
    current_param_container: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    optimizer_state: spec.OptimizerState,
    **unused: Any,
) -> spec.UpdateReturn:
    (state, _), update = optimizer_state
    y = current_param_container
    return ((state, y), update), _average(state, y), model_state
