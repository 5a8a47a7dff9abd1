"""A layer's three products in an 8 or 4-bit mode. `jax.quantised` mirrors it.

Inputs and results have their rows on axis 0 and their features on axis 1.
"""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from timetrial.workloads.audit import Operator
from timetrial.workloads.formats import Cast
from timetrial.workloads.precision import Policy
from timetrial.workloads.pytorch import cpu, internals, quantiser, recomputation
from timetrial.workloads.pytorch.quantiser import Scaled


@dataclasses.dataclass
class Pass:
    """What the covered layers share in one call of a model."""

    #: Seeds stochastic rounding.
    label: str
    #: To count lost values: a tensor for each weight's id(), whose gradient will be the counts.
    tallies: dict[int, torch.Tensor] | None = None
    #: For the audit, which then sees nothing else of these products.
    operators: list[Operator] | None = None
    layers_run: int = 0
    #: The id() of each parameter in those layers.
    weights: set[int] = dataclasses.field(default_factory=set)


_passes: list[Pass] = []


def during(run: Pass) -> contextlib.AbstractContextManager[None]:
    @contextlib.contextmanager
    def entered() -> Iterator[None]:
        _passes.append(run)
        try:
            yield
        finally:
            _passes.pop()

    return recomputation.repeating(entered)


