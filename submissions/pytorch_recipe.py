"""What the PyTorch baselines share: the schedule, and all of a step but the update itself."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.adamw import adamw

from timetrial.common.errors import UsageError
from timetrial.submissions import pytorch_average, recipe
from timetrial.submissions.optimizer_arguments import OptimizerArguments
from timetrial.submissions.pytorch_gradients import gradients
from timetrial.submissions.recipe import (
    BaselineSettings,
    Batch,
    PluginFunctions,
    Schedule,
    Settings,
)
from timetrial.submissions.weight_average import with_average
from timetrial.workloads import spec

__all__ = ["backward", "from_optimizer", "scheduler", "trainable", "warmup_and_cosine"]

#: The share of the peak rate, by the share of the decay that has passed.
_DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda passed: (1 + math.cos(math.pi * passed)) / 2,
    "linear": lambda passed: 1 - passed,
    "constant": lambda passed: 1,
    "wsd": lambda passed: 1 - math.sqrt(passed),
}


def from_optimizer(
    optimizer: Callable[..., torch.optim.Optimizer], **fixed: Any
) -> PluginFunctions:
    """Makes a whole plug-in of an optimizer, with the baselines' schedule and clipping.

        get_batch_size, init_optimizer_state, data_selection, update_params, prepare_for_eval = (
            from_optimizer(torch.optim.SGD, momentum=0.9)
        )

    Args:
        optimizer: a `torch.optim.Optimizer` class, or a function that returns an optimizer. It
            gets the trainable parameters, and the peak learning rate as `lr`. If its first
            argument is named `model`, it gets the module instead, to form parameter groups.
        **fixed: values that no hyperparameter may change: the optimizer's keyword arguments, or
            the fields of `recipe.BaselineSettings`.

    Returns:
        `get_batch_size`, `init_optimizer_state`, `data_selection`, `update_params` and
        `prepare_for_eval`. Their hyperparameters are the fields of `recipe.BaselineSettings` and
        the optimizer's keyword arguments.
    """
    if not callable(optimizer):
        raise UsageError(f"from_optimizer takes a class or a function, not {optimizer!r:.40}.")
    names = list(inspect.signature(optimizer).parameters)
    make = _with_keywords(optimizer) if names[1:] == ["defaults"] else optimizer
    arguments = OptimizerArguments(make, fixed, takes_params=True)

    def build(
        workload: spec.Workload, model: torch.nn.Module, hyperparameters: spec.Hyperparameters
    ) -> torch.optim.Optimizer:
        params = model if names[:1] == ["model"] else trainable(model)
        rate = arguments.settings(hyperparameters).rate(workload)
        made = arguments.call(hyperparameters, rate, params)
        if not isinstance(made, torch.optim.Optimizer):
            raise UsageError(f"{arguments.name} must return one torch.optim.Optimizer.")
        return made

    return arguments.get_batch_size, *_plugin(arguments.settings, build)[1:]


def from_settings(
    kind: type[BaselineSettings], make: Callable[..., torch.optim.Optimizer]
) -> PluginFunctions:
    """For a baseline with settings of its own. `make` takes the workload, them and the model."""
    return _plugin(kind.of, lambda workload, model, point: make(workload, kind.of(point), model))


def _plugin(
    settings_of: Callable[[spec.Hyperparameters], BaselineSettings],
    build: Callable[..., torch.optim.Optimizer],
) -> PluginFunctions:
    def init_optimizer_state(
        workload: spec.Workload,
        model_params: spec.ParameterContainer,
        model_state: spec.ModelAuxiliaryState,
        hyperparameters: spec.Hyperparameters,
        rng: spec.RandomState,
    ) -> spec.OptimizerState:
        is_wrapped = isinstance(model_params, torch.nn.parallel.DistributedDataParallel)
        made = build(workload, model_params.module if is_wrapped else model_params, hyperparameters)
        settings = settings_of(hyperparameters)
        return {"optimizer": made, "scheduler": scheduler(workload, settings, made)}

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
        settings, made = settings_of(hyperparameters), optimizer_state["optimizer"]
        losses = []

        def closure() -> torch.Tensor:
            with torch.enable_grad():
                losses.append(backward(workload, settings, current_param_container, batch, rng))
            return losses[-1]

        if _needs_closure(type(made).step):
            made.step(closure)
        else:
            closure()
            made.step()
        optimizer_state["scheduler"].step()
        recipe.log_loss(workload, losses[0], global_step)
        return optimizer_state, current_param_container, model_state

    init, update, prepare_for_eval = with_average(
        pytorch_average.OPERATIONS, settings_of, init_optimizer_state, update_params
    )
    return recipe.get_batch_size, init, recipe.data_selection, update, prepare_for_eval


def _with_keywords(cls: Callable[..., torch.optim.Optimizer]) -> Callable[..., Any]:
    """For a class with `Optimizer`'s own `__init__`, which takes its settings as one dict."""

    def make(params: list[torch.nn.Parameter], **defaults: Any) -> torch.optim.Optimizer:
        return cls(params, defaults)

    make.__name__ = getattr(cls, "__name__", "the optimizer")
    return make


