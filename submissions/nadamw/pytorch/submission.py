"""NAdamW, by default with a linear warm-up and a cosine decay to zero."""

from typing import Any

import torch

from timetrial.submissions.pytorch_recipe import from_optimizer, fused_adamw, moments


class NAdamW(torch.optim.Optimizer):
    """The algorithm of `optax.nadamw`. `torch.optim.NAdam` differs: it schedules the momentum."""

    def __init__(
        self,
        params: list[torch.nn.Parameter],
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            params, rate, (beta1, beta2) = group["params"], group["lr"], group["betas"]
            group["step"] = step = group.get("step", 0) + 1
            means, squares = moments(self, params, "mean", "square")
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


get_batch_size, init_optimizer_state, data_selection, update_params, prepare_for_eval = (
    from_optimizer(NAdamW)
)
