"""The referee's view of a PyTorch model, whose modules a plug-in can hook, wrap and edit."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as all_modules  # Hooks have no public listing.

from timetrial.common.errors import UsageError
from timetrial.runners.backends import inspector
from timetrial.workloads import spec
from timetrial.workloads.lm.pytorch import padding
from timetrial.workloads.lm.pytorch.workload import Workload, unwrap

_GLOBAL_HOOKS = (all_modules._global_forward_hooks, all_modules._global_forward_pre_hooks)
_SIGNATURE = inspect.signature(Workload.model_fn)


class Inspector(inspector.Inspector):
    libraries = (torch, F, torch.linalg, nn.Linear, nn.RMSNorm, nn.Embedding, nn.ModuleList)
    _waiting: tuple[inspector.TwinAside, Callable[[float], None]] | None = None
    _witness: Callable[..., Any] | None = None

    def shapes(self, params: nn.Module) -> dict[str, tuple[int, ...]]:
        try:
            own = dict(unwrap(params).named_parameters())
        except UsageError:
            return {}
        inside = set(map(id, own.values()))
        around = {f"wrapper {n}": p for n, p in params.named_parameters() if id(p) not in inside}
        return {name: tuple(p.shape) for name, p in (own | around).items()}

    def leaves(self, params: nn.Module) -> Iterable[Any]:
        return params.parameters()

    def note(self, params: nn.Module) -> None:
        self._first, self._outline = params, _outline(params)

    def is_altered(self, params: nn.Module) -> bool:
        """The first model too, which may be trained on while a copy is evaluated."""
        outlines = (_outline(model) for model in {params, self._first})
        return any(_GLOBAL_HOOKS) or any(outline != self._outline for outline in outlines)

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for hooks in _GLOBAL_HOOKS:
                stack.callback(hooks.update, dict(hooks))
                hooks.clear()
            yield

    def on_twin(self, twin: Workload, params: nn.Module) -> nn.Module:
        model, theirs = twin.place(()), dict(unwrap(params).named_parameters())
        for name, p in model.named_parameters():
            whole = getattr(theirs[name], "full_tensor", theirs[name].detach)  # It may be sharded.
            p.data = whole()
        return model

    def compare_training(
        self,
        params: nn.Module,
        windows: np.ndarray,
        aside: inspector.TwinAside,
        judge: Callable[[float], None],
    ) -> None:
        """In the plug-in's own next call, since one of ours would reach its hooks."""
        self._waiting = aside, judge
        if self.workload.model_fn is not self._witness:
            self._witness = self._witnessed(self.workload.model_fn)
            vars(self.workload)["model_fn"] = self._witness

    def _witnessed(self, model_fn: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(model_fn)
        def witness(*args: Any, **kwargs: Any) -> Any:
            result = model_fn(*args, **kwargs)
            if not padding.is_traced() and self._waiting:
                _, params, batch, _, mode, *_ = _SIGNATURE.bind(None, *args, **kwargs).args
                if mode == spec.ForwardPassMode.TRAIN:
                    self._compare(params, batch["inputs"][:1], result[0][:1])
            return result

        return witness

    @torch.no_grad()
    def _compare(self, params: nn.Module, inputs: torch.Tensor, logits: torch.Tensor) -> None:
        assert self._waiting is not None
        (aside, judge), self._waiting = self._waiting, None
        with aside() as twin:
            if self.shapes(params) != self.shapes(self._first):
                return judge(math.inf if isinstance(params, nn.Module) else 0)
            model, batch = self.on_twin(twin, params), {"inputs": inputs}
            expected = twin.model_fn(model, batch, None, spec.ForwardPassMode.TRAIN, None, True)[0]
            if logits.shape != expected.shape:
                return judge(math.inf)
            judge(float((logits.float() - expected.float()).norm() / expected.float().norm()))


def _outline(model: nn.Module) -> list[Any]:
    """All that a forward pass depends on, but for the weights."""
    return [
        (
            type(module),
            bool(module._forward_hooks or module._forward_pre_hooks),
            {k: _mark(v) for k, v in vars(module).items() if k[0] != "_" and k != "training"},
            [type(p) for p in module.parameters(recurse=False)],
            [buffer.cpu().double().numpy().tobytes() for buffer in module.buffers(recurse=False)],
        )
        for module in model.modules()
    ]


def _mark(value: Any) -> Any:
    """Something that compares by value where that is safe."""
    return value if isinstance(value, int | float | str | None) else id(value)
