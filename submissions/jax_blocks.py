"""What SOAP and Shampoo share in JAX: the blocks, their factors, and AdamW for the rest."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from timetrial.submissions import blocks, jax_matrices
from timetrial.submissions.baseline_settings import BlockSettings

#: Of a stack of blocks: a named tuple of Adam's `mean` and `square`, the `kronecker_factors`, and
#: what the optimizer derives from them. The last two have square matrices for each axis.
State = Any
#: Takes the gradients and the state of each stack of blocks, and the step, which counts from 1.
Directions = Callable[
    [list[jax.Array], list[State], jax.Array], tuple[list[jax.Array], list[State]]
]


def block_optimizer(
    workload: Any,
    settings: BlockSettings,
    rate: optax.Schedule,
    new_state: Callable[..., State],
    directions: Directions,
) -> optax.GradientTransformation:
    """Matrices of one shape step together. Under FSDP each block is split as a weight is."""

    def init(matrices: optax.Params) -> optax.OptState:
        states = []
        for shape, alike in jax_matrices.by_shape(workload, matrices).items():
            for tiling in blocks.tilings(shape, settings):
                count, sides = len(alike) * tiling.block_count, tiling.factor_shapes.items()
                adam = [zeros(count, *tiling.shape) for _ in range(2)]
                squares = [{axis: zeros(count, *side) for axis, side in sides} for _ in range(2)]
                states.append(new_state(*adam, *squares))
        return jnp.zeros((), jnp.int32), states

    def zeros(*shape: int) -> jax.Array:
        if not workload.fsdp:
            return jnp.zeros(shape)
        # `timetrial plan` traces this, and then sees only the constraint.
        return placed(jnp.zeros(shape, device=jax_matrices.sharding_of(workload, shape)))

    def placed(x: jax.Array) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, jax_matrices.sharding_of(workload, x.shape))

    def update(gradients: optax.Updates, state: Any, params: Any = None) -> tuple[Any, Any]:
        step, stacks = state[0] + 1, jax_matrices.stacked(workload, gradients)
        parts = [
            (n, t) for n, x in enumerate(stacks) for t in blocks.tilings(x.shape[1:], settings)
        ]
        # TF32's or bf16's rounding would drown a factor's small eigenvalues.
        with jax.default_matmul_precision("highest"):
            found, states = directions([t.cut(stacks[n]) for n, t in parts], state[1], step)
        for (n, tiling), each in zip(parts, found, strict=True):
            stacks[n] = stacks[n].at[tiling.place].set(tiling.join(each))
        updates = jax_matrices.unstacked(workload, stacks, gradients)
        return updates, (step, jax.tree.map(placed, states))

    by_label = {
        "blocks": optax.GradientTransformation(init, update),
        "adamw": optax.scale_by_adam(*settings.betas, settings.epsilon),
    }
    return optax.chain(
        optax.partition(by_label, jax_matrices.labels(workload, "blocks")),
        optax.add_decayed_weights(settings.weight_decay),
        optax.scale_by_learning_rate(rate),
    )


def add_to_factors(settings: BlockSettings, gradients: jax.Array, state: State) -> State:
    decay, sides = settings.factor_decay, {1: gradients, 2: gradients.mT}
    factors = {
        axis: decay * old + (1 - decay) * (sides[axis] @ sides[axis].mT)
        for axis, old in state.kronecker_factors.items()
    }
    return state._replace(kronecker_factors=factors)


def adam(
    settings: BlockSettings, gradients: jax.Array, state: State, step: jax.Array
) -> tuple[jax.Array, State]:
    """Adam's direction, and the state with its new moments."""
    beta1, beta2 = settings.betas
    mean = beta1 * state.mean + (1 - beta1) * gradients
    square = beta2 * state.square + (1 - beta2) * gradients**2
    divisors = jnp.sqrt(square / (1 - beta2**step)) + settings.epsilon
    return mean / (1 - beta1**step) / divisors, state._replace(mean=mean, square=square)


def decompose(
    workload: Any, function: Callable[[jax.Array], jax.Array], stacks: list[dict[int, jax.Array]]
) -> list[dict[int, jax.Array]]:
    """`function` of each stack. It gets all matrices of a size, with entries of at most 1."""

    def one_by_one(stack: jax.Array) -> jax.Array:
        """XLA:CPU's solvers wait for a batch in its thread pool, which two at once can deadlock."""
        return jax.lax.map(lambda matrix: function(matrix[None])[0], stack)

    each = one_by_one if workload.platform == "cpu" else function
    leaves, structure = jax.tree.flatten(stacks)
    for side in sorted({stack.shape[1] for stack in leaves}):
        alike = {n: stack for n, stack in enumerate(leaves) if stack.shape[1] == side}
        joined = jnp.concatenate(list(alike.values()))
        joined = jnp.nan_to_num(joined / abs(joined).max((1, 2), keepdims=True))
        results = jax_matrices.map_shared(workload, each, joined)
        for n, stack in alike.items():
            leaves[n], results = results[: len(stack)], results[len(stack) :]
    return jax.tree.unflatten(structure, leaves)


def eigh(factors: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Rising eigenvalues, and their vectors. Where the solver fails, those of the identity."""
    values, vectors = jnp.linalg.eigh(factors, symmetrize_input=False)
    failed = jnp.isnan(vectors).any((1, 2), keepdims=True)
    return jnp.where(failed[:, 0], 1, values), jnp.where(failed, jnp.eye(values.shape[1]), vectors)
