"""What the JAX baselines share: the schedule, and a step with any optax optimizer."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import optax

from timetrial.common.errors import UsageError
from timetrial.submissions import jax_average, jax_formats, recipe
from timetrial.submissions.jax_gradients import jitted_gradients
from timetrial.submissions.optimizer_arguments import OptimizerArguments
from timetrial.submissions.recipe import (
    BaselineSettings,
    Batch,
    PluginFunctions,
    Schedule,
    Settings,
)
from timetrial.submissions.weight_average import with_average
from timetrial.workloads import spec
from timetrial.workloads.jax.adapter import JaxWorkload

__all__ = ["from_optimizer", "schedule", "train_step", "warmup_and_cosine"]

#: Each makes a schedule from the peak rate and the decay's length.
_DECAYS: dict[str, Callable[[float, int], optax.Schedule]] = {
    "cosine": optax.cosine_decay_schedule,
    "linear": lambda peak, steps: optax.linear_schedule(peak, 0.0, steps),
    "constant": lambda peak, steps: optax.constant_schedule(peak),
    "wsd": lambda peak, steps: lambda step: peak * (1 - jnp.sqrt(jnp.clip(step / steps, 0, 1))),
}


def from_optimizer(
    optimizer: Callable[..., optax.GradientTransformation] | optax.GradientTransformation,
    **fixed: Any,
) -> PluginFunctions:
    """Makes a whole plug-in of an optax optimizer, with the baselines' schedule and clipping.

        get_batch_size, init_optimizer_state, data_selection, update_params, prepare_for_eval = (
            from_optimizer(optax.sgd, momentum=0.9)
        )

    Args:
        optimizer: a function such as `optax.lion`, which gets the schedule as `learning_rate` or
            `lr`. Or a ready transformation without a learning rate, such as
            `optax.scale_by_adam()`, to which `weight_decay` (default 0) and the schedule are added.
        **fixed: values that no hyperparameter may change: the optimizer's keyword arguments, or
            the fields of `recipe.BaselineSettings`.

    Returns:
        `get_batch_size`, `init_optimizer_state`, `data_selection`, `update_params` and
        `prepare_for_eval`. Their hyperparameters are the fields of `recipe.BaselineSettings` and
        the optimizer's keyword arguments.
    """
    make = optimizer if callable(optimizer) else _with_learning_rate(optimizer)
    arguments = OptimizerArguments(make, fixed, takes_params=False)

    def build(
        workload: spec.Workload, model_params: optax.Params, hyperparameters: spec.Hyperparameters
    ) -> optax.GradientTransformation:
        settings = arguments.settings(hyperparameters)
        if not callable(optimizer):
            _check_has_no_learning_rate(optimizer, model_params)
        rates = schedule(workload, settings, settings.rate(workload))
        made = arguments.call(hyperparameters, rates)
        if not (hasattr(made, "init") and hasattr(made, "update")):
            raise UsageError(f"{arguments.name} must return an optax.GradientTransformation.")
        return made

    return arguments.get_batch_size, *_plugin(arguments.settings, build)[1:]


def from_settings(
    kind: type[BaselineSettings], make: Callable[..., optax.GradientTransformation]
) -> PluginFunctions:
    """For a baseline with settings of its own. `make` takes the workload, them and the schedule."""

    def build(
        workload: spec.Workload, model_params: optax.Params, hyperparameters: spec.Hyperparameters
    ) -> optax.GradientTransformation:
        settings = kind.of(hyperparameters)
        return make(workload, settings, schedule(workload, settings, settings.rate(workload)))

    return _plugin(kind.of, build)


def _plugin(
    settings_of: Callable[[spec.Hyperparameters], BaselineSettings],
    build: Callable[..., optax.GradientTransformation],
) -> PluginFunctions:
    def init_optimizer_state(
        workload: spec.Workload,
        model_params: spec.ParameterContainer,
        model_state: spec.ModelAuxiliaryState,
        hyperparameters: spec.Hyperparameters,
        rng: spec.RandomState,
    ) -> spec.OptimizerState:
        made = build(workload, model_params, hyperparameters)
        return made.init(model_params), made.update

    init, update, prepare_for_eval = with_average(
        jax_average.OPERATIONS, settings_of, init_optimizer_state, make_update_params(settings_of)
    )
    return recipe.get_batch_size, init, recipe.data_selection, update, prepare_for_eval


def make_update_params(
    settings_of: Callable[[spec.Hyperparameters], Settings],
) -> Callable[..., spec.UpdateReturn]:
    """For a plug-in whose state is an optax optimizer's state and its `update` function."""

    def update_params(
        workload: spec.Workload,
        current_param_container: spec.ParameterContainer,
        model_state: spec.ModelAuxiliaryState,
        hyperparameters: spec.Hyperparameters,
        batch: Batch,
        optimizer_state: spec.OptimizerState,
        global_step: int,
        rng: spec.RandomState,
        **unused: object,
    ) -> spec.UpdateReturn:
        settings, (state, update) = settings_of(hyperparameters), optimizer_state
        state, params, model_state, loss = train_step(
            workload, settings, update, state, current_param_container, model_state, batch, rng
        )
        recipe.log_loss(workload, loss, global_step)
        return (state, update), params, model_state

    return update_params


