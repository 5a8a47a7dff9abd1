"""Applies a precision policy to a model that knows nothing of it.

fp32, and TF32 on a device that has it, need only the process's flags. bf16 and fp16 are autocast.
A function mode does the rest: it emulates what the device lacks, and evens out autocast's devices.
An 8 or 4-bit mode is bf16, from which `covering` takes the layers that it covers.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from timetrial.workloads.precision import Policy
from timetrial.workloads.pytorch import covering, cpu, internals, recomputation, recurrent, rounding

#: The products, by name, with the place of an argument that is only added.
_PRODUCTS = {
    **dict.fromkeys(("matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "dot"), -1),
    **dict.fromkeys(("einsum", "tensordot", "inner", "linalg_matmul"), -1),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv"), 0),
    **dict.fromkeys(covering.CONVOLUTIONS, 2),
    **{"linear": 2, "bilinear": 3},
}
_CELLS = tuple(f"{name}_cell" for name in recurrent.KERNELS)
#: CUDA's autocast upcasts most of these, and the CPU's none.
_IN_FP32 = frozenset(
    (
        *("layer_norm", "group_norm", "rms_norm", "normalize", "norm"),
        *("linalg_vector_norm", "softmax", "log_softmax", "logsumexp", "softplus"),
        *("sum", "mean", "cumsum", "var", "std", "pow", "__pow__", "exp", "log", "rsqrt"),
    )
)
#: What makes complex numbers, which have no bf16 form.
_TO_COMPLEX = frozenset(
    ("stft", "complex", "polar", "view_as_complex", *(f"fft_{name}" for name in torch.fft.__all__))
)


@dataclasses.dataclass
class Setting:
    """One for all of a model's layers."""

    policy: Policy
    device: torch.device
    compiled: bool = False
    #: The names of the weights that the policy's recipe may cover.
    coverable: tuple[str, ...] = ()


def apply_precision(model: nn.Module, setting: Setting) -> None:
    """On the module itself, so that the mode holds for its copies and however it is called."""
    recomputation.follow_checkpoints()
    for module in model.modules():
        if module is model or _drops_in_cudnn(module, setting.device):
            vars(module)["forward"] = Forward(module, setting, is_root=module is model)


def _drops_in_cudnn(module: nn.Module, device: torch.device) -> bool:
    return device.type == "cuda" and isinstance(module, nn.RNNBase) and module.dropout > 0


