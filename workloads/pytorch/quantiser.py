"""Rounds a tensor as a `formats.Cast` says, in fp32 arithmetic. `jax.quantiser` mirrors it."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from timetrial.workloads import formats
from timetrial.workloads.formats import Cast, Format

#: Values that bf16 holds exactly, and the fp32 number that they are to be multiplied by.
Scaled = tuple[torch.Tensor, torch.Tensor]


def quantise(
    x: torch.Tensor,
    cast: Cast,
    axes: Sequence[int],
    seed: int = 0,
    tally: torch.Tensor | None = None,
) -> Scaled:
    """Blocks lie along `axes`. `tally` gets the counts that `formats.shares_lost` reads."""
    axes = sorted(axes) if cast.block else ()
    values = _in_blocks(x.detach(), axes, cast.block).to(torch.float32, copy=True)
    within = [axis + n + 1 for n, axis in enumerate(axes)]
    largest = values.abs().amax(within, keepdim=True) if axes else values.abs()
    factor = values.new_ones(())
    if cast.scales_tensor:
        factor = torch.div(cast.top * factor, largest.amax().clamp_min(formats.LEAST_MAGNITUDE))
    scales = _block_scales(largest * factor, cast) if axes else None
    values.mul_(factor if scales is None else factor / scales)
    if tally is not None:
        tally[2] += (values.abs() > cast.elements.largest * formats.CLIP_MARGIN).sum()
    noise = _in_blocks(_noise(seed, x), axes, cast.block) if cast.is_stochastic else None
    values = round_to(values, cast.elements, noise)
    values = _out_of_blocks(values if scales is None else values.mul_(scales), axes, x.shape)
    if tally is not None:
        tally[0] += x.count_nonzero()
        tally[1] += ((values == 0) & (x != 0)).sum()
    if torch.is_grad_enabled():  # A second derivative takes the rounding for the identity.
        values = values + (x - x.detach()).float() * factor
    return values, factor.reciprocal()


def round_to(x: torch.Tensor, to: Format, noise: torch.Tensor | None = None) -> torch.Tensor:
    """In place. It saturates, and rounds to nearest with ties to even, or by noise in [1, 2)."""
    x.clamp_min_(-to.largest).clamp_max_(to.largest)  # `vmap` has no rule for `clamp_`.
    power = (x.view(torch.int32) & formats.EXPONENT_MASK).view(torch.float32)
    step = power.clamp_min_(to.smallest_normal).mul_(2.0**-to.mantissa_bits)
    x.div_(step)
    return (x.round_() if noise is None else x.add_(noise).floor_().sub_(1)).mul_(step)


def hadamard(x: torch.Tensor, points: int) -> torch.Tensor:
    """Mixes each run of that many rows. Rows of zeros fill up the last run."""
    matrix = torch.tensor(formats.hadamard_matrix(points), device=x.device)
    runs = _in_blocks(x.float(), [0], points)
    return (matrix @ runs.reshape(len(runs), points, -1)).reshape(-1, *x.shape[1:])


def _block_scales(largest: torch.Tensor, cast: Cast) -> torch.Tensor:
    to = cast.block_scales
    if to != formats.E8M0:
        return round_to((largest * (1 / cast.elements.largest)).clamp_min_(to.smallest_normal), to)
    # Subtracting the bits divides, and a mantissa that is left over carries into the exponent.
    shift = formats.bits_of(1) - formats.bits_of(cast.elements.largest) + formats.MANTISSA_MASK
    bits = (largest.view(torch.int32) + shift).clamp_min_(formats.bits_of(to.smallest_normal))
    return (bits & formats.EXPONENT_MASK).view(torch.float32)


def _noise(seed: int, like: torch.Tensor) -> torch.Tensor:
    places = np.arange(formats.count_draws(like.shape), dtype=np.uint32)
    parts = formats.noise_bits(np.uint32(seed), places, like.shape)
    rows, columns = (torch.from_numpy(part.view(np.int32)).to(like.device) for part in parts)
    return (rows ^ columns).view(torch.float32)


def _in_blocks(x: torch.Tensor, axes: Sequence[int], block: int) -> torch.Tensor:
    for axis in reversed(axes):
        if missing := -x.shape[axis] % block:
            x = F.pad(x, (0, 0) * (x.ndim - 1 - axis) + (0, missing))
        x = x.unflatten(axis, (-1, block))
    return x


def _out_of_blocks(x: torch.Tensor, axes: Sequence[int], shape: Sequence[int]) -> torch.Tensor:
    for axis in axes:
        x = x.flatten(axis, axis + 1).narrow(axis, 0, shape[axis])
    return x
