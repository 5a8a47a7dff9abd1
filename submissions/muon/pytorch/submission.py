"""Muon on the hidden layers' matrices and convolutions, with q, k, v and an LSTM's gates apart.
AdamW on the rest: embeddings, the output layer, and whatever isn't a matrix."""

import collections
import functools
import math
from typing import Any, cast

import torch

from timetrial.submissions import pytorch_average, recipe
from timetrial.submissions.baseline_settings import MuonSettings as Settings
from timetrial.submissions.pytorch_matrices import BATCH_NUMBERS, map_shared, split
from timetrial.submissions.pytorch_recipe import backward, scheduler
from timetrial.submissions.weight_average import with_average
from timetrial.workloads import spec
from timetrial.workloads.adapter import Adapter
from timetrial.workloads.pytorch import cpu, shards

get_batch_size, data_selection = recipe.get_batch_size, recipe.data_selection


def _matrices(hidden: list[Any], gradients: bool = False) -> list[torch.Tensor]:
    """Views with a row for each output, of the parameters or of their gradients."""
    views: list[torch.Tensor] = []
    for p, stacked in hidden:
        # In the order of the memory, so that a channels-last kernel gives a view too.
        columns = sorted(range(1, p.ndim), key=p.stride, reverse=True)
        ordered = (p.grad if gradients else p.detach()).permute(0, *columns)
        views += (ordered.reshape if gradients else ordered.view)(len(p), -1).chunk(stacked)
    return views


class Muon(torch.optim.Muon):
    """PyTorch's algorithm and state, with Nesterov's momentum and `match_rms_adamw`.

    Matrices of one shape are orthogonalised together, and each by one rank. It uses up `.grad`.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        matrices, rate, momentum = group["params"], group["lr"], group["momentum"]
        if not matrices:
            return
        for matrix in () if self.state else matrices:
            self.state[matrix] = {"momentum_buffer": torch.zeros_like(matrix)}
        means = [self.state[matrix]["momentum_buffer"] for matrix in matrices]
        gradients = [matrix.grad for matrix in matrices]
        torch._foreach_lerp_(means, gradients, 1 - momentum)
        torch._foreach_lerp_(gradients, means, momentum)
        torch._foreach_mul_(matrices, 1 - rate * group["weight_decay"])

        def orthogonalised(batch: list[Any]) -> torch.Tensor:
            return _orthogonalised(torch.stack([matrix.grad for matrix in batch]), group)

        for batch, update in map_shared(orthogonalised, matrices, torch.bfloat16):
            scale = 0.2 * math.sqrt(max(batch[0].shape))
            torch._foreach_add_(batch, update.float().unbind(), alpha=-rate * scale)


class ShardedMuon(torch.optim.Optimizer):
    """The same under `--sharding=fsdp`, where a rank has some rows of each parameter.

    One rank gathers a parameter's direction, orthogonalises it, and sends each rank its rows.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        params, rate, momentum = group["params"], group["lr"], group["momentum"]
        if not params:
            return
        for p in () if self.state else params:
            self.state[p] = {"momentum_buffer": torch.zeros_like(p)}
        means = [shards.local(self.state[p]["momentum_buffer"]) for p in params]
        gradients = [shards.local(p.grad) for p in params]
        torch._foreach_lerp_(means, gradients, 1 - momentum)
        torch._foreach_lerp_(gradients, means, momentum)
        torch._foreach_mul_([shards.local(p) for p in params], 1 - rate * group["weight_decay"])

        by_shape = collections.defaultdict(list)
        for p, stacked in zip(params, group["stacked"], strict=True):
            by_shape[p.shape, stacked].append(p)
        sent_as = torch.bfloat16 if _has_bf16(params[0].device) else torch.float32
        for (shape, stacked), alike in by_shape.items():
            matrix = (shape[0] // stacked, shape[1:].numel())
            each = functools.partial(_orthogonalised_as, matrix, group)
            updates = shards.map_whole(each, [p.grad for p in alike], sent_as, BATCH_NUMBERS)
            for p, update in zip(alike, updates, strict=True):
                shards.local(p).add_(update, alpha=-rate * 0.2 * math.sqrt(max(matrix)))


def _orthogonalised_as(
    matrix: tuple[int, int], group: dict[str, Any], stack: torch.Tensor
) -> torch.Tensor:
    return _orthogonalised(stack.reshape(-1, *matrix), group).view(stack.shape)


def _orthogonalised(batch: torch.Tensor, group: dict[str, Any]) -> torch.Tensor:
    """Newton-Schulz, with a result in bf16. It multiplies in fp32 where bf16 would be very slow."""
    (a, b, c), is_tall = group["ns_coefficients"], batch.shape[1] > batch.shape[2]
    x = batch.bfloat16() if _has_bf16(batch.device) else batch
    x = x.mT if is_tall else x
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).bfloat16().contiguous()


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type != "cpu" or cpu.has_bf16()


def _init(
    workload: spec.Workload,
    model_params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    rng: spec.RandomState,
) -> spec.OptimizerState:
    settings = Settings.of(hyperparameters)
    hidden, rest = split(workload, model_params)
    shared: Any = {
        "lr": settings.rate(workload),
        "weight_decay": settings.weight_decay,
    }
    # As groups, since either list may be empty.
    is_fsdp = cast(Adapter, workload).execution.sharding == "fsdp"
    muon: torch.optim.Optimizer = Muon(
        [{"params": [] if is_fsdp else _matrices(hidden)}],
        momentum=settings.momentum,
        adjust_lr_fn="match_rms_adamw",
        **shared,
    )
    if is_fsdp:  # On one device too, so that its state can resume on any number.
        group = {"params": [p for p, _ in hidden], "stacked": [count for _, count in hidden]}
        muon = ShardedMuon([group], muon.defaults)
    adamw = torch.optim.AdamW(
        [{"params": rest}], betas=settings.betas, eps=settings.epsilon, fused=True, **shared
    )
    schedulers = [scheduler(workload, settings, each) for each in (muon, adamw)]
    return {"muon": muon, "adamw": adamw, "schedulers": schedulers}


def _update(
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
    if isinstance(muon := optimizer_state["muon"], Muon):
        gradients = _matrices(split(workload, current_param_container)[0], gradients=True)
        for matrix, gradient in zip(muon.param_groups[0]["params"], gradients, strict=True):
            matrix.grad = gradient
    for part in (muon, optimizer_state["adamw"], *optimizer_state["schedulers"]):
        part.step()
    muon.zero_grad()
    recipe.log_loss(workload, loss, global_step)
    return optimizer_state, current_param_container, model_state


init_optimizer_state, update_params, prepare_for_eval = with_average(
    pytorch_average.OPERATIONS, Settings.of, _init, _update
)
