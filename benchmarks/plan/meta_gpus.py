"""PyTorch's meta device, standing in for GPUs: its tensors have shapes and no memory.

PyTorch has no public way to say so, hence the private names here and in `meta_memory`.
"""

import contextlib
import functools
import importlib
import os
from collections.abc import Callable, Iterator
from typing import Any, cast
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from timetrial.benchmarks.plan.topology import Gpus
from timetrial.workloads import pytorch_devices

META = torch.device("meta")
_DEVICES = ["cpu", "meta"]
_aten = torch.ops.aten


@contextlib.contextmanager
def attached(gpus: Gpus) -> Iterator[None]:
    """Inside, this process is rank 0 of that many, and picks the kernels that it would there."""
    optimizer = importlib.import_module("torch.optim.optimizer")
    replaced = [
        (pytorch_devices, "device", lambda: META),
        (torch.cuda, "get_device_capability", lambda device=None: (gpus.card.generation, 0)),
        (torch.cuda, "synchronize", lambda device=None: None),
        (torch, "autocast", _NoAutocast),
        (F, "scaled_dot_product_attention", _fused_attention),
        # Optimizers work on all parameters at once on a GPU, with temporaries of that size.
        (optimizer, "_get_foreach_kernels_supported_devices", lambda: ["meta"]),
        (optimizer, "_get_fused_kernels_supported_devices", lambda: ["meta"]),
    ]
    with contextlib.ExitStack() as stack:
        for home, name, value in replaced:
            stack.enter_context(mock.patch.object(home, name, value))
        if gpus.count > 1:
            ranks = {"LOCAL_RANK": "0", "RANK": "0", "WORLD_SIZE": str(gpus.count)}
            stack.enter_context(mock.patch.dict(os.environ, ranks))
            stack.enter_context(mock.patch.dict(dist.Backend.backend_capability, fake=_DEVICES))
            dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=gpus.count)
            stack.callback(dist.destroy_process_group)
        stack.enter_context(_CudaIsMeta())
        yield


class DataParallel(torch.nn.parallel.DistributedDataParallel):
    """DDP's memory, without its reducer, which reads values: gradients go to lasting buckets."""

    def __init__(self, module: torch.nn.Module) -> None:
        torch.nn.Module.__init__(self)
        self.module, self.require_backward_grad_sync = module, True
        self.process_group = cast(dist.ProcessGroup, dist.group.WORLD)
        for parameter in module.parameters():
            move = functools.partial(_move_gradient, torch.empty_like(parameter))
            parameter.register_post_accumulate_grad_hook(move)

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        return self.module(*inputs, **keywords)

    def train(self, mode: bool = True) -> Any:
        return torch.nn.Module.train(self, mode)

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """What it sends takes the place of the all-reduce, and isn't counted either."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"process_group": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def _move_gradient(bucket: torch.Tensor, parameter: torch.Tensor) -> None:
    parameter.grad = bucket.detach()


class _NoAutocast(contextlib.nullcontext[None], contextlib.ContextDecorator):
    """The meta device has none, and the workload turns it off inside the model anyway."""

    def __init__(self, *unused: Any, **unused_too: Any) -> None:
        super().__init__()


def _fused_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, is_causal: bool, scale: float
) -> torch.Tensor:
    if q.dtype == torch.float32:
        efficient = _aten._scaled_dot_product_efficient_attention
        return efficient(q, k, v, None, True, 0.0, is_causal, scale=scale)[0]
    return _aten._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal, scale=scale)[0]


class _CudaIsMeta(TorchFunctionMode):
    """For plug-ins that name the device themselves."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.cuda:
            return args[0].to(META)
        if func is torch.Tensor.to:
            args = [_on_meta(each) for each in args]
        if func is torch.Tensor.tolist:
            args = [args[0].cpu()]
        if "device" in kwargs:
            kwargs = kwargs | {"device": _on_meta(kwargs["device"])}
        return func(*args, **kwargs)


def _on_meta(value: Any) -> Any:
    is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return META if is_cuda else value
