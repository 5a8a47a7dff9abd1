"""AdEMAMix (Pagliardini et al., 2024): AdamW with a second, slow mean of the gradients."""

import math
from typing import Any

import torch

from timetrial.submissions.baseline_settings import AdEMAMixSettings
from timetrial.submissions.pytorch_recipe import (
    adamw_keywords,
    from_settings,
    fused_adamw,
    moments,
    trainable,
)
from timetrial.workloads import spec


class AdEMAMix(torch.optim.Optimizer):
    """The algorithm of `optax.contrib.ademamix`: AdamW's step, and then the slow mean's."""

    def __init__(
        self, workload: spec.Workload, settings: AdEMAMixSettings, model: torch.nn.Module
    ) -> None:
        super().__init__(trainable(model), {"lr": settings.rate(workload), "step": 0})
        self.settings, self.schedule_steps = settings, settings.steps(workload)[1]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,), settings = self.param_groups, self.settings
        group["step"] = step = group["step"] + 1
        params, rate = group["params"], group["lr"]
        means, slow_means, squares = moments(self, params, "mean", "slow_mean", "square")
        gradients = [p.grad for p in params]
        fused_adamw(params, gradients, means, squares, step, lr=rate, **adamw_keywords(settings))

        beta3 = settings.beta3_at(step, self.schedule_steps)
        torch._foreach_lerp_(slow_means, gradients, 1 - beta3)
        # The squares' bias correction goes into two numbers, which saves a pass.
        correction = math.sqrt(1 - settings.beta2**step)
        divisors = torch._foreach_sqrt(squares)
        torch._foreach_add_(divisors, settings.epsilon * correction)
        alpha = settings.alpha_at(step, self.schedule_steps)
        torch._foreach_addcdiv_(params, slow_means, divisors, -rate * alpha * correction)


get_batch_size, init_optimizer_state, data_selection, update_params, prepare_for_eval = (
    from_settings(AdEMAMixSettings, AdEMAMix)
)
