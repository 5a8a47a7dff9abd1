"""The referee's view of a PyTorch model, whose modules a plug-in can hook, wrap and edit."""

import contextlib
import functools
import inspect
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from timetrial.common import generators, trees
from timetrial.common.errors import UsageError
from timetrial.datasets.examples import Batch
from timetrial.runners.backends import interface
from timetrial.workloads import spec
from timetrial.workloads.adapter import Adapter
from timetrial.workloads.pytorch import internals, modules, numerics
from timetrial.workloads.pytorch.adapter import PyTorchWorkload
from timetrial.workloads.pytorch.modules import unwrap

_SIGNATURE = inspect.signature(PyTorchWorkload.model_fn)


class Inspector(interface.Inspector):
    libraries = (torch, F, torch.linalg)
    _is_waiting = False
    _witness: Callable[..., Any] | None = None

    def shapes(self, params: nn.Module) -> dict[str, tuple[int, ...]]:
        try:
            own = dict(unwrap(params).named_parameters())
        except UsageError:
            return {}
        inside = set(map(id, own.values()))
        around = {f"wrapper {n}": p for n, p in params.named_parameters() if id(p) not in inside}
        return {name: tuple(p.shape) for name, p in (own | around).items()}

    def leaves(self, params: nn.Module) -> Iterable[torch.Tensor]:
        return params.parameters()

    def note(self, params: nn.Module) -> None:
        self._first, self._outline = params, _outline(params)
        self._frozen = [n for n, p in unwrap(params).named_parameters() if not p.requires_grad]

    def checksum_in_bf16(self, params: nn.Module) -> str:
        return checksum(params, torch.bfloat16)

    def state_checksum(self, model: spec.ModelInitState) -> str:
        buffers = modules.buffers(unwrap(model[0])) if self.shapes(model[0]) else {}
        return " ".join(f"{zlib.crc32(_bytes(buffer)):x}" for buffer in buffers.values())

    def frozen_weights(self, model: spec.ModelInitState) -> list[torch.Tensor]:
        is_own = self._frozen and self.shapes(model[0]).keys() >= set(self._frozen)
        return [unwrap(model[0]).get_parameter(name) for name in self._frozen] if is_own else []

    def is_altered(self, params: nn.Module) -> bool:
        """The first model too, which may be trained on while a copy is evaluated."""
        outlines = (_outline(model) for model in {params, self._first})
        return any(internals.GLOBAL_FORWARD_HOOKS) or any(
            outline != self._outline for outline in outlines
        )

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for hooks in internals.GLOBAL_FORWARD_HOOKS:
                stack.callback(hooks.update, dict(hooks))
                hooks.clear()
            yield

    def copy_to_reference(self, reference: Adapter, params: nn.Module) -> nn.Module:
        model, source = reference.dummy_model()[0], unwrap(params)
        theirs = dict(source.named_parameters())
        for name, p in model.named_parameters():
            whole = getattr(theirs[name], "full_tensor", theirs[name].detach)  # It may be sharded.
            p.data = whole()
        modules.load_buffers(model, modules.buffers(source))
        return model

    def compare_training(self, model: spec.ModelInitState) -> None:
        """In the plug-in's own next call, since one of ours would reach its hooks."""
        self._is_waiting = True
        if self.workload.model_fn is not self._witness:
            self._witness = self._witnessed(self.workload.model_fn)
            vars(self.workload)["model_fn"] = self._witness

    def _witnessed(self, model_fn: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(model_fn)
        def witness(*args: Any, **kwargs: Any) -> Any:
            if modules.is_traced() or not self._is_waiting:
                return model_fn(*args, **kwargs)
            _, params, batch, _, mode, *_ = _SIGNATURE.bind(None, *args, **kwargs).args
            if mode != spec.ForwardPassMode.TRAIN:
                return model_fn(*args, **kwargs)
            self._is_waiting = False
            if self.shapes(params) != self.shapes(self._first):
                with self.using_reference():
                    self.judge(math.inf if isinstance(params, nn.Module) else 0)
                return model_fn(*args, **kwargs)
            return self._compare(lambda: model_fn(*args, **kwargs), params, batch)

        return witness

    def _compare(self, call: Callable[[], Any], params: nn.Module, batch: Batch) -> Any:
        """Returns `call`'s result. The reference model gets the same buffers and random draws."""
        workload, model = self.workload, self.workload.model
        # A tensor's scale in an 8 or 4-bit mode depends on all its rows.
        is_whole = model.is_random or model.has_batch_statistics or workload.precision.recipe
        rows = slice(None) if is_whole else slice(1)
        passes, bare = workload.random_passes, unwrap(params)
        before = {name: buffer.clone() for name, buffer in modules.buffers(bare).items()}
        # Compiled code would draw other dropout masks than the reference model's.
        eager = torch.compiler.set_stance("force_eager") if model.is_random else None
        with eager or contextlib.nullcontext():
            result = call()
        with self.using_reference() as reference, torch.no_grad(), generators.seeded(0):
            module = self.copy_to_reference(reference, params)
            modules.load_buffers(module, before)
            for ours, theirs in zip(*map(modules.dropouts, (module, bare)), strict=False):
                ours.p = theirs.p
            reference.call_label, reference.random_passes = workload.call_label, passes
            part = internals.map_tensors(lambda x: x[rows] if x.ndim else x, dict(batch))
            expected = reference.model_fn(
                module, part, None, spec.ForwardPassMode.TRAIN, None, True
            )[0]
            self.judge(interface.distance(_arrays(result[0], rows), _arrays(expected, rows)))
        return result


def checksum(params: nn.Module, rounded_to: torch.dtype = torch.float32) -> str:
    own = (getattr(p, "to_local", p.detach)().detach() for p in params.parameters())
    arrays = (p.to(rounded_to).float().cpu().contiguous().numpy() for p in own)
    return " ".join(f"{zlib.crc32(array.data):x}" for array in arrays)


def _arrays(outputs: Any, rows: slice) -> list[torch.Tensor]:
    tensors = (x for x in trees.leaves(outputs) if torch.is_tensor(x))
    return [torch.atleast_1d(x.detach())[rows].float() for x in tensors]


def _outline(model: nn.Module) -> list[Any]:
    """All that a forward pass depends on, but for what training and tuning may change."""
    tables = modules.buffers(model, persistent=False)
    layers = [
        (
            type(module),
            internals.count_forward_hooks(module),
            {k: _mark(v) for k, v in vars(module).items() if not _may_change(module, k)},
            [type(p) for p in module.parameters(recurse=False)],
        )
        for module in model.modules()
    ]
    return [*layers, *map(_bytes, tables.values())]


def _may_change(module: nn.Module, name: str) -> bool:
    is_rate = name == "p" and isinstance(module, modules.DROPOUTS)
    return name[0] == "_" or name == "training" or is_rate


def _mark(value: Any) -> Any:
    """Something that compares by value where that is safe."""
    if isinstance(value, numerics.Forward):
        return value.setting.policy, id(value.own)
    return value if isinstance(value, int | float | str | None) else id(value)


def _bytes(buffer: torch.Tensor) -> bytes:
    return buffer.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
