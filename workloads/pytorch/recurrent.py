"""Runs a recurrent layer in parts: in steps to emulate a mode, and in layers for its dropout.

cuDNN's dropout has a generator of its own, which no checkpoint holds. PyTorch builds that again
whenever its CUDA generator is seeded, as it is for every training pass.
"""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from timetrial.common import patching
from timetrial.workloads.pytorch import internals, rounding

KERNELS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def layer_by_layer(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """In this call a kernel gets one layer at a time, and `torch.dropout` comes between them."""
    with _LayerByLayer():
        return forward(*args, **kwargs)


class _LayerByLayer(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in KERNELS:
            return func(*args, **kwargs or {})
        x, *rest = args
        sizes = [rest.pop(0)] if is_packed(args) else []
        state, weights, has_biases, layers, rate, trains, is_two_way, *batch_first = rest
        each, directions, lasts = len(weights) // layers, 1 + is_two_way, []
        for n in range(layers):
            own = slice(n * directions, (n + 1) * directions)
            x, *last = with_loose_weights(
                func,
                torch.dropout(x, rate, trains) if n else x,
                *sizes,
                internals.map_tensors(lambda part, own=own: part[own], state),
                weights[n * each : (n + 1) * each],
                *(has_biases, 1, 0.0, trains, is_two_way, *batch_first),
            )
            lasts.append(last)
        return x, *map(torch.cat, zip(*lasts, strict=True))


def in_steps(name: str, mode: str, *arguments: Any) -> Any:
    """A kernel's result in an emulated mode. Each weight is rounded once for all steps."""

    def rounded(weight: torch.Tensor) -> Any:
        if weight.dtype == torch.float64 or (weight.ndim == 1 and mode == "tf32"):
            return weight
        operand = rounding.operand(weight, mode)
        return _Matrix(operand, mode) if weight.ndim > 1 else operand

    given, place = list(arguments), 2 + is_packed(arguments)
    given[place] = list(map(rounded, given[place]))
    with patching.attributes(torch.backends.mkldnn, enabled=False):
        return internals.recurrent_layer_in_steps(name, is_packed(arguments))(*given)


@dataclasses.dataclass
class _Matrix:
    """Takes over the `F.linear` that it is given to. A function mode would slow every operation."""

    rounded: torch.Tensor
    mode: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        x, matrix, *bias = args
        y = func(rounding.operand(x, matrix.mode), matrix.rounded, *bias)
        return rounding.product(y, matrix.mode)


def is_packed(arguments: Any) -> bool:
    """Whether a kernel's second argument is a packed sequence's sizes, and not the state."""
    return torch.is_tensor(arguments[1]) and not arguments[1].is_floating_point()


def with_loose_weights(kernel: Callable[..., Any], *arguments: Any) -> Any:
    """For weights that aren't one block of memory. cuDNN joins them, and would warn each time."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights are not part of")
        return kernel(*arguments)