def _with_learning_rate(direction: optax.GradientTransformation) -> Callable[..., Any]:
    def transformation(learning_rate: optax.Schedule, weight_decay: float = 0.0) -> Any:
        decay = optax.add_decayed_weights(weight_decay)
        return optax.chain(direction, decay, optax.scale_by_learning_rate(learning_rate))

    return transformation


def _check_has_no_learning_rate(ready: optax.GradientTransformation, params: optax.Params) -> None:
    """A learning rate flips the update's sign, so a second one would make training climb."""
    advice = (
        "Give from_optimizer a function of the learning rate, such as optax.adam without the "
        "call, and any fixed values as keywords."
    )

    def first_update() -> jax.Array:
        ones = jax.tree.map(lambda p: jnp.ones([min(size, 2) for size in p.shape]), params)
        return optax.tree.sum(ready.update(ones, ready.init(ones), ones)[0])

    try:
        with jax.ensure_compile_time_eval():  # `timetrial plan` traces this.
            follows_gradient = float(jax.jit(first_update)()) > 0
    except Exception as error:
        raise UsageError(
            f"a test step of the transformation raised {error!r}.\n{advice}"
        ) from error
    if not follows_gradient:
        raise UsageError(f"the transformation has a learning rate or a schedule already. {advice}")


def schedule(workload: spec.Workload, settings: BaselineSettings, peak: float) -> optax.Schedule:
    """A linear warm-up, and then `settings.schedule`.

    Args:
        workload: its `step_hint` is the schedule's length.
        settings: gives `schedule`, `warmup_factor`, `decay_factor` and `step_hint_factor`.
        peak: the learning rate at the end of the warm-up.
    """
    return _rates(settings.schedule_for(workload), peak)


def warmup_and_cosine(workload: spec.Workload, settings: Settings, peak: float) -> optax.Schedule:
    """As `schedule`, for a plug-in whose rate always follows a cosine to zero."""
    return _rates(Schedule.of(*settings.steps(workload)), peak)


def _rates(planned: Schedule, peak: float) -> optax.Schedule:
    name, warmup, start, end = planned
    parts = [optax.linear_schedule(0.0, peak, warmup), _DECAYS[name](peak, end - start)]
    return optax.join_schedules(parts, [start])


def train_step(
    workload: spec.Workload,
    settings: Settings,
    update: Callable[..., tuple[optax.Updates, optax.OptState]],
    state: optax.OptState,
    params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    batch: Batch,
    rng: spec.RandomState,
) -> tuple[optax.OptState, spec.ParameterContainer, spec.ModelAuxiliaryState, jax.Array]:
    """One jitted step. Returns the new `state`, `params` and `model_state`, and the loss.

    Args:
        settings: gives `grad_clip`, `label_smoothing` and `dropout_rate`.
        update, state: an optax optimizer's `update` function and its state, which is donated.
            The new state is in the format of `--state_precision`.
        workload, params, model_state, batch, rng: as `update_params` gets them. `params` and
            `model_state` are donated.
    """
    state_precision = cast(JaxWorkload, workload).execution.state_precision
    update, state = jax_formats.with_narrow_state(update, state, state_precision)
    step = _train_step if cast(JaxWorkload, workload).platform == "cpu" else _as_one_program
    return step(workload, settings, update, state, params, model_state, batch, rng)


def _train_step(
    workload: spec.Workload, settings: Settings, update: Callable[..., Any], state: Any, *at: Any
) -> tuple[optax.OptState, spec.ParameterContainer, spec.ModelAuxiliaryState, jax.Array]:
    """The gradients are a program of their own, which a sweep compiles once for all its points."""
    loss, grads, model_state = _gradients(workload, settings, *at)
    state, params = _update(workload, settings, update, state, *at, loss, grads)
    return state, params, model_state, loss


#: So that an accelerator can free each gradient as soon as it is applied.
_as_one_program = jax.jit(_train_step, static_argnums=(0, 1, 2), donate_argnums=(3, 4, 5))


def _gradients(
    workload: spec.Workload, settings: Settings, *at: Any
) -> tuple[jax.Array, spec.ParameterContainer, spec.ModelAuxiliaryState]:
    smoothing, rate = settings.label_smoothing, settings.dropout_rate
    return jitted_gradients(workload, *at, label_smoothing=smoothing, dropout_rate=rate)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=(3, 4))
def _update(
    workload: spec.Workload,
    settings: Settings,
    update: Callable[..., tuple[optax.Updates, optax.OptState]],
    state: optax.OptState,
    params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    batch: Batch,
    rng: spec.RandomState,
    loss: jax.Array,
    grads: spec.ParameterContainer,
) -> tuple[optax.OptState, spec.ParameterContainer]:
    def loss_at(params: spec.ParameterContainer) -> jax.Array:
        return _gradients(workload, settings, params, model_state, batch, rng)[0]

    extra = {}
    if any(p.kind is p.VAR_KEYWORD for p in inspect.signature(update).parameters.values()):
        # Line searches and Polyak steps need these, and other optimizers ignore them.
        extra = {"value": loss, "grad": grads, "value_fn": loss_at}
    if settings.grad_clip is not None:
        grads, _ = optax.clip_by_global_norm(settings.grad_clip).update(grads, optax.EmptyState())
    updates, state = update(grads, state, params, **extra)
    return state, optax.apply_updates(params, updates)