class Dense:
    name, weight_axes = "mm", (0, 1)

    def forward(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return self._multiply(x, weight.T)

    def by_input(self, gradient: torch.Tensor, weight: torch.Tensor, x: torch.Tensor) -> Any:
        return self._multiply(gradient, weight)

    def by_weight(self, gradient: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> Any:
        return self._multiply(gradient.T, x)

    def _multiply(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a.bfloat16() @ b.bfloat16() if a.is_cpu and cpu.has_bf16() else a @ b


class Convolution:
    name = "convolution"

    def __init__(self, *geometry: Any) -> None:
        """Takes the arguments of `torch.convolution` that follow the bias."""
        self._geometry = geometry
        #: Those of the outputs and of the inputs.
        self.weight_axes = (1, 0) if geometry[3] else (0, 1)

    def forward(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return torch.convolution(x, weight, None, *self._geometry)

    def by_input(self, gradient: torch.Tensor, weight: torch.Tensor, x: torch.Tensor) -> Any:
        return self._backward(gradient, x.float(), weight, 0)

    def by_weight(self, gradient: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> Any:
        return self._backward(gradient, x, weight.float(), 1)

    def _backward(self, gradient: Any, x: Any, weight: Any, place: int) -> torch.Tensor:
        wanted = [n == place for n in range(3)]
        backward = torch.ops.aten.convolution_backward
        return backward(gradient, x, weight, None, *self._geometry, wanted)[place]


@torch.compiler.disable
def linear(
    x: torch.Tensor, weight: torch.Tensor, policy: Policy, sources: Sequence[torch.Tensor] = ()
) -> torch.Tensor:
    """`x @ weight.T`, in bf16."""
    rows = product(Dense(), x.reshape(-1, x.shape[-1]), weight, policy, sources)
    return rows.reshape(*x.shape[:-1], len(weight))


def product(
    kind: Dense | Convolution,
    x: torch.Tensor,
    weight: torch.Tensor,
    policy: Policy,
    sources: Sequence[torch.Tensor] = (),
) -> torch.Tensor:
    """`sources` are the parameters that the weight is made from, if it isn't one itself."""
    # Outside `model_fn`, the trial's seed comes through the global generator.
    has_gradient = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    draws = not _passes and has_gradient and policy.recipe and policy.recipe.is_stochastic
    run = _passes[-1] if _passes else Pass(str(torch.rand((), device="cpu").item() if draws else 0))
    run.layers_run += 1
    own, tally = [id(each) for each in sources or [weight]], None
    run.weights.update(own)
    if run.tallies is not None:
        new = functools.partial(x.new_zeros, 3, dtype=torch.float64, requires_grad=True)
        tally = sum(run.tallies.setdefault(each, new()) for each in own)
    layer = _Layer(kind, policy, f"{run.label} {run.layers_run}", run.operators)
    return internals.apply(_Products, x, weight, tally, layer)


class _Layer:
    def __init__(
        self, kind: Any, policy: Policy, label: str, operators: list[Operator] | None
    ) -> None:
        assert policy.recipe
        self._kind, self._mode, self._recipe = kind, policy.mode, policy.recipe
        self._label, self._operators, self._flops = label, operators, 0
        #: The weight as the forward pass rounded it, if the backward pass would round it alike.
        self._kept: Scaled | None = None
        cast = self._recipe.weight
        self._keeps = (cast.is_square or not cast.block) and not internals.functorch_is_active()

    def forward(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        y = self._multiply(self._kind.forward, *self._forward_operands(x, weight))
        places = x if self._kind.weight_axes[0] else y
        self._flops = 2 * places[:, 0].numel() * weight.numel()
        self._note()
        return y.bfloat16()

    def backward(self, gradient: Any, x: Any, weight: Any, wanted: Sequence[bool]) -> list[Any]:
        """The gradients of the input, the weight and the tally."""
        recipe, kind, found = self._recipe, self._kind, [None, None, None]
        tally = found[2] = x.new_zeros(3, dtype=torch.float64) if wanted[2] else None
        counts, rounded = tally is not None, None
        if counts:
            self._forward_operands(x, weight, tally)
        if wanted[0] or counts:
            rounded = quantiser.quantise(gradient, recipe.gradient, [1], self._seed(0), tally)
            other = self._weight(weight, 0, tally)
            found[0] = self._multiply(kind.by_input, rounded, other, x)
        if wanted[1] or counts:
            if recipe.hadamard:
                gradient, x = (quantiser.hadamard(each, recipe.hadamard) for each in (gradient, x))
            if rounded is None or counts or recipe.hadamard or _differs_by_product(recipe.gradient):
                rounded = quantiser.quantise(gradient, recipe.gradient, [0], self._seed(1), tally)
            other = quantiser.quantise(x, recipe.input, [0], self._seed(2), tally)
            found[1] = self._multiply(kind.by_weight, rounded, other, weight, wide=True)
        self._note(sum(wanted[:2]))
        return found

    def _forward_operands(self, x: Any, weight: Any, tally: Any = None) -> tuple[Scaled, Scaled]:
        rounded = quantiser.quantise(x, self._recipe.input, [1], self._seed(3), tally)
        return rounded, self._weight(weight, 1, tally)

    def _weight(self, weight: torch.Tensor, summed: int, tally: Any) -> Scaled:
        cast, axes = self._recipe.weight, self._kind.weight_axes
        if self._kept and tally is None and not torch.is_grad_enabled():
            return self._kept
        axes = axes if cast.is_square else [axes[summed]]
        rounded = quantiser.quantise(weight, cast, axes, self._seed(4), tally)
        self._kept = rounded if self._keeps and not torch.is_grad_enabled() else None
        return rounded

    def _multiply(self, multiply: Any, a: Scaled, b: Scaled, *like: Any, wide: bool = False) -> Any:
        result = multiply(a[0], b[0], *like)
        if any(cast.scales_tensor for cast in self._recipe.casts.values()):
            result = result.float().mul_(a[1] * b[1])  # In bf16, the scale might be rounded too.
        return result if wide else result.bfloat16()

    def _seed(self, operand: int) -> int:
        return int.from_bytes(hashlib.shake_128(f"{self._label} {operand}".encode()).digest(4))

    def _note(self, products: int = 1) -> None:
        if self._operators is not None:
            self._operators.append(Operator(self._kind.name, self._mode, products * self._flops))

    @contextlib.contextmanager
    def apart(self, x: torch.Tensor) -> Iterator[None]:
        """From the mode around it, and from the audit, which would count the Hadamard transform."""
        is_audited = self._operators is not None
        with (
            internals.without_function_modes(),
            torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False),
            internals.without_dispatch_modes() if is_audited else contextlib.nullcontext(),
        ):
            yield


def _differs_by_product(cast: Cast) -> bool:
    return bool(cast.block) or cast.is_stochastic


class _Products(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: torch.Tensor, weight: torch.Tensor, tally: Any, layer: _Layer) -> torch.Tensor:
        with layer.apart(x):
            return layer.forward(x, weight)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.layer = inputs[3]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        saved = ctx.saved_tensors  # This may compute a block again, which needs the modes.
        with ctx.layer.apart(gradient):
            return *ctx.layer.backward(gradient, *saved, ctx.needs_input_grad), None
