"""Makes a user's complex weights, bf16 weights and sparse gradients work as plain fp32 ones."""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.optim.optimizer import register_optimizer_step_pre_hook


class AsComplex(nn.Module):
    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self.shape = tuple(shape)

    def forward(self, parts: torch.Tensor) -> torch.Tensor:
        return torch.complex(*parts.view(2, *self.shape))


def split_complex(module: nn.Module) -> None:
    """Each becomes a vector of its real parts and then its imaginary ones, as in JAX."""
    places = [
        (layer, name, p, p.shape)
        for layer in module.modules()
        for name, p in layer.named_parameters(recurse=False, remove_duplicate=False)
        if p.dtype == torch.complex64
    ]
    for layer, name, p, shape in places:
        if p.is_complex():  # A tied one comes up twice.
            p.data = torch.stack((p.data.real, p.data.imag)).flatten()
        parametrize.register_parametrization(layer, name, AsComplex(shape), unsafe=True)


class Widened(nn.Module):
    """Gives a bf16 weight in fp32 whenever it is read. Autocast takes a kernel as it is."""

    def __init__(self, is_kernel: bool) -> None:
        super().__init__()
        self.is_kernel = is_kernel

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        is_taken = self.is_kernel and torch.is_autocast_enabled("cuda" if weight.is_cuda else "cpu")
        return weight if is_taken else weight.float()


def widen_bf16(module: nn.Module) -> None:
    """Frozen weights that are stored in bf16 then compute as fp32 ones of the same values would."""
    if all(p.dtype != torch.bfloat16 for p in module.parameters()):
        return
    for layer in list(module.modules()):
        for name, buffer in layer.named_buffers(recurse=False):
            setattr(layer, name, buffer.float() if buffer.dtype == torch.bfloat16 else buffer)
        own = layer.named_parameters(recurse=False, remove_duplicate=False)
        for name, p in [(name, p) for name, p in own if p.dtype == torch.bfloat16]:
            is_kernel = p.ndim > 1 and "weight" in name and not isinstance(layer, nn.EmbeddingBag)
            parametrize.register_parametrization(layer, name, Widened(is_kernel), unsafe=True)
            if isinstance(layer, nn.Embedding):
                layer.register_forward_hook(_in_fp32)


def _in_fp32(layer: nn.Module, inputs: Any, rows: torch.Tensor) -> torch.Tensor:
    return rows.float()


def make_gradients_dense(module: nn.Module, others: Collection[str]) -> None:
    """Those of embedding layers, and of the named parameters."""
    for layer in module.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse:
            layer.sparse = False
            _serve_sparse_adam()
    for name in others:
        module.get_parameter(name).register_post_accumulate_grad_hook(_densify)
        _serve_sparse_adam()


def _densify(p: Any) -> None:
    p.grad = p.grad.to_dense()


@functools.cache
def _serve_sparse_adam() -> None:
    """It takes only sparse gradients, and gets the rows that aren't zero."""

    def sparsify(optimizer: torch.optim.Optimizer, *unused: Any) -> None:
        if isinstance(optimizer, torch.optim.SparseAdam):
            for p in (p for group in optimizer.param_groups for p in group["params"]):
                if p.grad is not None and not p.grad.is_sparse:
                    p.grad = p.grad.to_sparse(1)

    register_optimizer_step_pre_hook(sparsify)
