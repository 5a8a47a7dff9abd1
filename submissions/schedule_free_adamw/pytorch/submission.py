"""Schedule-Free AdamW (Defazio et al., 2024).

It takes gradients at y, between the iterate z and the average x, and is evaluated at x.
"""

from typing import Any

import torch

from timetrial.submissions import recipe
from timetrial.submissions.pytorch_recipe import backward, trainable
from timetrial.submissions.recipe import Settings
from timetrial.workloads import spec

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
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        ys, (beta1, beta2) = group["params"], group["betas"]
        group["step"] = step = group["step"] + 1
        for y in ys if step == 1 else ():
            self.state[y] = {"z": y.detach().clone(), "square": torch.zeros_like(y)}
        zs, squares, gradients = self._all("z"), self._all("square"), [y.grad for y in ys]
        rate = group["lr"] * min(1, (step - 1) / group["warmup"])
        weight = min(1, step / group["warmup"]) ** 2
        group["weight_sum"] += weight
        share = weight / group["weight_sum"]

        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - beta2)
        scales = torch._foreach_div(squares, 1 - beta2**step)
        torch._foreach_sqrt_(scales)
        torch._foreach_add_(scales, group["eps"])
        torch._foreach_div_(gradients, scales)
        torch._foreach_add_(gradients, ys, alpha=group["weight_decay"])
        # z steps, x moves `share` of the way to it, and y follows both without x being formed.
        torch._foreach_lerp_(ys, zs, share)
        torch._foreach_add_(ys, gradients, alpha=-rate * (1 - beta1 * (1 - share)))
        torch._foreach_add_(zs, gradients, alpha=-rate)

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
    loss = backward(workload, Settings.of(hyperparameters), current_param_container, batch, rng)
    optimizer_state["optimizer"].step()
    recipe.log_loss(workload, loss, global_step)
    return optimizer_state, current_param_container, model_state


def prepare_for_eval(
    current_param_container: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    optimizer_state: spec.OptimizerState,
    **unused: Any,
) -> spec.UpdateReturn:
    optimizer_state["optimizer"].move_to("x")
    return optimizer_state, current_param_container, model_state
