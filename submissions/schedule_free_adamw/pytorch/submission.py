"""Schedule-Free AdamW (Defazio et al., 2024).

It takes gradients at y, between the iterate z and the average x, and is evaluated at x.
Training's batch statistics are y's, so x's are measured before each eval, on the clock.
"""

from typing import Any

import torch

from timetrial.submissions import pytorch_statistics, recent_batches, recipe
from timetrial.submissions.baseline_settings import ScheduleFreeSettings as Settings
from timetrial.submissions.pytorch_recipe import backward, fused_adamw, shares_of_peak, trainable
from timetrial.workloads import pytorch_devices, spec

get_batch_size, data_selection = recipe.get_batch_size, recipe.data_selection


class ScheduleFreeAdamW(torch.optim.Optimizer):
    """The algorithm of `optax.contrib.schedule_free_adamw`, for one group of parameters."""

    @torch.no_grad()
    def move_to(self, point: str) -> None:
        """Makes the parameters x or y."""
        (group,) = self.param_groups
        if group["point"] != point:
            beta1, group["point"] = group["betas"][0], point
            weight = 1 - beta1 if point == "y" else 1 - 1 / beta1
            torch._foreach_lerp_(group["params"], self._all("z"), weight)

    @torch.no_grad()
    def step(self, closure: Any = None, share_of_peak: float = 1.0) -> Any:
        (group,) = self.param_groups
        ys, (beta1, beta2) = group["params"], group["betas"]
        group["step"] = step = group["step"] + 1
        for y in ys if step == 1 else ():
            self.state[y] = {"z": y.detach().clone(), "square": torch.zeros_like(y)}
        zs, squares, gradients = self._all("z"), self._all("square"), [y.grad for y in ys]
        rate = group["lr"] * share_of_peak
        weight = min(1, step / group["warmup"]) ** 2
        group["weight_sum"] += weight
        share = weight / group["weight_sum"]

        # The decay is of y, which is beta1 * x + (1 - beta1) * z. AdamW's kernel takes z's part.
        self.move_to("x")
        xs, decay = group["params"], group["weight_decay"]
        settings = {"lr": rate, "eps": group["eps"], "weight_decay": (1 - beta1) * decay}
        # With no momentum the kernel's mean is the gradient, and needs no memory of its own.
        fused_adamw(zs, gradients, gradients, squares, step, beta1=0.0, beta2=beta2, **settings)
        if decay:
            torch._foreach_add_(zs, xs, alpha=-rate * beta1 * decay)
        # In one pass, x moves `share` of the way to z, and y is formed from both.
        torch._foreach_lerp_(xs, zs, 1 - beta1 * (1 - share))
        group["point"] = "y"

    def _all(self, key: str) -> list[torch.Tensor]:
        return [self.state[p][key] for p in self.param_groups[0]["params"]]


def init_optimizer_state(
    workload: spec.Workload,
    model_params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    rng: spec.RandomState,
) -> spec.OptimizerState:
    settings = Settings.of(hyperparameters)
    defaults = {
        "lr": settings.rate(workload),
        "betas": settings.betas,
        "eps": settings.epsilon,
        "weight_decay": settings.weight_decay,
        "warmup": settings.steps(workload)[0],
    }
    start = {"step": 0, "weight_sum": 0.0, "point": "y"}
    return {"optimizer": ScheduleFreeAdamW(trainable(model_params), defaults | start)}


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
    optimizer_state["optimizer"].move_to("y")
    if statistics := optimizer_state.pop("statistics_of_y", None):
        pytorch_statistics.exchange(current_param_container, statistics)
    if recent_batches.are_needed(workload):
        kept, copy = optimizer_state.get("batches", ()), pytorch_statistics.copy_of(batch)
        optimizer_state["batches"] = recent_batches.extended(
            kept, copy, pytorch_devices.world_size()
        )
    settings = Settings.of(hyperparameters)
    loss = backward(workload, settings, current_param_container, batch, rng)
    shares = shares_of_peak(settings.schedule_for(workload))
    optimizer_state["optimizer"].step(share_of_peak=shares(global_step))
    recipe.log_loss(workload, loss, global_step)
    return optimizer_state, current_param_container, model_state


def prepare_for_eval(
    workload: spec.Workload,
    current_param_container: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    optimizer_state: spec.OptimizerState,
    **unused: Any,
) -> spec.UpdateReturn:
    optimizer_state["optimizer"].move_to("x")
    if batches := optimizer_state.get("batches"):
        model, dropout_rate = current_param_container, Settings.of(hyperparameters).dropout_rate
        rates = optimizer_state.setdefault("rates_of_statistics", {})
        found = pytorch_statistics.measure(workload, model, batches, dropout_rate, rates)
        optimizer_state["statistics_of_y"] = pytorch_statistics.exchange(model, found)
    return optimizer_state, current_param_container, model_state
