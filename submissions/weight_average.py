"""Makes a plug-in's evals use a moving average of its weights, if `ema_decay` is set.

Training goes on from the weights that it left, bit for bit, however often it is evaluated.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from timetrial.common.errors import UsageError
from timetrial.submissions.recipe import BaselineSettings, Batch
from timetrial.workloads import spec

#: `weights`, and what the framework keeps beside them. A plain dict, as checkpoints store it.
Average = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Operations:
    """One framework's functions. They change the `Average` in place."""

    start: Callable[[spec.ParameterContainer], Average]
    #: Moves the average this share of the way to the parameters.
    add: Callable[[Average, spec.ParameterContainer, float], None]
    #: Each takes the average, the workload, the parameters and the model state, and returns the
    #: last two. `for_step` also takes the batch, and `for_eval` the dropout rate and a key.
    for_step: Callable[..., spec.ModelInitState]
    for_eval: Callable[..., spec.ModelInitState]


def with_average(
    operations: Operations,
    settings_of: Callable[[spec.Hyperparameters], BaselineSettings],
    init: Callable[..., spec.OptimizerState],
    update: Callable[..., spec.UpdateReturn],
) -> tuple[
    Callable[..., spec.OptimizerState],
    Callable[..., spec.UpdateReturn],
    Callable[..., spec.UpdateReturn],
]:
    """Returns `init_optimizer_state`, `update_params` and `prepare_for_eval`."""

    def init_optimizer_state(
        workload: spec.Workload,
        model_params: spec.ParameterContainer,
        model_state: spec.ModelAuxiliaryState,
        hyperparameters: spec.Hyperparameters,
        rng: spec.RandomState,
    ) -> spec.OptimizerState:
        state = init(workload, model_params, model_state, hyperparameters, rng)
        if settings_of(hyperparameters).ema_decay is None:
            return state
        return state, operations.start(model_params)

    def update_params(
        workload: spec.Workload,
        current_param_container: spec.ParameterContainer,
        model_state: spec.ModelAuxiliaryState,
        hyperparameters: spec.Hyperparameters,
        batch: Batch,
        optimizer_state: spec.OptimizerState,
        global_step: int,
        rng: spec.RandomState,
        eval_results: object = None,
        **unused: object,
    ) -> spec.UpdateReturn:
        model = (current_param_container, model_state)
        if (decay := settings_of(hyperparameters).ema_decay) is None:
            return update(
                workload, *model, hyperparameters, batch, optimizer_state, global_step, rng
            )
        state, average = optimizer_state
        if eval_results and not average.get("was_evaluated"):
            raise UsageError("ema_decay needs the prepare_for_eval that from_optimizer returns.")
        model = operations.for_step(average, workload, *model, batch)
        state, params, model_state = update(
            workload, *model, hyperparameters, batch, state, global_step, rng
        )
        # With Adam's bias correction, so that the initial weights have no part in the average.
        operations.add(average, params, (1 - decay) / (1 - decay ** (global_step + 1)))
        return (state, average), params, model_state

    def prepare_for_eval(
        workload: spec.Workload,
        current_param_container: spec.ParameterContainer,
        model_state: spec.ModelAuxiliaryState,
        hyperparameters: spec.Hyperparameters,
        optimizer_state: spec.OptimizerState,
        rng: spec.RandomState,
        **unused: object,
    ) -> spec.UpdateReturn:
        settings, model = settings_of(hyperparameters), (current_param_container, model_state)
        if settings.ema_decay is not None:
            _, average = optimizer_state
            average["was_evaluated"] = True
            model = operations.for_eval(average, workload, *model, settings.dropout_rate, rng)
        return optimizer_state, *model

    return init_optimizer_state, update_params, prepare_for_eval