@functools.cache
def _needs_closure(step: Callable[..., object]) -> bool:
    """L-BFGS, for one, computes the loss several times in a step."""
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def trainable(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    """The parameters that aren't frozen."""
    return [p for p in model.parameters() if p.requires_grad]


def scheduler(
    workload: spec.Workload, settings: BaselineSettings, optimizer: torch.optim.Optimizer
) -> torch.optim.lr_scheduler.LambdaLR:
    """A linear warm-up, and then `settings.schedule`. Step the scheduler after the optimizer.

    Args:
        workload: its `step_hint` is the schedule's length.
        settings: gives `schedule`, `warmup_factor`, `decay_factor` and `step_hint_factor`.
        optimizer: each of its groups' `lr` is that group's peak rate.
    """
    shares = shares_of_peak(settings.schedule_for(workload))
    return torch.optim.lr_scheduler.LambdaLR(optimizer, shares)


def warmup_and_cosine(
    workload: spec.Workload, settings: Settings, optimizer: torch.optim.Optimizer
) -> torch.optim.lr_scheduler.LambdaLR:
    """As `scheduler`, for a plug-in whose rate always follows a cosine to zero."""
    shares = shares_of_peak(Schedule.of(*settings.steps(workload)))
    return torch.optim.lr_scheduler.LambdaLR(optimizer, shares)


def shares_of_peak(planned: Schedule) -> Callable[[int], float]:
    """The schedule, as a function of the number of earlier steps."""
    name, warmup, start, end = planned

    def share_of_peak(step: int) -> float:
        if step < start:
            return min(1, step / warmup)
        return _DECAYS[name](min(1, (step - start) / (end - start)))

    return share_of_peak


def backward(
    workload: spec.Workload,
    settings: Settings,
    model: torch.nn.Module,
    batch: Batch,
    rng: spec.RandomState,
) -> torch.Tensor:
    """Returns the loss, and leaves a clipped `.grad` on every parameter that isn't frozen.

    Args:
        settings: gives `grad_clip`, `label_smoothing` and `dropout_rate`.
        workload, model, batch, rng: as `update_params` gets them.
    """
    smoothing, rate = settings.label_smoothing, settings.dropout_rate
    loss, _, _ = gradients(
        workload, model, None, batch, rng, label_smoothing=smoothing, dropout_rate=rate
    )
    params = trainable(model)
    for p in (p for p in params if p.grad is None):  # As in JAX, where the batch didn't use it.
        p.grad = torch.zeros_like(p)
    if settings.grad_clip is not None:
        torch.nn.utils.clip_grad_norm_(params, settings.grad_clip)
    return loss


def moments(
    optimizer: torch.optim.Optimizer, params: list[torch.Tensor], *names: str
) -> list[list[torch.Tensor]]:
    """For each name, the parameters' tensors of that name in the state. They start as zeros."""
    for p in (p for p in params if p not in optimizer.state):
        optimizer.state[p] = {name: torch.zeros_like(p) for name in names}
    return [[optimizer.state[p][name] for p in params] for name in names]


def adamw_keywords(settings: Settings) -> dict[str, float]:
    """Those of `fused_adamw`, but for `lr`."""
    betas = {"beta1": settings.betas[0], "beta2": settings.beta2}
    return betas | {"eps": settings.epsilon, "weight_decay": settings.weight_decay}


def fused_adamw(
    params: list[torch.Tensor],
    gradients: list[torch.Tensor],
    means: list[torch.Tensor],
    squares: list[torch.Tensor],
    step: int,
    **settings: float,
) -> None:
    """AdamW's step of that number, from 1, in one pass over the tensors and with no compiling.

    The settings are `lr`, `beta1`, `beta2`, `eps` and `weight_decay`.
    """
    taken = torch.full((len(params),), step - 1, dtype=torch.float32, device=params[0].device)
    options: Any = {"fused": True, "amsgrad": False, "maximize": False, **settings}
    adamw(params, gradients, means, squares, [], list(taken.unbind()), **options)
