"""Shampoo with Adam grafting, as in Distributed Shampoo (Shi et al., 2023), for each block of the
hidden layers' matrices. AdamW on the rest."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from timetrial.submissions.baseline_settings import ShampooSettings
from timetrial.submissions.blocks import transformed
from timetrial.submissions.jax_blocks import adam, add_to_factors, block_optimizer, decompose, eigh
from timetrial.submissions.jax_recipe import from_settings
from timetrial.workloads import spec


class State(NamedTuple):
    mean: jax.Array
    square: jax.Array
    kronecker_factors: dict[int, jax.Array]
    inverse_roots: dict[int, jax.Array]


def shampoo(
    workload: spec.Workload, settings: ShampooSettings, rate: optax.Schedule
) -> optax.GradientTransformation:
    """A block's update has Shampoo's direction and Adam's norm. It is Adam's until roots exist."""
    frequency = settings.precondition_frequency

    def root(factors: jax.Array) -> jax.Array:
        """Up to a multiple, which grafting undoes. So neither factors nor mean need debiasing."""
        values, vectors = eigh(factors)
        shares = values.clip(min=0) / values[:, -1:].clip(min=1)  # Under 1 only for zeros.
        return vectors * ((shares + settings.ridge) ** -0.25)[:, None] @ vectors.mT

    def refresh(states: list[State]) -> list[dict[int, jax.Array]]:
        """A block's only factor gets the power of -1/2."""
        found = decompose(workload, root, [state.kronecker_factors for state in states])
        return [{a: x @ x if len(own) == 1 else x for a, x in own.items()} for own in found]

    def directions(
        stacks: list[jax.Array], before: list[State], step: jax.Array
    ) -> tuple[list[jax.Array], list[State]]:
        states = [add_to_factors(settings, *pair) for pair in zip(stacks, before, strict=True)]
        kept = [state.inverse_roots for state in states]
        roots = jax.lax.cond(step % frequency == 0, lambda: refresh(states), lambda: kept)
        found, after = [], []
        for gradients, state, own in zip(stacks, states, roots, strict=True):
            adams, state = adam(settings, gradients, state._replace(inverse_roots=own), step)
            shampoos = transformed(state.mean, own)
            grafted = shampoos * (_norms(adams) / (_norms(shampoos) + 1e-16))
            found.append(jnp.where(step < frequency, adams, grafted) if own else adams)
            after.append(state)
        return found, after

    return block_optimizer(workload, settings, rate, State, directions)


def _norms(blocks: jax.Array) -> jax.Array:
    return jnp.linalg.norm(blocks, axis=(1, 2), keepdims=True)


get_batch_size, init_optimizer_state, data_selection, update_params, prepare_for_eval = (
    from_settings(ShampooSettings, shampoo)
)
