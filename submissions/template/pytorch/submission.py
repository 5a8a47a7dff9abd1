"""A plug-in to copy: SGD with momentum, at a constant learning rate."""

from collections.abc import Iterator

import torch

from timetrial.submissions.pytorch_gradients import gradients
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
    return {"optimizer": torch.optim.SGD(model_params.parameters(), rate, momentum=0.9)}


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
    smoothing = getattr(hyperparameters, "label_smoothing", 0.0)
    loss, _, model_state = gradients(
        workload, current_param_container, model_state, batch, rng, label_smoothing=smoothing
    )
    optimizer_state["optimizer"].step()
    if workload.metrics_logger is not None and global_step % 10 == 0:
        workload.metrics_logger.append_scalar_metrics({"loss": loss}, global_step)
    return optimizer_state, current_param_container, model_state
