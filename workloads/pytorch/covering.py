"""Finds the layers that an 8 or 4-bit mode covers, in a model that knows nothing of the mode.

A layer is a product of a weight with something else. A weight is a parameter, or what the model
computes from parameters and constants alone, such as a transpose, a slice or a normalised copy.
"""

import math
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from timetrial.workloads.precision import Policy
from timetrial.workloads.pytorch import internals, quantised

_CONSTANTS = ("ones", "zeros", "full", "eye", "arange", "tensor")
#: These take only a type or a shape from their second tensor.
_OF_THE_FIRST = ("to", "type_as", "view_as", "reshape_as")
_MATMULS = ("matmul", "__matmul__", "mm", "linalg_matmul")
_NAMED_PADDINGS = ("same", "valid")
#: By name, with whether it is transposed.
CONVOLUTIONS = {f"conv{kind}{n}d": bool(kind) for kind in ("", "_transpose") for n in (1, 2, 3)}


class Mode(TorchFunctionMode):
    """For one call of the model. `names` are those of the parameters that may be covered."""

    def __init__(self, policy: Policy, model: nn.Module, names: Collection[str]) -> None:
        super().__init__()
        assert policy.recipe
        self._policy, self._recipe, parameters = (
            policy,
            policy.recipe,
            dict(model.named_parameters()),
        )
        self._allowed = {id(p) for name, p in parameters.items() if name in names}
        #: The matrices that each weight is made from. A constant or a vector has none.
        self._sources: Any = WeakTensorKeyDictionary()
        self._sources.update((buffer, ()) for buffer in model.buffers())
        self._sources.update((p, (p,) if p.ndim > 1 else ()) for p in parameters.values())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "multi_head_attention_forward":
            with self:
                return internals.multi_head_attention_in_parts(*args, **kwargs)
        if "out" not in kwargs and (result := self._layer(name, args, kwargs)) is not None:
            return result
        result = func(*args, **kwargs)
        self._follow(name, args[:1] if name in _OF_THE_FIRST else (*args, *kwargs.values()), result)
        return result

    def _follow(self, name: str, arguments: tuple[Any, ...], result: Any) -> None:
        made = _tensors([arguments[0] if name == "__setitem__" else result])
        given = [x for x in _tensors(arguments) if x.ndim] if made else []
        is_weight = all(x in self._sources for x in given) if given else name in _CONSTANTS
        if is_weight and not name.startswith("rand"):
            is_new = name.startswith("new_") or name.endswith("_like")
            found = {} if is_new else {id(p): p for x in given for p in self._sources[x]}
            self._sources.update((x, tuple(found.values())) for x in made)
        elif name.endswith("_"):  # It may have written an activation into a weight's copy.
            for x in made:
                self._sources.pop(x, None)

    def _layer(self, name: str, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
        """The result, if this call is a covered layer."""
        if name == "linear":
            given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            y = self._einsum("...i,oi->...o", given["input"], given["weight"])
            return _plus(y, given.get("bias"))
        if name in _MATMULS and len(args) == 2:
            y = self._einsum("...i,io->...o", *args)
            on_the_left = "oi,...in->...on" if args[1].ndim > 1 else "oi,i->o"
            return self._einsum(on_the_left, *args) if y is None else y
        if name == "addmm" and len(args) == 3 and not kwargs:
            return _plus(self._einsum("ni,io->no", *args[1:]), args[0])
        if name == "einsum" and len(operands := _tensors(args[1:])) == 2 and "->" in args[0]:
            return self._einsum(args[0].replace(" ", ""), *operands)
        if name in CONVOLUTIONS:
            return self._convolution(CONVOLUTIONS[name], args, kwargs)
        return None

    def _covers(self, x: torch.Tensor, weight: torch.Tensor) -> bool:
        sources = self._sources.get(weight)
        if not sources or self._sources.get(x) or not x.numel():
            return False
        # A model keeps a part out of the mode by turning autocast off there.
        return (
            torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")
            and all(id(p) in self._allowed for p in sources)
            and {x.dtype, weight.dtype} <= {torch.float32, torch.bfloat16}
        )

    def _einsum(self, equation: str, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor | None:
        of_x, of_weight, of_result = equation.replace("->", ",").split(",")
        if self._covers(weight, x):
            x, weight, of_x, of_weight = weight, x, of_weight, of_x
        if "." in of_weight or len(of_weight) != weight.ndim or not self._covers(x, weight):
            return None
        summed = "".join(label for label in of_weight if label in of_x)
        new = "".join(label for label in of_weight if label not in of_x)
        kept = "".join(label for label in of_x if label not in summed)
        sizes = [[weight.shape[of_weight.index(label)] for label in part] for part in (new, summed)]
        sides = [math.prod(part) for part in sizes]
        if sorted(kept + new) != sorted(of_result) or not self._recipe.fits(sides):
            return None
        x, matrix = _ordered(x, of_x, kept + summed), _ordered(weight, of_weight, new + summed)
        x = x.reshape(*x.shape[: x.ndim - len(summed)], sides[1])
        y = quantised.linear(x, matrix.reshape(sides), self._policy, self._sources[weight])
        return _ordered(y.reshape(*y.shape[:-1], *sizes[0]), kept + new, of_result)

    def _convolution(self, is_transposed: bool, args: Any, kwargs: Any) -> torch.Tensor | None:
        last = ("output_padding", "groups", "dilation") if is_transposed else ("dilation", "groups")
        keys = ("input", "weight", "bias", "stride", "padding", *last)
        given = dict(zip(keys, args, strict=False)) | kwargs
        x, weight, bias = given["input"], given["weight"], given.get("bias")
        is_plain = given.get("groups", 1) == 1 and self._recipe.fits(weight.shape[:2])
        if not (is_plain and self._covers(x, weight)):
            return None
        window, is_single = weight.shape[2:], x.ndim < weight.ndim

        def for_each_axis(key: str, default: int) -> list[int]:
            value = given.get(key, default)
            value = 0 if value in _NAMED_PADDINGS else value
            values = [value] if isinstance(value, int) else list(value)
            return values * (len(window) // len(values))

        gaps = for_each_axis("dilation", 1)
        if given.get("padding") == "same":
            totals = [gap * (size - 1) for gap, size in zip(gaps, window, strict=True)]
            x = F.pad(x, [side for n in reversed(totals) for side in (n // 2, n - n // 2)])
        stride, padding = for_each_axis("stride", 1), for_each_axis("padding", 0)
        extra = for_each_axis("output_padding", 0)
        kind = quantised.Convolution(stride, padding, gaps, is_transposed, extra, 1)
        x, sources = x[None] if is_single else x, self._sources[weight]
        y = quantised.product(kind, x, weight, self._policy, sources)
        bias = None if bias is None else bias.view(-1, *[1] * len(window))
        return _plus(y[0] if is_single else y, bias)


def _ordered(x: torch.Tensor, labels: str, wanted: str) -> torch.Tensor:
    if labels == wanted:
        return x
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        return torch.einsum(f"{labels}->{wanted}", x)


def _plus(y: torch.Tensor | None, bias: torch.Tensor | None) -> torch.Tensor | None:
    return y if y is None or bias is None else y + bias.to(y.dtype)


def _tensors(values: Any) -> list[torch.Tensor]:
    lists = (each if isinstance(each, list | tuple) else (each,) for each in values)
    return [x for each in lists for x in each if isinstance(x, torch.Tensor)]
