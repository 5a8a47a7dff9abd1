"""Splits any model's parameters among the ranks, with FSDP2.

A *block* is a layer whose weights are gathered only while it runs. All other weights are gathered
for the whole pass. Every rank must gather the same weights in the same order, or one block would
get another's numbers. So trial passes find the blocks, and every later pass is held to that order.
"""

import collections
import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.overrides import TorchFunctionMode

from timetrial.common.errors import UsageError
from timetrial.workloads.pytorch import internals, modules, shards

#: The trial passes: whether each trains, and its seed. Each may skip other layers.
_PASSES = ((False, 0), (True, 0), (True, 1), (True, 2))


def shard(
    model: nn.Module, blocks: list[str], device: torch.device, has_unused_parameters: bool
) -> nn.Module:
    """In place. The gradients are gathered, reduced and kept in the parameters' own type."""
    for tensor in (*model.parameters(), *modules.buffers(model).values()):
        tensor.data = tensor.data.contiguous()
        dist.broadcast(tensor.detach(), 0)  # As DDP does, for a model that ignores its seed.
    internals.read_whole_values()
    scalars = [p for p in model.parameters() if p.ndim == 0]  # FSDP2 can't split these.
    assert dist.group.WORLD is not None
    mesh, order = DeviceMesh.from_group(dist.group.WORLD, device.type), _Order(blocks)
    # The root too lets go of its weights, so that between passes the model holds only shards.
    options: Any = {"mesh": mesh, "reshard_after_forward": True, "ignored_params": set(scalars)}
    for name in blocks:
        block = model.get_submodule(name)
        block.register_forward_hook(_without_views)
        fully_shard(block, **options)
        block.register_forward_pre_hook(functools.partial(order.enter, name), prepend=True)
    root: Any = fully_shard(model, **options)
    model.register_forward_pre_hook(order.begin)
    model.register_forward_hook(order.end)
    if trained := [p for p in scalars if p.requires_grad]:
        model.register_forward_hook(functools.partial(_average_after_backward, trained))
    if has_unused_parameters:
        if not hasattr(root, "set_reduce_scatter_unused_params"):
            raise UsageError(
                f"a pass may leave out some of this model's weights, which FSDP in torch "
                f"{torch.__version__} can't reduce. Upgrade torch, or drop --sharding=fsdp."
            )
        root.set_reduce_scatter_unused_params(True)
    # The model's own outputs go to the loss, which edits nothing in place.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
    gc.collect()  # Reference cycles may still hold the whole weights.
    return model


@contextlib.contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """For calls of a model's layers from outside its `forward`. It must have no blocks."""
    with contextlib.ExitStack() as stack:
        if isinstance(model, FSDPModule):
            model.unshard()
            stack.callback(model.reshard)
        yield


@contextlib.contextmanager
def noting_parameters(model: nn.Module) -> Iterator[dict[str, nn.Parameter]]:
    """The parameters that a pass inside computes with, by name. Under FSDP, the gathered ones."""
    found = dict(model.named_parameters())

    def note(*unused: Any) -> None:
        found.update((name, p) for name, p in model.named_parameters() if not shards.is_sharded(p))

    with contextlib.ExitStack() as stack:
        for layer in (layer for layer in model.modules() if isinstance(layer, FSDPModule)):
            stack.enter_context(layer.register_forward_pre_hook(note))
        yield found


def find_blocks(model: nn.Module, run: Callable[[], object], device: torch.device) -> list[str]:
    """The outermost members of the model's lists that can be blocks, in the order of their calls.

    Each pass must call a block once, and nothing outside the block may read or share its weights.
    """
    candidates = {
        f"{path}.{name}".lstrip("."): layer
        for path, parent in model.named_modules()
        if isinstance(parent, nn.ModuleList | nn.Sequential | nn.ModuleDict)
        for name, layer in parent.named_children()
        if any(p.ndim > 1 for p in layer.parameters())
    }
    watch, calls = _Watch(model, candidates), []
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), modules.in_eval_mode(model):
        for trains, seed in _PASSES if candidates else ():
            with modules.seeded(seed, device), modules.spare_buffers(model.train(trains)):
                calls.append(watch.calls_of(run))
    fit = [
        name
        for name in candidates
        if name not in watch.leaky and all(each.count(name) == 1 for each in calls)
    ]
    outermost = {name for name in fit if not any(name.startswith(f"{other}.") for other in fit)}
    orders = {tuple(name for name in each if name in outermost) for each in calls}
    return list(orders.pop()) if len(orders) == 1 else []


