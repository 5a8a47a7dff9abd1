"""Narrow optimizer state and bf16 weights in PyTorch. `jax_formats` mirrors it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook as after_each_step
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_each_step

from timetrial.submissions import optimizer_formats
from timetrial.submissions.optimizer_formats import BLOCK_SIZE, KEPT_IN_FP32, LEAST_SIZE, LOW_BITS
from timetrial.submissions.pytorch_recipe import trainable
from timetrial.workloads import spec
from timetrial.workloads.pytorch import shards


@dataclasses.dataclass
class Narrow:
    """A tensor of the state between steps. It is no tuple, which `load_state_dict` would cast."""

    #: bf16 numbers or 8-bit codes, with the tensor's shape and strides.
    values: torch.Tensor
    #: Each block's largest magnitude, negated if the block has a negative number. None for bf16.
    scales: torch.Tensor | None


def narrow(x: torch.Tensor, name: str) -> Narrow:
    if name == "bf16":
        return Narrow(x.bfloat16(), None)
    _, limits, guesses = _code(x.device)
    blocks = _blocks(x)
    least = blocks.amin(1, keepdim=True)
    largest, is_signed = torch.maximum(blocks.amax(1, keepdim=True), -least), least < 0
    shares = blocks / torch.where(largest == 0, 1, largest)
    upper_bits = (shares.view(torch.int32) >> 16).bitwise_and_(LOW_BITS)
    places = _look_up(guesses, upper_bits.add_(is_signed.int() << 16))
    places += shares >= _look_up(limits, places)
    codes = _shaped_like(x, places.bitwise_and_(255).to(torch.uint8))
    return Narrow(codes, torch.where(is_signed, -largest, largest))


def widen(held: Narrow) -> torch.Tensor:
    if held.scales is None:
        return held.values.float()
    places = _blocks(held.values).int().add_((held.scales < 0).int() << 8)
    levels = _look_up(_code(places.device)[0], places)
    return _shaped_like(held.values, levels.mul_(held.scales.abs()))


@functools.cache
def _code(device: torch.device) -> list[torch.Tensor]:
    return [torch.tensor(table, device=device) for table in optimizer_formats.code()]


def _look_up(table: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    return table.index_select(0, places.view(-1)).view(places.shape)


def _blocks(x: torch.Tensor) -> torch.Tensor:
    flat, padding = x.reshape(-1).contiguous(), -x.numel() % BLOCK_SIZE
    return (F.pad(flat, (0, padding)) if padding else flat).view(-1, BLOCK_SIZE)


def _shaped_like(x: torch.Tensor, blocks: torch.Tensor) -> torch.Tensor:
    """With its strides too, since a fused kernel goes through its tensors in memory's order."""
    if x.is_contiguous() and x.numel() == blocks.numel():
        return blocks.view(x.shape)
    values = blocks.view(-1)[: x.numel()].view(x.shape)
    return torch.empty_like(x, dtype=blocks.dtype).copy_(values)


def _replace(part: Any, change: Callable[[Any], Any]) -> Any:
    """Changes the tensors in nested dicts and lists in place, so that memory holds one of each."""
    if isinstance(part, dict | list):
        for key in list(part) if isinstance(part, dict) else range(len(part)):
            if not (isinstance(key, str) and key in KEPT_IN_FP32):
                part[key] = _replace(part[key], change)
        return part
    if type(part) is tuple:
        return tuple(_replace(item, change) for item in part)
    return change(part)


class _Hooks:
    """An optimizer's state is wide only within its `step`, which may call another's."""

    def __init__(self, name: str) -> None:
        self._name, self._depth, self.has_narrowed = name, 0, False
        self._widened: list[torch.optim.Optimizer] = []

    def before(self, optimizer: torch.optim.Optimizer, *unused: object) -> None:
        self._depth += 1
        self._widened.append(optimizer)
        _replace(optimizer.state, lambda x: widen(x) if isinstance(x, Narrow) else x)

    def after(self, *unused: object) -> None:
        self._depth -= 1
        while self._widened and not self._depth:
            _replace(self._widened.pop().state, self._narrowed)

    def _narrowed(self, x: Any) -> Any:
        is_plain = (type(x) is torch.Tensor or shards.is_sharded(x)) and x.layout == torch.strided
        if not (is_plain and x.dtype == torch.float32 and x.numel() >= LEAST_SIZE[self._name]):
            return x
        self.has_narrowed = True
        return narrow(x.detach(), self._name)


def _update(
    step: Callable[[], spec.UpdateReturn], model: torch.nn.Module, name: str, was_narrow: bool
) -> tuple[spec.UpdateReturn, bool | None]:
    hooks, before = _Hooks(name), None if was_narrow else _sums(model)
    with before_each_step(hooks.before), after_each_step(hooks.after):
        returned = step()
    if was_narrow or hooks.has_narrowed:
        return returned, True
    # An optimizer makes its state in its first step, which may have been skipped.
    return returned, None if _sums(returned[1]) == before else False


def _sums(model: torch.nn.Module) -> list[float]:
    return [p.detach().sum(dtype=torch.float64).item() for p in trainable(model)]


def rounded(x: torch.Tensor, stream: int | None = None) -> torch.Tensor:
    """To the nearest bf16 value, or with a `stream` to one of the two nearest, without bias."""
    if stream is None:
        return x.bfloat16().float()
    counters = torch.arange(x.numel(), dtype=torch.int32, device=x.device).view(x.shape) + stream
    bits = (x.view(torch.int32) + optimizer_formats.noise(counters)).bitwise_and_(~LOW_BITS)
    return torch.where(x.isnan(), x, bits.view(torch.float32))


def _new_remainders(model: torch.nn.Module) -> list[torch.Tensor]:
    return [torch.zeros_like(p, dtype=torch.bfloat16) for p in trainable(model)]


@torch.no_grad()
def _round_weights(
    model: torch.nn.Module, remainders: Any, name: str, rng: spec.RandomState
) -> tuple[torch.nn.Module, Any]:
    key = np.asarray(rng, np.uint32).view(np.int32)
    for number, p in enumerate(trainable(model)):
        if name == "bf16_kahan":
            whole = p.float() + remainders[number]
            remainders[number].copy_(whole - p.copy_(rounded(whole)))
        elif name == "bf16_stochastic":
            own, stream = shards.local(p), optimizer_formats.stream_of(key, number)
            # A shard draws what its rows of the whole weight would. The sum wraps, as counters do.
            own.copy_(rounded(own.float(), (stream + np.int32(shards.offset(p))).item()))
        else:
            p.copy_(rounded(p))
    return model, remainders


OPERATIONS = optimizer_formats.Operations(_new_remainders, _round_weights, _update)
