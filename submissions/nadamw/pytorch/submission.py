"""NAdamW with a linear warm-up and a cosine decay to zero."""

from typing import Any

import torch

from timetrial.submissions import recipe
from timetrial.submissions.pytorch_recipe import backward, fused_adamw, trainable, warmup_and_cosine
from timetrial.submissions.recipe import Settings
from timetrial.workloads import spec

get_batch_size, data_selection = recipe.get_batch_size, recipe.data_selection


class NAdamW(torch.optim.Optimizer):
    """The algorithm of `optax.nadamw`. `torch.optim.NAdam` differs: it schedules the momentum."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            params, rate, (beta1, beta2) = group["params"], group["lr"], group["betas"]
            group["step"] = step = group.get("step", 0) + 1
            for p in params if step == 1 else ():
                self.state[p] = {"mean": torch.zeros_like(p), "square": torch.zeros_like(p)}
            means, squares = ([self.state[p][key] for p in params] for key in ("mean", "square"))
            gradients = [p.grad for p in params]

            # Nesterov's look-ahead is a weighted sum of the new mean and the gradient. That sum is
            # a multiple of AdamW's mean under a smaller beta1, so AdamW's kernel can take the step.
            of_mean, of_gradient = (
                beta1 / (1 - beta1 ** (step + 1)),
                (1 - beta1) / (1 - beta1**step),
            )
            smaller = beta1 * of_mean / (of_mean + of_gradient)
            multiple = (of_mean + of_gradient) * (1 - smaller**step)
            fused_adamw(
                params,
                gradients,
                means,
                squares,
                step,
                lr=rate * multiple,
                beta1=smaller,
                beta2=beta2,
                eps=group["eps"],
                weight_decay=group["weight_decay"] / multiple,
            )
            if beta1:  # The kernel left the look-ahead, and the next step needs the mean itself.
                torch._foreach_lerp_(means, gradients, -of_gradient / of_mean)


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
    }
    optimizer = NAdamW(trainable(model_params), defaults)
    return {"optimizer": optimizer, "scheduler": warmup_and_cosine(workload, settings, optimizer)}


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
    loss = backward(workload, Settings.of(hyperparameters), current_param_container, batch, rng)
    optimizer_state["optimizer"].step()
    optimizer_state["scheduler"].step()
    recipe.log_loss(workload, loss, global_step)
    return optimizer_state, current_param_container, model_state
