"""Rounds a tensor as a `formats.Cast` says, in fp32 arithmetic. `jax.quantiser` mirrors it."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F

from timetrial.workloads import formats
from timetrial.workloads.formats import Cast, Format
from timetrial.workloads.pytorch.rounding import number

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
    # A side that is shorter than a block needs no padding.
    blocks = {axis: min(cast.block, x.shape[axis]) for axis in sorted(axes) if cast.block}
    values = _in_blocks(x.detach(), blocks).float()
    within = [axis + n + 1 for n, axis in enumerate(blocks)]
    # Magnitudes are in the order of their bits, and integers are compared faster.
    sizes = values.view(torch.int32) & number(formats.EXPONENT_MASK | formats.MANTISSA_MASK)
    sizes = sizes.amax(within, keepdim=True) if blocks else sizes
    factor = number(1.0)
    if cast.scales_tensor:
        largest = sizes.amax().view(torch.float32).clamp_min_(formats.LEAST_MAGNITUDE)
        factor = number(float(cast.top)) / largest
    scales = _block_scales(sizes.view(torch.float32).mul_(factor), cast) if blocks else None
    values = values * (factor if scales is None else factor / scales)
    if tally is not None:
        tally[2] += (values.abs() > cast.elements.largest * formats.CLIP_MARGIN).sum()
    noise = _in_blocks(_noise(seed, x), blocks) if cast.is_stochastic else None
    values = round_to(values, cast.elements, noise)
    values = _out_of_blocks(values if scales is None else values.mul_(scales), blocks, x.shape)
    if tally is not None:
        tally[0] += x.count_nonzero()
        tally[1] += ((values == 0) & (x != 0)).sum()
    if torch.is_grad_enabled():  # A second derivative takes the rounding for the identity.
        values = values + (x - x.detach()).float() * factor
    return values, factor.reciprocal()


def round_to(x: torch.Tensor, to: Format, noise: torch.Tensor | None = None) -> torch.Tensor:
    """It saturates, and rounds to nearest with ties to even, or by noise in [1, 2)."""
    x = x.clamp(-to.largest, to.largest)
    power = (x.view(torch.int32) & number(formats.EXPONENT_MASK)).view(torch.float32)
    power.clamp_min_(to.smallest_normal)
    if noise is None:  # In this sum, fp32's last place is the format's.
        large = 1.5 * 2 ** (23 - to.mantissa_bits)
        return x.add_(power, alpha=large).sub_(power, alpha=large)
    step = power.mul_(number(2.0**-to.mantissa_bits))
    return x.div_(step).add_(noise).floor_().sub_(number(1.0)).mul_(step)


def hadamard(x: torch.Tensor, points: int) -> torch.Tensor:
    """Mixes each run of that many rows. Rows of zeros fill up the last run."""
    matrix = torch.from_numpy(formats.hadamard_matrix(points)).to(x.device)
    runs = _in_blocks(x.movedim(1, -1), {0: points}).float()  # Images have their channels last.
    mixed = torch.bmm(matrix.expand(len(runs), -1, -1), runs.flatten(2))
    return mixed.view(-1, *runs.shape[2:]).movedim(-1, 1)


def _block_scales(largest: torch.Tensor, cast: Cast) -> torch.Tensor:
    to = cast.block_scales
    if to != formats.E8M0:
        return round_to(
            largest.mul_(number(1 / cast.elements.largest)).clamp_min_(to.smallest_normal), to
        )
    # Subtracting the bits divides, and a mantissa that is left over carries into the exponent.
    shift = formats.bits_of(1) - formats.bits_of(cast.elements.largest) + formats.MANTISSA_MASK
    bits = (largest.view(torch.int32) + number(shift)).clamp_min_(
        formats.bits_of(to.smallest_normal)
    )
    return (bits & number(formats.EXPONENT_MASK)).view(torch.float32)


def _noise(seed: int, like: torch.Tensor) -> torch.Tensor:
    places = np.arange(formats.count_draws(like.shape), dtype=np.uint32)
    parts = formats.noise_bits(np.uint32(seed), places, like.shape)
    rows, columns = (torch.from_numpy(part.view(np.int32)).to(like.device) for part in parts)
    columns = columns[None]
    if like.ndim == 4 and like.stride(1) == 1:
        columns = columns.contiguous(memory_format=torch.channels_last)
    return (columns ^ rows).view(torch.float32)


def _in_blocks(x: torch.Tensor, blocks: Mapping[int, int]) -> torch.Tensor:
    for axis, block in reversed(list(blocks.items())):
        if missing := -x.shape[axis] % block:
            x = F.pad(x, (0, 0) * (x.ndim - 1 - axis) + (0, missing))
        x = torch.unflatten(x, axis, (-1, block))
    return x


def _out_of_blocks(
    x: torch.Tensor, blocks: Mapping[int, int], shape: Sequence[int]
) -> torch.Tensor:
    for axis in blocks:
        x = x.flatten(axis, axis + 1)
        x = x if x.shape[axis] == shape[axis] else x.narrow(axis, 0, shape[axis])
    return x
