"""Skips a step by ending it at its first gradient, before the optimizer has seen that."""

import copy
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

from timetrial.workloads import loss_scale, pytorch_devices
from timetrial.workloads.loss_scale import Held
from timetrial.workloads.pytorch import modules

_SAMPLED_VALUES = 16


class LossScale(loss_scale.LossScale):
    #: Within a step: the model, and until its first gradient a sample of its weights.
    _model: nn.Module | None = None
    _sample: torch.Tensor | None = None
    _is_skipped = False

    def begin_step(self, held: Held) -> None:
        self._model, self._sample, self._is_skipped = held[1], _sample_of(held[1]), False

    def end_step(self, held: Held) -> Held:
        self._model = self._sample = None
        self._count_step(self._is_skipped)
        return held

    def backward(self, params: nn.Module, run: Callable[[float], torch.Tensor]) -> torch.Tensor:
        """`run(scale)` returns the loss, and leaves gradients that were scaled and scaled back.

        A plug-in that has moved the weights or used a gradient, as SAM has at its second one, can't
        be stopped halfway. Its pass is repeated at half the scale, as is one outside any step.
        """
        before = {name: buffer.clone() for name, buffer in modules.buffers(params).items()}
        sample, self._sample = self._sample, None
        scale = copy.copy(self) if self._model is None else self
        while True:
            with self.applying():
                loss = run(scale.value)
            gradients = [p.grad for p in params.parameters() if p.grad is not None]
            overflows = ~torch.nn.utils.get_total_norm(gradients).isfinite()
            if not _on_any_rank(bool(overflows)) or scale.value <= loss_scale.LEAST:
                return loss
            for name, buffer in modules.buffers(params).items():
                buffer.detach().copy_(before.get(name, buffer))
            if self._model is not None and not _on_any_rank(
                sample is None or not sample.equal(_sample_of(self._model))
            ):
                params.zero_grad(set_to_none=True)
                self._is_skipped = True
                raise loss_scale.SkippedStep
            scale._halve()


def _sample_of(model: nn.Module) -> torch.Tensor:
    own = (getattr(p, "to_local", p.detach)().detach() for p in model.parameters())
    return torch.cat([p.flatten()[:: max(1, p.numel() // _SAMPLED_VALUES)].float() for p in own])


def _on_any_rank(is_true: bool) -> bool:
    if pytorch_devices.world_size() == 1:
        return is_true
    count = torch.tensor(float(is_true), device=pytorch_devices.device())
    dist.all_reduce(count)
    return bool(count)
