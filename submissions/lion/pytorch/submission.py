"""Lion (Chen et al., 2023), which moves each weight by the sign of its momentum."""

from typing import Any

import torch

from timetrial.submissions.baseline_settings import LionSettings
from timetrial.submissions.pytorch_recipe import from_settings, moments, trainable
from timetrial.workloads import spec


class Lion(torch.optim.Optimizer):
    """The algorithm of `optax.lion`."""

    def __init__(
        self, workload: spec.Workload, settings: LionSettings, model: torch.nn.Module
    ) -> None:
        own = {"betas": settings.betas, "weight_decay": settings.weight_decay}
        super().__init__(trainable(model), {"lr": settings.rate(workload), **own})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        params, rate, (beta1, beta2) = group["params"], group["lr"], group["betas"]
        (means,), gradients = moments(self, params, "mean"), [p.grad for p in params]
        directions = torch._foreach_lerp(means, gradients, 1 - beta1)
        torch._foreach_sign_(directions)
        torch._foreach_mul_(params, 1 - rate * group["weight_decay"])
        torch._foreach_add_(params, directions, alpha=-rate)
        torch._foreach_lerp_(means, gradients, 1 - beta2)


get_batch_size, init_optimizer_state, data_selection, update_params, prepare_for_eval = (
    from_settings(LionSettings, Lion)
)
