"""Muon on the blocks' matrices, with q, k and v apart, and AdamW on the rest."""

import dataclasses
import math
from typing import Any

import torch

from timetrial.submissions.pytorch_gradients import loss_and_gradients
from timetrial.workloads import spec


@dataclasses.dataclass(frozen=True)
class Settings:
    """The self-tuning defaults. A search space may set any of them."""

    learning_rate: float | None = None  # Default: 1 / the model's width, or / 128 if narrower.
    momentum: float = 0.95
    one_minus_beta1: float = 0.1
    beta2: float = 0.99
    weight_decay: float = 0.1
    warmup_factor: float | None = None  # Default: 0.05, or up to 0.25 to last 100 steps.
    step_hint_factor: float = 1.0  # The share of the step hint after which the rate is zero.
    label_smoothing: float = 0.0
    dropout_rate: float = 0.0  # In AlgoPerf's search spaces. This model has no dropout.

    def rate(self, workload: spec.Workload) -> float:
        default = 1 / max(workload.model_width, 128)
        return default if self.learning_rate is None else self.learning_rate

    def warmup(self, steps: int) -> int:
        default = min(max(0.05, 100 / steps), 0.25)
        return max(1, int(steps * (default if self.warmup_factor is None else self.warmup_factor)))


def _matrices(model: torch.nn.Module, gradients: bool = False) -> list[torch.Tensor]:
    """Views of the matrices that Muon orthogonalises, or of their gradients."""
    views: list[torch.Tensor] = []
    for name, p in model.named_parameters():
        if p.ndim == 2 and "embed_tokens" not in name:
            whole: Any = p.grad if gradients else p.detach()
            views += whole.chunk(3) if "w_qkv" in name else [whole]
    return views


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
    steps = max(2, round(settings.step_hint_factor * workload.step_hint))
    warmup = settings.warmup(steps)

    def share_of_peak(step: int) -> float:
        if step < warmup:
            return step / warmup
        return (1 + math.cos(math.pi * min(1, (step - warmup) / max(1, steps - warmup)))) / 2

    peak = settings.rate(workload)
    muon = torch.optim.Muon(
        _matrices(model_params),
        lr=peak,
        momentum=settings.momentum,
        weight_decay=settings.weight_decay,
        adjust_lr_fn="match_rms_adamw",
    )
    adamw = torch.optim.AdamW(
        [p for name, p in model_params.named_parameters() if p.ndim < 2 or "embed_tokens" in name],
        lr=peak,
        betas=(1 - settings.one_minus_beta1, settings.beta2),
        weight_decay=settings.weight_decay,
        fused=True,
    )
    schedulers = [torch.optim.lr_scheduler.LambdaLR(each, share_of_peak) for each in (muon, adamw)]
    return {"muon": muon, "adamw": adamw, "schedulers": schedulers}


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
    loss = loss_and_gradients(workload, current_param_container, batch, rng, smoothing)
    muon, gradients = optimizer_state["muon"], _matrices(current_param_container, gradients=True)
    for matrix, gradient in zip(muon.param_groups[0]["params"], gradients, strict=True):
        matrix.grad = gradient
    for part in (muon, optimizer_state["adamw"], *optimizer_state["schedulers"]):
        part.step()
    muon.zero_grad()
    if workload.metrics_logger is not None and global_step % 10 == 0:
        workload.metrics_logger.append_scalar_metrics({"loss": loss}, global_step)
    return optimizer_state, current_param_container, model_state
