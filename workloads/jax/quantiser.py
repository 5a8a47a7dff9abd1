"""Rounds a tensor as a `formats.Cast` says, in fp32 arithmetic. `pytorch.quantiser` mirrors it."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from timetrial.workloads import formats
from timetrial.workloads.formats import Cast, Format

#: Values that bf16 holds exactly, and the fp32 number that they are to be multiplied by.
Scaled = tuple[jax.Array, jax.Array]


def quantise(
    x: jax.Array,
    cast: Cast,
    axes: Sequence[int],
    seed: jax.typing.ArrayLike = 0,
    tally: list[jax.Array] | None = None,
) -> Scaled:
    """Blocks lie along `axes`. `tally` gets the counts that `formats.shares_lost` reads."""
    # A side that is shorter than a block needs no padding.
    blocks = {axis: min(cast.block, x.shape[axis]) for axis in sorted(axes) if cast.block}
    x = x.astype(jnp.float32)
    values = _in_blocks(lax.stop_gradient(x), blocks)
    within = [axis + n + 1 for n, axis in enumerate(blocks)]
    largest = abs(values).max(within, keepdims=True) if blocks else abs(values)
    factor = jnp.ones(())
    if cast.scales_tensor:
        factor = cast.top / jnp.maximum(largest.max(), formats.LEAST_MAGNITUDE)
    scales = _block_scales(largest * factor, cast) if blocks else 1.0
    scaled = values * (factor / scales)
    noise = _in_blocks(_noise(seed, x), blocks) if cast.is_stochastic else None
    values = _out_of_blocks(round_to(scaled, cast.elements, noise) * scales, blocks, x.shape)
    if tally is not None:
        is_clipped = abs(scaled) > cast.elements.largest * formats.CLIP_MARGIN
        kinds = (x != 0, (values == 0) & (x != 0), is_clipped)
        tally.append(jnp.stack([each.sum(dtype=jnp.float32) for each in kinds]))
    return _in_place_of(x * factor, values), 1 / factor


def round_to(x: jax.Array, to: Format, noise: jax.Array | None = None) -> jax.Array:
    """It saturates, and rounds to nearest with ties to even, or by noise in [1, 2)."""
    x = jnp.clip(x, -to.largest, to.largest)
    power = (x.view(jnp.int32) & formats.EXPONENT_MASK).view(jnp.float32)
    step = jnp.maximum(power, to.smallest_normal) * 2.0**-to.mantissa_bits
    return (jnp.round(x / step) if noise is None else jnp.floor(x / step + noise) - 1) * step


def hadamard(x: jax.Array, points: int, axis: int = 0) -> jax.Array:
    """Mixes each run of that many rows. Rows of zeros fill up the last run."""
    rows = jnp.moveaxis(x.astype(jnp.float32), axis, 0)
    runs = _in_blocks(rows, {0: points})
    matrices = jnp.broadcast_to(formats.hadamard_matrix(points), (len(runs), points, points))
    mixed = jnp.matmul(matrices, runs.reshape(len(runs), points, -1), precision="highest")
    return jnp.moveaxis(mixed.reshape(-1, *rows.shape[1:]), 0, axis)


@jax.custom_jvp
def _in_place_of(x: jax.Array, rounded: jax.Array) -> jax.Array:
    """A second derivative takes the rounding for the identity."""
    return rounded


_in_place_of.defjvp(lambda given, tangents: (_in_place_of(*given), tangents[0]))


def _block_scales(largest: jax.Array, cast: Cast) -> jax.Array:
    to = cast.block_scales
    if to != formats.E8M0:
        return round_to(jnp.maximum(largest * (1 / cast.elements.largest), to.smallest_normal), to)
    # Subtracting the bits divides, and a mantissa that is left over carries into the exponent.
    shift = formats.bits_of(1) - formats.bits_of(cast.elements.largest) + formats.MANTISSA_MASK
    bits = jnp.maximum(largest.view(jnp.int32) + shift, formats.bits_of(to.smallest_normal))
    return (bits & formats.EXPONENT_MASK).view(jnp.float32)


def _noise(seed: jax.typing.ArrayLike, like: jax.Array) -> jax.Array:
    places = jnp.arange(formats.count_draws(like.shape), dtype=jnp.uint32)
    # Without the barrier, the compiler would draw again for every value.
    rows, columns = lax.optimization_barrier(
        formats.noise_bits(jnp.asarray(seed, jnp.uint32), places, like.shape)
    )
    return (rows ^ columns).view(jnp.float32)


def _in_blocks(x: jax.Array, blocks: Mapping[int, int]) -> jax.Array:
    for axis, block in reversed(list(blocks.items())):
        if missing := -x.shape[axis] % block:
            x = jnp.pad(x, [(0, missing * (n == axis)) for n in range(x.ndim)])
        x = x.reshape(*x.shape[:axis], -1, block, *x.shape[axis + 1 :])
    return x


def _out_of_blocks(x: jax.Array, blocks: Mapping[int, int], shape: Sequence[int]) -> jax.Array:
    for axis in blocks:
        x = lax.slice_in_dim(lax.collapse(x, axis, axis + 2), 0, shape[axis], axis=axis)
    return x
