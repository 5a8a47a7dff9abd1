"""Computes a checkpointed block again as it was computed the first time.

That happens in the backward pass, which a plug-in starts, outside the model's call and its mode.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch.utils import checkpoint

from timetrial.workloads.pytorch import internals

_MakeContext = Callable[[], contextlib.AbstractContextManager[Any]]
_in_force: list[_MakeContext] = []


@contextlib.contextmanager
def repeating(make: _MakeContext) -> Iterator[None]:
    """Enters `make()`, now and whenever a block that is checkpointed inside is computed again."""
    if torch.compiler.is_compiling():  # The graph recomputes what was traced.
        with make():
            yield
        return
    _in_force.append(make)
    try:
        with make():
            yield
    finally:
        _in_force.pop()


def _as_now(function: Callable[..., Any]) -> Callable[..., Any]:
    makers = tuple(_in_force)

    def call(*arguments: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for make in makers:
                stack.enter_context(repeating(make))
            return function(*arguments)

    return call


@functools.cache
def follow_checkpoints() -> None:
    """Those of `torch.utils.checkpoint`, which its wrappers and Hugging Face's models call."""
    internals.wrap_recomputations(_as_now)
    reentrant: Any = checkpoint.CheckpointFunction
    stock = reentrant.apply

    def apply(function: Any, keeps_draws: bool, *inputs: Any) -> Any:
        """The reentrant form gives a block's weights no gradient if its inputs need none. It also
        hides them from DDP, and from a plug-in's `autograd.grad`."""
        if not _in_force:
            return stock(function, keeps_draws, *inputs)
        options: Any = {"preserve_rng_state": keeps_draws, "early_stop": False}
        return checkpoint.checkpoint(function, *inputs, use_reentrant=False, **options)

    reentrant.apply = staticmethod(apply)


@contextlib.contextmanager
def finding_functions(names: set[str]) -> Iterator[None]:
    """Around a backward pass: adds the autograd functions that record a graph in it, which are
    hand-written checkpoints. By name, since each model may define their classes anew."""

    def note(saved: torch.Tensor) -> torch.Tensor:
        names.add(type(internals.running_node()).__name__)
        return saved.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        yield


def follow_functions(names: Collection[str]) -> None:
    """Those that `finding_functions` found."""
    for function in torch.autograd.Function.__subclasses__():
        if f"{function.__name__}Backward" in names:
            internals.wrap_backward(function, _with_autocast_as_now)


def _with_autocast_as_now(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Autocast is for the block, and would spoil the backward pass that the function then runs."""
    kind = "cuda" if torch.is_autocast_enabled("cuda") else "cpu"
    dtype = torch.get_autocast_dtype(kind)
    autocast = functools.partial(torch.amp.autocast, kind, dtype, cache_enabled=False)
    is_on = torch.is_autocast_enabled(kind)

    def call(*arguments: Any) -> Any:
        with autocast(is_on), internals.around_backward_passes(autocast(False)):
            return backward(*arguments)

    return _as_now(call)
