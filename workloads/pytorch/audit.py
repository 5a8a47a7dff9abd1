"""Watches the multiplying operators as they run, forward and backward, compiled or not."""

from typing import Any

import torch

from timetrial.workloads.audit import COMPLEX, Operator
from timetrial.workloads.precision import MANTISSA_BITS, Policy
from timetrial.workloads.pytorch import flops, internals, rounding

_TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float64: "fp64"}
_VIEWS = (torch.ops.aten.view.default, internals.UNSAFE_VIEW)


class Watch(internals.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, policy: Policy, has_tf32: bool) -> None:
        super().__init__()
        self.operators: list[Operator] = []
        self.attention_kernels: set[str] = set()
        self._policy, self._has_tf32 = policy, has_tf32

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise nothing would be compiled inside."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A kernel may not give the strides that a graph was traced with. Inductor would copy.
        if func in _VIEWS:
            return args[0].reshape(args[1])
        self._note(*internals.without_rng_wrapper(func, args))
        return func(*args, **kwargs or {})

    def _note(self, func: Any, args: Any) -> None:
        name = func.__name__.partition(".")[0]
        count, places = flops.count(name, internals.map_tensors(lambda x: x.shape, args))
        operands = internals.tree_leaves([args[place] for place in places])
        if count and operands[0].is_floating_point():
            self.operators.append(Operator(name.strip("_"), self._type(name, operands), count))
        elif count and operands[0].is_complex():
            self.operators.append(Operator(COMPLEX + name, self._type(name, operands), 4 * count))
        if fused := flops.ATTENTION.fullmatch(name):
            is_widened = self._policy.half is not None and args[0].dtype == torch.float32
            self.attention_kernels.add(f"sdpa_{fused[1]}{'_in_fp32' * is_widened}")
        elif func is internals.safe_softmax:
            self.attention_kernels.add("unfused")

    def _type(self, name: str, operands: list[torch.Tensor]) -> str:
        if (dtype := operands[0].dtype.to_real()) != torch.float32:
            return _TYPES.get(dtype, str(dtype))
        # An emulation is told by its operands' values, and not taken on trust. A recurrent kernel
        # also multiplies its own state, which nothing rounds.
        policy = self._policy
        mode = policy.half or policy.mode
        may_emulate = policy.half is not None or policy.realisation == "emulated_tf32"
        may_emulate &= not operands[0].is_complex()
        if (may_emulate and "rnn" not in name and not operands[0].is_meta) and all(
            _rounded(x, mode).allclose(x, 0, 0, equal_nan=True) for x in operands
        ):
            return mode
        backends, is_cudnn = torch.backends, "conv" in name or "cudnn_rnn" in name
        allows_tf32 = backends.cudnn.allow_tf32 if is_cudnn else backends.cuda.matmul.allow_tf32
        return "tf32" if self._has_tf32 and allows_tf32 else "fp32"


def _rounded(x: torch.Tensor, mode: str) -> torch.Tensor:
    if mode == "fp16":
        return x.half().float()
    return rounding.to_bits(x.contiguous(), MANTISSA_BITS[mode])
