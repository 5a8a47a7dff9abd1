"""A plug-in that draws its batch and does nothing, so that a step's time is the runner's own."""

from typing import Any

from timetrial.workloads import spec


def get_batch_size(workload_name: str) -> None:
    """`bench` sets it."""


def init_optimizer_state(*unused: Any) -> spec.OptimizerState:
    return {}


def data_selection(workload: spec.Workload, input_queue: Any, *unused: Any) -> Any:
    return next(input_queue)


def update_params(
    current_param_container: spec.ParameterContainer,
    optimizer_state: spec.OptimizerState,
    train_state: Any,  # Named, so that building it is measured too.
    **unused: Any,
) -> spec.UpdateReturn:
    return optimizer_state, current_param_container, None