class _Watch(TorchFunctionMode):
    """Notes the layers that are called, and those whose weights are used outside their call."""

    def __init__(self, model: nn.Module, layers: dict[str, nn.Module]) -> None:
        super().__init__()
        self._layers, self._calls, self._running = layers, list[str](), list[str]()
        self._owners = collections.defaultdict[int, set[str]](set)
        for name, layer in layers.items():
            for p in layer.parameters():
                self._owners[id(p)].add(name)
        self.leaky = {
            owner
            for path, p in model.named_parameters(remove_duplicate=False)
            for owner in self._owners[id(p)]
            if not path.startswith(f"{owner}.")
        }

    def calls_of(self, run: Callable[[], object]) -> list[str]:
        self._calls = []
        with contextlib.ExitStack() as stack:
            for name, layer in self._layers.items():
                enter = functools.partial(self._enter, name)
                stack.enter_context(layer.register_forward_pre_hook(enter, prepend=True))
                stack.enter_context(layer.register_forward_hook(self._leave))
            with self:
                run()
        return self._calls

    def _enter(self, name: str, *unused: Any) -> None:
        self._calls.append(name)
        self._running.append(name)

    def _leave(self, *unused: Any) -> None:
        self._running.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if any(map(torch.is_tensor, internals.tree_leaves(result))):  # Not a shape or a dtype.
            for value in internals.tree_leaves((args, kwargs)):
                self.leaky |= self._owners.get(id(value), set()).difference(self._running)
        return result


class _Order:
    """Ends the run before a rank gathers another block than the others do."""

    def __init__(self, blocks: list[str]) -> None:
        self._blocks = blocks
        #: None outside the model's call, as when the backward pass computes a block again.
        self._left: collections.deque[str] | None = None

    @torch.compiler.disable
    def begin(self, *unused: Any) -> None:
        self._left = collections.deque(self._blocks)

    @torch.compiler.disable
    def enter(self, name: str, *unused: Any) -> None:
        if self._left is None:
            return
        if not self._left:
            raise _out_of_order(f"called {name} twice")
        if (due := self._left.popleft()) != name:
            raise _out_of_order(f"called {name} in place of {due}")

    @torch.compiler.disable
    def end(self, *unused: Any) -> None:
        left, self._left = self._left, None
        if left:
            raise _out_of_order(f"skipped {left[0]}")


def _out_of_order(what: str) -> UsageError:
    return UsageError(
        f"a pass of the model {what}, and --sharding=fsdp needs the same layers in every pass. "
        "Call the layer each time and mask its result, or drop the flag."
    )


@torch.compiler.disable
def _without_views(block: nn.Module, inputs: Any, outputs: Any) -> Any:
    """An edit of a view in place would remove the hook that gathers for the backward pass."""
    tensors = [x for x in internals.tree_leaves(outputs) if torch.is_tensor(x) and x.requires_grad]
    views = {id(x) for x in tensors if internals.base_of(x) is not None}
    return (
        internals.map_tensors(lambda x: x.clone() if id(x) in views else x, outputs)
        if views
        else None
    )


@torch.compiler.disable
def _average_after_backward(
    scalars: list[nn.Parameter], model: nn.Module, inputs: Any, outputs: Any
) -> None:
    def average() -> None:
        """What earlier passes added is the same on all ranks, so averaging it again is harmless."""
        gradients = torch.stack(
            [torch.zeros_like(p) if p.grad is None else p.grad for p in scalars]
        )
        dist.all_reduce(gradients)
        for p, gradient in zip(scalars, gradients / dist.get_world_size(), strict=True):
            p.grad = gradient.clone()

    for x in internals.tree_leaves(outputs):
        if torch.is_tensor(x) and x.requires_grad:
            x.register_hook(lambda _: internals.after_backward_pass(average))
