"""Muon on the hidden layers' matrices and convolutions, with q, k, v and an LSTM's gates apart.
AdamW on the rest: embeddings, the output layer, and whatever isn't a matrix."""

import contextlib
import dataclasses
from typing import Any

import torch

from timetrial.submissions import recipe
from timetrial.submissions.pytorch_recipe import backward, warmup_and_cosine
from timetrial.workloads import spec
from timetrial.workloads.pytorch import cpu

get_batch_size, data_selection = recipe.get_batch_size, recipe.data_selection


@dataclasses.dataclass(frozen=True)
class Settings(recipe.Settings):
    """Its default learning rate is twice AdamW's."""

    momentum: float = 0.95


_STACKED = {spec.ParameterType.ATTENTION_QKV: 3, spec.ParameterType.ATTENTION_KV: 2}


def _split(workload: spec.Workload, model: torch.nn.Module) -> tuple[list[Any], list[Any]]:
    """Muon's parameters, each with the number of matrices that it stacks, and AdamW's."""
    hidden, rest = [], []
    for p, (name, kind) in zip(
        model.parameters(), workload.model_params_types.items(), strict=True
    ):
        is_table = kind == spec.ParameterType.EMBEDDING or name.startswith("embedding_chunk")
        is_edge = is_table or workload.is_output_params(name)
        if p.requires_grad and p.ndim > 1 and 1 < len(p) < p.numel() and not is_edge:
            stacked = 4 if "lstm.weight_" in name else _STACKED.get(kind, 1)
            hidden.append((p, 1 if len(p) % stacked else stacked))
        elif p.requires_grad:
            rest.append(p)
    return hidden, rest


def _matrices(hidden: list[Any], gradients: bool = False) -> list[torch.Tensor]:
    """Views with a row for each output, of the parameters or of their gradients."""
    views: list[torch.Tensor] = []
    for p, stacked in hidden:
        # In the order of the memory, so that a channels-last kernel gives a view too.
        columns = sorted(range(1, p.ndim), key=p.stride, reverse=True)
        ordered = (p.grad if gradients else p.detach()).permute(0, *columns)
        views += (ordered.reshape if gradients else ordered.view)(len(p), -1).chunk(stacked)
    return views


class _InFp32(torch.overrides.TorchFunctionMode):
    """PyTorch's Muon orthogonalises in bf16, which is very slow on a device that lacks it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (torch.clone if func is torch.Tensor.bfloat16 else func)(*args, **kwargs or {})


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type != "cpu" or cpu.has_bf16()


def init_optimizer_state(
    workload: spec.Workload,
    model_params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    rng: spec.RandomState,
) -> spec.OptimizerState:
    settings = Settings.of(hyperparameters)
    hidden, rest = _split(workload, model_params)
    shared: Any = {
        "lr": settings.rate(workload, times_width=1),
        "weight_decay": settings.weight_decay,
    }
    # As groups, since either list may be empty.
    muon = torch.optim.Muon(
        [{"params": _matrices(hidden)}],
        momentum=settings.momentum,
        adjust_lr_fn="match_rms_adamw",
        **shared,
    )
    adamw = torch.optim.AdamW(
        [{"params": rest}], betas=settings.betas, eps=settings.epsilon, fused=True, **shared
    )
    schedulers = [warmup_and_cosine(workload, settings, each) for each in (muon, adamw)]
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
    loss = backward(workload, Settings.of(hyperparameters), current_param_container, batch, rng)
    muon, (hidden, _) = optimizer_state["muon"], _split(workload, current_param_container)
    gradients = _matrices(hidden, gradients=True)
    for matrix, gradient in zip(muon.param_groups[0]["params"], gradients, strict=True):
        matrix.grad = gradient
    with contextlib.nullcontext() if _has_bf16(loss.device) else _InFp32():
        muon.step()
    for part in (optimizer_state["adamw"], *optimizer_state["schedulers"]):
        part.step()
    muon.zero_grad()
    recipe.log_loss(workload, loss, global_step)
    return optimizer_state, current_param_container, model_state
