"""Runs a user's `pytorch_objective`, and finds how several ranks can share its work."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from timetrial.workloads.losses import Outputs
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.pytorch import global_batch, internals, losses, modules
from timetrial.workloads.user.model import TRUE_IN_TRAINING, checked_objective, couples_rows


class WithObjective(nn.Module):
    """The objective is its `forward`, so DDP, the compiler and the precision mode cover it."""

    def __init__(self, model: nn.Module, objective: Callable[..., Outputs]) -> None:
        super().__init__()
        self.model, self.objective = model, objective
        if inspect.ismethod(model.forward):
            names = list(inspect.signature(model.forward).parameters)
            if not set(names).isdisjoint(TRUE_IN_TRAINING):
                model.register_forward_pre_hook(
                    functools.partial(_tell_mode, names), with_kwargs=True
                )

    def forward(self, batch: DeviceBatch) -> Outputs:
        returned = self.objective(self.model, batch)
        return losses.in_fp32(checked_objective(returned, batch, self.training))


def _tell_mode(names: list[str], model: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    left_open = (name for name in names[len(args) :] if name in TRUE_IN_TRAINING)
    return args, dict.fromkeys(left_open, model.training) | kwargs


@torch.no_grad()
def couples_examples(module: WithObjective, batch: DeviceBatch, device: torch.device) -> bool:
    """In the mode that the module is in."""
    rows = global_batch.count_rows(batch) or 0
    return couples_rows(lambda part: _result(module, ((part,), {}), device, rows), batch, rows)


@torch.no_grad()
def layers_to_split(
    module: WithObjective, batch: DeviceBatch, device: torch.device
) -> dict[str, bool]:
    """Each layer with weights that the objective calls, and whether it keeps the rows apart."""
    calls, running = [], list[str]()

    def enter(name: str, layer: nn.Module, *arguments: Any) -> None:
        if not running and any(True for _ in layer.parameters()):
            calls.append((name, layer, arguments))
        running.append(name)

    with contextlib.ExitStack() as stack, modules.spare_buffers(module):
        for name, layer in module.model.named_modules(prefix="model"):
            before = functools.partial(enter, name)
            stack.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(layer.register_forward_hook(lambda *_: running.__delitem__(-1)))
        module(batch)
    found: dict[str, bool] = {}
    for name, layer, arguments in calls:
        found[name] = found.get(name, True) and _is_by_row(layer, arguments, device)
    return found


def _is_by_row(layer: nn.Module, arguments: Any, device: torch.device) -> bool:
    rows = global_batch.count_rows(arguments) or 0
    if rows < 2 or "forward" in vars(layer):
        return False
    half = rows // 2
    last = internals.map_tensors(lambda x: x[-half:] if x.ndim else x, arguments)
    try:
        whole, other = (_result(layer, arguments, device, rows, seed) for seed in (0, 1))
        alone = _result(layer, last, device, half)
        is_coupled = couples_rows(lambda part: _result(layer, part, device, rows), arguments, rows)
    except Exception:  # Then it isn't made for another number of rows.
        return False
    is_random = not np.array_equal(whole, other)
    is_same = is_random or np.abs(whole[-half:] - alone).max() <= 1e-2 * np.abs(whole).max()
    return bool(is_same) and not is_coupled


def _result(
    layer: nn.Module, arguments: Any, device: torch.device, rows: int, seed: int = 0
) -> np.ndarray:
    """All that the layer returns, with a row for each example."""
    args, kwargs = internals.map_tensors(torch.clone, arguments)  # It may edit them in place.
    with modules.seeded(seed, device), modules.spare_buffers(layer):
        outputs = layer(*args, **kwargs)
    if isinstance(layer, WithObjective) and isinstance(outputs, tuple):
        outputs = outputs[0]
    leaves = [x for x in internals.tree_leaves(outputs) if x is not None]
    if not all(torch.is_tensor(x) and x.shape[:1] == (rows,) for x in leaves):
        raise ValueError("an output has no row for each example")
    return torch.cat([x.reshape(rows, -1).float() for x in leaves], 1).cpu().numpy()
