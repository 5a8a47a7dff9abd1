"""A plug-in to copy: SGD with momentum, at a constant learning rate."""

import functools
import inspect
from collections.abc import Callable, Iterator

import jax
import optax

from timetrial.submissions.jax_gradients import gradients
from timetrial.workloads import spec


def get_batch_size(workload_name: str) -> int | None:
    """The global batch size. None stands for the workload's default."""
    return {"finewebedu_lm": 64, "sotu_lm": 16}.get(workload_name)


def init_optimizer_state(
    workload: spec.Workload,
    model_params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    rng: spec.RandomState,
) -> spec.OptimizerState:
    """Off the clock. `hyperparameters` is a search space's point, or None under self-tuning."""
    rate = getattr(hyperparameters, "learning_rate", 0.01)
    optimizer = optax.sgd(rate, momentum=0.9)
    return optimizer.init(model_params), optimizer.update


def data_selection(
    workload: spec.Workload,
    input_queue: Iterator[dict[str, spec.Tensor]],
    optimizer_state: spec.OptimizerState,
    current_param_container: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    global_step: int,
    rng: spec.RandomState,
) -> dict[str, spec.Tensor]:
    """On the clock. What it returns reaches `update_params` as `batch`."""
    return next(input_queue)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=(3, 4, 5))
def _train_step(
    workload: spec.Workload,
    update: Callable[..., tuple[optax.Updates, optax.OptState]],
    smoothing: float,
    state: optax.OptState,
    params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    batch: dict[str, spec.Tensor],
    rng: spec.RandomState,
) -> tuple[optax.OptState, spec.ParameterContainer, spec.ModelAuxiliaryState, jax.Array]:
    def at(
        params: spec.ParameterContainer,
    ) -> tuple[jax.Array, optax.Updates, spec.ModelAuxiliaryState]:
        return gradients(workload, params, model_state, batch, rng, label_smoothing=smoothing)

    loss, grads, new_model_state = at(params)
    extra = {}
    if any(p.kind is p.VAR_KEYWORD for p in inspect.signature(update).parameters.values()):
        # Line searches and Polyak steps need these, and other optimizers ignore them.
        extra = {"value": loss, "grad": grads, "value_fn": lambda params: at(params)[0]}
    updates, state = update(grads, state, params, **extra)
    return state, optax.apply_updates(params, updates), new_model_state, loss


def update_params(
    workload: spec.Workload,
    current_param_container: spec.ParameterContainer,
    current_params_types: spec.ParameterTypeTree,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    batch: dict[str, spec.Tensor],
    loss_type: spec.LossType,
    optimizer_state: spec.OptimizerState,
    eval_results: list[tuple[int, dict[str, float]]],
    global_step: int,
    rng: spec.RandomState,
) -> spec.UpdateReturn:
    """On the clock. One step of your algorithm."""
    (state, update), smoothing = optimizer_state, getattr(hyperparameters, "label_smoothing", 0.0)
    state, params, model_state, loss = _train_step(
        workload, update, smoothing, state, current_param_container, model_state, batch, rng
    )
    if workload.metrics_logger is not None and global_step % 10 == 0:
        workload.metrics_logger.append_scalar_metrics({"loss": loss}, global_step)
    return (state, update), params, model_state
