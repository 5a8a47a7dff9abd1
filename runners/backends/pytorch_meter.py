"""Measures a PyTorch trial's layers, and its optimizer's time."""

import collections
import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from timetrial.common import patching, trees
from timetrial.datasets.examples import Batch
from timetrial.runners.backends import interface
from timetrial.runners.backends.interface import Layers, Pass
from timetrial.submissions import pytorch_gradients
from timetrial.workloads import spec
from timetrial.workloads.pytorch import modules, shards
from timetrial.workloads.pytorch.adapter import PyTorchWorkload

# The runner's pass isn't compiled, and so may need more memory than a compiled step.
_PARTS_IF_COMPILED = 4


class Meter(interface.Meter):
    _copy: nn.Module | None = None
    _timer: "_UpdateTimer | None" = None

    def weights(self, params: nn.Module) -> Layers:
        named = modules.unwrap(params).named_parameters()
        return {name: _on_host(p) for name, p in named if p.requires_grad}

    def gradients(self, model: spec.ModelInitState, batch: Batch, smoothing: float) -> Pass:
        """On the reference model, since a pass of the plug-in's own would reach its hooks."""
        own = cast(PyTorchWorkload, self.inspector.workload)
        self._timer = self._timer or _UpdateTimer(model[0], own.device)
        execution, parts = own.execution, own.model
        can_split = not (parts.couples_examples or parts.has_batch_statistics)
        if own.compiled and can_split and own.task.family.has_rows:
            size = -(-len(trees.leaves(batch)[0]) // _PARTS_IF_COMPILED)
            size = min(size, execution.micro_batch_size or size)
            execution = dataclasses.replace(execution, micro_batch_size=size)
        copy_of = self._sharded_copy_of if own.is_sharded else self._copy_of
        with (
            modules.seeded(0, own.device),
            self.inspector.using_reference() as reference,
            patching.attributes(reference, execution=execution, dropout_rate=own.dropout_rate),
            copy_of(model[0], cast(PyTorchWorkload, reference)) as copy,
            torch.enable_grad(),
        ):
            options: Any = {"label_smoothing": smoothing, "dropout_rate": own.dropout_rate}
            placed = reference.to_device(batch)
            lost = reference.format_losses((copy, None), placed)
            grads = pytorch_gradients.gradients(reference, copy, None, placed, None, **options)[1]
            found = {}
            for name, p in copy.named_parameters():
                if p.requires_grad:  # All ranks must exchange the same layers.
                    gradient = grads[name].to_dense() if name in grads else torch.zeros_like(p)
                    if own.device_count > 1 and not own.is_sharded:
                        dist.all_reduce(gradient)
                        gradient = gradient / own.device_count
                    found[name] = _on_host(gradient)
            return found, lost

    @contextlib.contextmanager
    def _copy_of(self, params: nn.Module, reference: PyTorchWorkload) -> Iterator[nn.Module]:
        """It is built once, and holds weights only inside the block."""
        if self._copy is None:
            self._copy = reference.dummy_model()[0]
        source, copy = modules.unwrap(params), self._copy
        try:
            for name, p in copy.named_parameters():
                theirs = source.get_parameter(name)
                whole = getattr(theirs, "full_tensor", theirs.detach)()  # It may be sharded.
                p.data = whole.to(p.dtype, copy=p.requires_grad)  # A layer may edit its own.
            modules.load_buffers(copy, modules.buffers(source))
            yield copy
        finally:
            for p in copy.parameters():
                p.grad, p.data = None, p.new_empty(0)

    @contextlib.contextmanager
    def _sharded_copy_of(
        self, params: nn.Module, reference: PyTorchWorkload
    ) -> Iterator[nn.Module]:
        """As `_copy_of`, since a rank may have no room for the whole model and its gradients."""
        if self._copy is None:
            self._copy = reference.distribute(reference.dummy_model()[0])
        source, copy = modules.unwrap(params), self._copy
        own = {name: shards.local(p) for name, p in copy.named_parameters()}
        try:
            for name, rows in own.items():
                theirs = shards.local(source.get_parameter(name))
                rows.untyped_storage().resize_(theirs.untyped_storage().nbytes())  # With padding.
                rows.copy_(theirs)
            modules.load_buffers(copy, modules.buffers(source))
            yield copy
        finally:
            copy.zero_grad(set_to_none=True)
            for rows in own.values():
                rows.untyped_storage().resize_(0)

    def end_step(self) -> None:
        if self._timer:
            self._timer.end_step()

    def optimizer_sec(self, steps_sec: float, batches: int) -> float | None:
        return self._timer.take_sec() if self._timer else None


class _UpdateTimer:
    """The time from each step's last gradient to the step's end, with no wait for the device."""

    def __init__(self, params: nn.Module, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._hooks: dict[int, RemovableHandle] = {
            number: _on_gradient(p, unserializable_hook(functools.partial(self._note, number)))
            for number, p in enumerate(params.parameters())
            if p.requires_grad
        }
        self._last: tuple[int, Any] | None = None
        self._spans = collections.deque[tuple[Any, Any]]()
        self._total_sec, self._has_missed = 0.0, False

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    def _note(self, number: int, gradient: torch.Tensor) -> None:
        self._last = number, self._now()

    def end_step(self) -> None:
        last, self._last = self._last, None
        if last is None:  # As with torch.func, whose gradients pass no hook.
            self._has_missed = True
            return
        self._spans.append((last[1], self._now()))
        for number in self._hooks.keys() - {last[0]}:  # One hook is enough from now on.
            self._hooks.pop(number).remove()
        self._add_finished()

    def take_sec(self) -> float | None:
        self._add_finished()
        seconds = None if self._has_missed else self._total_sec
        self._total_sec, self._has_missed = 0.0, False
        return seconds

    def _add_finished(self) -> None:
        while self._spans and (not self._on_gpu or self._spans[0][1].query()):
            start, end = self._spans.popleft()
            self._total_sec += start.elapsed_time(end) / 1000 if self._on_gpu else end - start


def _on_gradient(p: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> RemovableHandle:
    """FSDP computes a shard's gradient itself, and calls only the second kind of hook."""
    return (
        p.register_post_accumulate_grad_hook(hook)
        if shards.is_sharded(p)
        else p.register_hook(hook)
    )


def _on_host(tensor: torch.Tensor) -> np.ndarray:
    own = getattr(tensor, "to_local", tensor.detach)().detach()
    own = torch.view_as_real(own) if own.is_complex() else own
    return own.to("cpu", torch.float32, copy=True).numpy().ravel()