class Forward:
    def __init__(self, module: nn.Module, setting: Setting, is_root: bool) -> None:
        self.module, self.setting, self.is_root = module, setting, is_root
        self.own = vars(module).get("forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        setting, forward = self.setting, self.own or type(self.module).forward
        args = args if self.own else (self.module, *args)
        if _drops_in_cudnn(self.module, setting.device) and self.module.training:
            forward = functools.partial(recurrent.layer_by_layer, forward)
        if not self.is_root:
            return forward(*args, **kwargs)
        if setting.policy.recipe:
            return self._covered(forward, *args, **kwargs)
        if setting.compiled and not internals.functorch_is_active():
            forward = forward if torch.compiler.is_compiling() else compiled(forward)
        with applying(setting.policy, setting.device):
            return forward(*args, **kwargs)

    @torch.compiler.disable  # A plug-in may compile the model, and weights are told by identity.
    def _covered(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        setting = self.setting
        mode = covering.Mode(setting.policy, self.module, setting.coverable)
        with applying(setting.policy, setting.device), recomputation.repeating(lambda: mode):
            return forward(*args, **kwargs)


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)


@contextlib.contextmanager
def applying(policy: Policy, device: torch.device) -> Iterator[None]:
    has_mode = policy.half is not None or policy.realisation == "emulated_tf32"
    mode = functools.partial(_Mode, policy, device) if has_mode else contextlib.nullcontext
    # A checkpoint restores autocast itself, as it was at the block.
    with autocast(device, policy.half is not None, policy.half), recomputation.repeating(mode):
        yield


def autocast(device: torch.device, enabled: bool, half: str | None = None) -> torch.amp.autocast:
    """With no cache, a weight that is used twice gets its two gradients summed in fp32."""
    dtype = rounding.DTYPES[half or "bf16"]
    return torch.amp.autocast(_kind(device), dtype, enabled, cache_enabled=False)


def _kind(device: torch.device) -> str:
    """The meta device has no autocast, so the CPU's only keeps track of where it is on."""
    return "cuda" if device.type == "cuda" else "cpu"


class _Mode(TorchFunctionMode):
    def __init__(self, policy: Policy, device: torch.device) -> None:
        super().__init__()
        self._device, self._mode = device, policy.half or policy.mode
        self._is_half, self._dtype = policy.half is not None, rounding.DTYPES[policy.half]
        #: What is widened. A model's own bf16 is, in any mode.
        self._narrow = (torch.bfloat16, self._dtype) if self._is_half else (torch.bfloat16,)
        lacks_half = device.type == "cpu" and not cpu.multiplies(policy.half)
        self._emulates = not self._is_half or lacks_half

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if (
            kwargs.get("out") is not None
        ):  # As compiled code calls its kernels, already in the mode.
            return func(*args, **kwargs)
        # A model may keep a part out of bf16 by turning autocast off there.
        if self._is_half and not torch.is_autocast_enabled(_kind(self._device)):
            return func(*args, **kwargs)
        if name in _IN_FP32 and args and getattr(args[0], "dtype", None) in self._narrow:
            return func(args[0].float(), *args[1:], **kwargs)
        if name in _TO_COMPLEX and self._is_half:
            args, kwargs = internals.map_tensors(_widened, (args, kwargs))
        if name == "instance_norm" and args and args[0].dtype in self._narrow:  # As a batch norm.
            return func(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        is_unsafe = name in covering.CONVOLUTIONS and _miscomputed(
            covering.CONVOLUTIONS[name], args, kwargs
        )
        if name in _PRODUCTS and (self._emulates or is_unsafe):
            return self._product(func, _PRODUCTS[name], args, kwargs, emulates=True)
        if name in _PRODUCTS and self._device.type == "meta":
            return self._product(func, _PRODUCTS[name], args, kwargs, emulates=False)
        if name in recurrent.KERNELS:
            return self._recurrent(func, name, args)
        if name in _CELLS and self._emulates:
            return self._cell(name.removesuffix("_cell"), *args)
        if name == "scaled_dot_product_attention" and self._device.type == "cpu":
            # With dropout, the CPU's kernel would upcast.
            has_dropout = args[4] if len(args) > 4 else kwargs.get("dropout_p")
            func = unfused_attention if has_dropout else func
        if name == "scaled_dot_product_attention" and (self._emulates or func is unfused_attention):
            with self:
                return unfused_attention(*args, **kwargs)
        if name == "multi_head_attention_forward" and (self._emulates or not args[0].is_cuda):
            with self:
                return internals.multi_head_attention_in_parts(*args, **kwargs)
        return func(*args, **kwargs)

    def _product(
        self, func: Any, addend: int, args: Any, kwargs: dict[str, Any], emulates: bool
    ) -> Any:
        tensors = (x for x in internals.tree_leaves((args, kwargs)) if torch.is_tensor(x))
        if any(x.dtype not in (torch.float32, *self._narrow) for x in tensors):
            return func(*args, **kwargs)
        if not emulates:
            args, kwargs = internals.map_tensors(lambda x: x.to(self._dtype), (args, kwargs))
            return func(*args, **kwargs)

        def operand(value: Any, is_added: bool) -> Any:
            if is_added and not self._is_half:
                return value
            return internals.map_tensors(lambda x: rounding.operand(x, self._mode), value)

        args = [operand(value, place == addend) for place, value in enumerate(args)]
        kwargs = {key: operand(value, key == "bias") for key, value in kwargs.items()}
        with autocast(self._device, False):
            return rounding.product(func(*args, **kwargs), self._mode)

    def _recurrent(self, func: Any, name: str, args: Any) -> Any:
        if self._emulates:
            with autocast(self._device, False):
                return recurrent.in_steps(name, self._mode, *args)
        if name == "lstm":
            return self._lstm(func, *args)
        # CUDA's autocast would choose fp16 for cuDNN, whichever type it was asked for.
        cast = internals.map_tensors(
            lambda x: x.to(self._dtype) if x.is_floating_point() else x, args
        )
        with autocast(self._device, False):
            return recurrent.with_loose_weights(func, *cast)

    def _lstm(self, func: Any, *args: Any) -> Any:
        """The bf16 kernels round the cell state at every step, so that a long sum stalls. So the
        fp32 kernel gets the inputs and weights rounded, and the state as it is."""
        state = 1 + recurrent.is_packed(args)

        def widen(x: torch.Tensor, place: int) -> torch.Tensor:
            if not x.is_floating_point():
                return x
            return x.float() if place == state else rounding.operand(x, self._mode)

        given = [
            internals.map_tensors(functools.partial(widen, place=n), a) for n, a in enumerate(args)
        ]
        with autocast(self._device, False):
            outputs, *last = recurrent.with_loose_weights(func, *given)
        return outputs.to(self._dtype), *last

    def _cell(self, name: str, x: torch.Tensor, state: Any, *weights: Any) -> Any:
        """As a layer of one step."""
        given = [weight for weight in weights if weight is not None]
        state = internals.map_tensors(lambda part: part[None], state)
        one_layer = (len(given) > 2, 1, 0.0, False, False, False)
        _, *new = self._recurrent(None, name, (x[None], state, given, *one_layer))
        return (new[0][0], new[1][0]) if name == "lstm" else new[0][0]


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.dtype in (torch.bfloat16, torch.float16) else x


def _miscomputed(is_transposed: bool, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether it is a strided convolution with one column of results, or the transpose of one.

    On a CPU with AMX, oneDNN's bf16 kernels return garbage for those, forward or backward.
    """
    keys = ("input", "weight", "bias", "stride", "padding", "dilation")
    given = dict(zip(keys, args, strict=False)) | kwargs

    def across(key: str, default: int) -> Any:
        value = given.get(key, default)
        return value if isinstance(value, int) else value[-1]

    x, stride = given["input"], across("stride", 1)
    if not x.is_cpu or stride == 1:
        return False
    if is_transposed:
        return x.shape[-1] == 1
    window = across("dilation", 1) * (given["weight"].shape[-1] - 1) + 1
    padding = 0 if given.get("padding") == "valid" else across("padding", 0)
    return x.shape[-1] + 2 * padding < window + stride


def unfused_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """`scaled_dot_product_attention`, with its two products in sight."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = (query @ key.mT).float() * (query.size(-1) ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        is_flags = attn_mask.dtype == torch.bool
        scores = scores.masked_fill(~attn_mask, -math.inf) if is_flags else scores + attn_mask
    return torch.dropout(internals.safe_softmax(scores, -1), dropout_p, train=True) @ value
