"""Schedule-Free AdamW (Defazio et al., 2024).

It takes gradients at y, between the iterate z and the average x, and is evaluated at x.
"""

import dataclasses
from typing import Any

import torch

from timetrial.submissions.pytorch_gradients import loss_and_gradients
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
        torch._foreach_add_(scales, 1e-8)
        torch._foreach_div_(gradients, scales)
        torch._foreach_add_(gradients, ys, alpha=group["weight_decay"])
        # z steps, x moves `share` of the way to it, and y follows both without x being formed.
        torch._foreach_lerp_(ys, zs, share)
        torch._foreach_add_(ys, gradients, alpha=-rate * (1 - beta1 * (1 - share)))
        torch._foreach_add_(zs, gradients, alpha=-rate)

    def _all(self, key: str) -> list[torch.Tensor]:
        return [self.state[p][key] for p in self.param_groups[0]["params"]]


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
    defaults = {
        "lr": settings.rate(workload),
        "betas": (1 - settings.one_minus_beta1, settings.beta2),
        "weight_decay": settings.weight_decay,
        "warmup": settings.warmup(workload.step_hint),
    }
    start = {"step": 0, "weight_sum": 0.0, "point": "y"}
    return {"optimizer": ScheduleFreeAdamW(model_params.parameters(), defaults | start)}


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
    optimizer_state["optimizer"].move_to("y")
    loss = loss_and_gradients(workload, current_param_container, batch, rng, smoothing)
    optimizer_state["optimizer"].step()
    if workload.metrics_logger is not None and global_step % 10 == 0:
        workload.metrics_logger.append_scalar_metrics({"loss": loss}, global_step)
    return optimizer_state, current_param_container, model_state


def prepare_for_eval(
    current_param_container: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    optimizer_state: spec.OptimizerState,
    **unused: Any,
) -> spec.UpdateReturn:
    optimizer_state["optimizer"].move_to("x")
    return optimizer_state, current_param_container, model_state
