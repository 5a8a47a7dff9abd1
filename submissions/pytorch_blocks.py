"""What SOAP and Shampoo share in PyTorch: the blocks, their factors, and AdamW for the rest."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from timetrial.common import trees
from timetrial.submissions import blocks, pytorch_matrices
from timetrial.submissions.baseline_settings import BlockSettings
from timetrial.submissions.pytorch_recipe import adamw_keywords, fused_adamw, moments
from timetrial.workloads import pytorch_devices, spec
from timetrial.workloads.pytorch import shards

#: Of a stack of blocks: Adam's `mean` and `square`, and the square matrices of each axis.
State = dict[str, Any]
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class BlockOptimizer(torch.optim.Optimizer):
    """The first group is AdamW's. Each other group has weights of one shape, which step together.

    Every rank keeps the whole state, and the ranks share the decompositions. Under FSDP a weight
    has one rank, which keeps its state and does all of its work.
    """

    #: The state's name for what a subclass derives from the factors.
    derived: str

    def __init__(self, workload: spec.Workload, settings: BlockSettings, model: nn.Module) -> None:
        hidden, rest = pytorch_matrices.split(workload, model)
        transposed = {id(m.weight) for m in model.modules() if isinstance(m, _TRANSPOSED)}
        alike = collections.defaultdict(list)
        for p, stacked in hidden:
            alike[p.shape, stacked, 0 if id(p) in transposed else 1].append(p)
        groups = [
            {"params": params, "stacked": stacked, "inputs_axis": axis}
            for (_, stacked, axis), params in alike.items()
        ]
        super().__init__([{"params": rest}, *groups], {"lr": settings.rate(workload), "step": 0})
        self.settings: Any = settings

    def directions(self, gradients: torch.Tensor, state: State, step: int) -> torch.Tensor:
        """For a stack of blocks, whose state it changes in place. Steps count from 1."""
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            group["step"] += 1
        rest, *groups = self.param_groups
        if params := rest["params"]:
            means, squares = moments(self, params, "mean", "square")
            gradients, keywords = [p.grad for p in params], adamw_keywords(self.settings)
            fused_adamw(params, gradients, means, squares, rest["step"], lr=rest["lr"], **keywords)
        with _full_fp32():
            for group in groups:
                self._step_matrices(group)

    def _step_matrices(self, group: dict[str, Any]) -> None:
        params, gradients = group["params"], [p.grad for p in group["params"]]
        outputs = params[0].shape[1 - group["inputs_axis"]]
        shape = (outputs // group["stacked"], params[0].numel() // outputs)
        tilings = blocks.tilings(shape, self.settings)
        states = self._own_states(group, tilings)

        def for_whole(stack: torch.Tensor) -> torch.Tensor:
            # With the inputs last, as JAX orders a kernel, so that both cut the same blocks.
            ordered = stack.reshape(-1, *params[0].shape)
            ordered = ordered.movedim(1 + group["inputs_axis"], -1)
            matrices = ordered.reshape(-1, *shape)
            found = torch.empty_like(matrices)
            for tiling, state in zip(tilings, states, strict=True):
                directions = self.directions(tiling.cut(matrices), state, group["step"])
                found[tiling.place] = tiling.join(directions)
            return (
                found.reshape(ordered.shape).movedim(-1, 1 + group["inputs_axis"]).reshape_as(stack)
            )

        if shards.is_sharded(params[0]):
            everything = len(params) * params[0].numel()  # One round, as the state is split.
            updates = list(shards.map_whole(for_whole, gradients, torch.float32, everything))
            params = [shards.local(p) for p in params]
        else:
            updates = list(for_whole(torch.stack(gradients)))
        torch._foreach_mul_(params, 1 - group["lr"] * self.settings.weight_decay)
        torch._foreach_add_(params, updates, alpha=-group["lr"])

    def _own_states(self, group: dict[str, Any], tilings: list[blocks.Tiling]) -> list[State]:
        """Views of each tiling's state, which the group's first weight holds for all of them."""
        first = group["params"][0]

        def zeros(tiling: blocks.Tiling, shape: tuple[int, int]) -> torch.Tensor:
            counts = len(group["params"]), group["stacked"] * tiling.block_count
            return shards.local(first).new_zeros(()).expand(*counts, *shape)

        def new_state(tiling: blocks.Tiling) -> State:
            sides = {axis: zeros(tiling, shape) for axis, shape in tiling.factor_shapes.items()}
            adam = dict.fromkeys(("mean", "square"), zeros(tiling, tiling.shape))
            return adam | dict.fromkeys(("kronecker_factors", self.derived), sides)

        held = self.state[first]
        if shards.is_sharded(first):  # At each step, since one process's checkpoint has it whole.
            split = functools.partial(shards.split_like, first)
            held["tilings"] = trees.apply(split, held.get("tilings") or [*map(new_state, tilings)])
            return trees.apply(lambda x: shards.local(x).flatten(0, 1), held["tilings"])
        if not held:
            held["tilings"] = trees.apply(torch.clone, [*map(new_state, tilings)])
        return trees.apply(lambda x: x.flatten(0, 1), held["tilings"])

    def add_to_factors(self, gradients: torch.Tensor, state: State) -> None:
        decay = self.settings.factor_decay
        for axis, factors in state["kronecker_factors"].items():
            side = gradients if axis == 1 else gradients.mT
            factors.baddbmm_(side, side.mT, beta=decay, alpha=1 - decay)

    def adam(self, gradients: torch.Tensor, state: State, step: int) -> torch.Tensor:
        """Updates the moments, and returns Adam's direction."""
        (beta1, beta2), mean, square = self.settings.betas, state["mean"], state["square"]
        mean.lerp_(gradients, 1 - beta1)
        square.mul_(beta2).addcmul_(gradients, gradients, value=1 - beta2)
        correction = math.sqrt(1 - beta2**step)
        divisors = square.sqrt().add_(self.settings.epsilon * correction)
        return (mean / divisors).mul_(correction / (1 - beta1**step))

    def decompose(
        self,
        function: Callable[[torch.Tensor], torch.Tensor],
        stacks: dict[int, torch.Tensor],
        to: dict[int, torch.Tensor],
    ) -> None:
        """Puts `function` of each axis's stack into `to`. It gets entries of at most 1."""
        for axis, stack in stacks.items():
            # A diverged trial must end at its loss, and not at an error of the solver.
            to[axis].copy_((stack / stack.abs().amax((1, 2), keepdim=True)).nan_to_num_())
        is_own_work = shards.is_sharded(self.param_groups[-1]["params"][0])
        if is_own_work or pytorch_devices.world_size() == 1:
            for stack in to.values():
                stack.copy_(function(stack))
            return
        matrices = [matrix for stack in to.values() for matrix in stack]
        shared = pytorch_matrices.map_shared(
            lambda batch: function(torch.stack(batch)).contiguous(), matrices, torch.float32
        )
        for batch, results in shared:
            torch._foreach_copy_(batch, results.unbind())


def eigh(factors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Rising eigenvalues, and their vectors."""
    try:
        return torch.linalg.eigh(factors)
    except torch.linalg.LinAlgError:  # In fp32 it may not converge for a factor of low rank.
        values, vectors = torch.linalg.eigh(factors.double())
        return values.float(), vectors.float()


@contextlib.contextmanager
def _full_fp32() -> Iterator[None]:
    """TF32's rounding would drown a factor's small eigenvalues."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
