"""PyTorch's meta device, standing in for GPUs: its tensors have shapes and no memory."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from timetrial.benchmarks.plan.topology import Gpus
from timetrial.common import patching
from timetrial.workloads import pytorch_devices
from timetrial.workloads.pytorch import internals

META = torch.device("meta")
_DEVICES = ["cpu", "meta"]


@contextlib.contextmanager
def attached(gpus: Gpus) -> Iterator[None]:
    """Inside, this process is rank 0 of that many, and picks the kernels that it would there."""
    generation = gpus.card.generation
    with (
        patching.attributes(pytorch_devices, device=lambda: META),
        patching.attributes(torch.cuda, get_device_capability=lambda device=None: (generation, 0)),
        patching.attributes(torch.cuda, synchronize=lambda device=None: None),
        patching.attributes(torch, autocast=_NoAutocast),
        patching.attributes(F, scaled_dot_product_attention=_fused_attention, ctc_loss=_ctc_loss),
        internals.optimizers_as_on_a_gpu(),
        internals.composites_as_on_a_gpu(),
        internals.fsdp_as_on_a_gpu(),
        contextlib.ExitStack() as stack,
    ):
        if gpus.count > 1:
            ranks = {"LOCAL_RANK": "0", "RANK": "0", "WORLD_SIZE": str(gpus.count)}
            stack.enter_context(patching.environment(ranks))
            store = internals.store_without_peers()
            dist.Backend.backend_capability["fake"] = _DEVICES
            dist.init_process_group("fake", store=store, rank=0, world_size=gpus.count)
            stack.callback(dist.destroy_process_group)
        stack.enter_context(_CudaIsMeta())
        yield


class DataParallel(torch.nn.parallel.DistributedDataParallel):
    """DDP's memory, without its reducer, which reads values: gradients go to lasting buckets."""

    def __init__(self, module: torch.nn.Module) -> None:
        torch.nn.Module.__init__(self)
        self.module, self.require_backward_grad_sync = module, True
        self.process_group = cast(dist.ProcessGroup, dist.group.WORLD)
        for parameter in (p for p in module.parameters() if p.requires_grad):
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
    """The meta device has none, and inside the model only the workload's counts."""

    def __init__(self, *unused: Any, **unused_too: Any) -> None:
        super().__init__()


def _fused_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    stock: Callable[..., torch.Tensor] = F.scaled_dot_product_attention,
) -> torch.Tensor:
    """Chooses as CUDA does. Its math kernel, which keeps all scores, is the meta device's own."""
    options = {"scale": scale, "enable_gqa": enable_gqa}
    if not query.is_meta:
        return stock(query, key, value, attn_mask, dropout_p, is_causal, **options)
    q, k, v = (x.to(value.dtype) for x in (query, key, value))  # As autocast would.
    is_dense = all(x is None or x.stride(-1) == 1 for x in (q, k, v, attn_mask))
    size, takes_flash = q.shape[-1], q.dtype != torch.float32 and attn_mask is None
    is_aligned = size * q.itemsize % 16 == 0 and k.shape[-3:-2] == q.shape[-3:-2]
    if q.ndim != 4 or not is_dense or not (takes_flash or is_aligned):
        return stock(q, k, v, attn_mask, dropout_p, is_causal, **options)
    if not takes_flash:
        bias = None if attn_mask is None else attn_mask.to(q.dtype)
        return internals.EFFICIENT_ATTENTION(
            q, k, v, bias, True, dropout_p, is_causal, scale=scale
        )[0]
    return internals.FLASH_ATTENTION(q, k, v, dropout_p, is_causal, scale=scale)[0]


def _ctc_loss(
    logs: torch.Tensor, targets: torch.Tensor, *rest: Any, stock: Any = F.ctc_loss, **options: Any
) -> torch.Tensor:
    """The kernel needs the lengths' values. This keeps tables of the sizes that it does."""
    if not logs.is_meta or targets.ndim != 2:
        return stock(logs, targets, *rest, **options)
    paths = logs.exp().sum(-1, keepdim=True).expand(-1, -1, 2 * targets.shape[1] + 1).exp()
    return paths.sum((0, 2)) if options.get("reduction") == "none" else paths.sum()


def _lstm(x: torch.Tensor, state: Any, weights: Any, has_biases: bool, *rest: Any) -> Any:
    """All steps at once, keeping each one's gates and cell as cuDNN does. On this device the
    library would go step by step, for minutes."""
    each, directions = 4 if has_biases else 2, 1 + rest[3]
    for layer in range(0, len(weights), each * directions):
        outputs = []
        for own in (weights[layer + each * n :][:each] for n in range(directions)):
            earlier = x.new_empty(*x.shape[:-1], own[1].shape[1])
            gates = (F.linear(x, own[0], *own[2:3]) + F.linear(earlier, own[1], *own[3:])).sigmoid()
            outputs.append(gates[..., : earlier.shape[-1]].tanh())
        x = torch.cat(outputs, dim=-1)
    return x, *state


class _CudaIsMeta(TorchFunctionMode):
    """For plug-ins that name the device themselves, and for the LSTM."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.lstm and args[0].is_meta and not torch.is_tensor(args[1]):
            is_projected = args[1][0].shape != args[1][1].shape
            return (func if is_projected else _lstm)(*args)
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
