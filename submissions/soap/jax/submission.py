"""SOAP (Vyas et al., 2024): Adam in the eigenbases of Shampoo's factors, for each block of the
hidden layers' matrices. AdamW on the rest."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from timetrial.submissions.baseline_settings import SoapSettings
from timetrial.submissions.blocks import transformed
from timetrial.submissions.jax_blocks import adam, add_to_factors, block_optimizer, decompose, eigh
from timetrial.submissions.jax_recipe import from_settings
from timetrial.workloads import spec


class State(NamedTuple):
    """Both moments are kept in the eigenbases."""

    mean: jax.Array
    square: jax.Array
    kronecker_factors: dict[int, jax.Array]
    eigenbases: dict[int, jax.Array]


def soap(
    workload: spec.Workload, settings: SoapSettings, rate: optax.Schedule
) -> optax.GradientTransformation:
    def start(states: list[State]) -> list[State]:
        """The first gradient only gives the first bases."""
        factors = [state.kronecker_factors for state in states]
        bases = decompose(workload, lambda x: eigh(x)[1][..., ::-1], factors)
        return [
            State(0 * state.mean, 0 * state.square, state.kronecker_factors, new)
            for state, new in zip(states, bases, strict=True)
        ]

    def refresh(states: list[State]) -> list[State]:
        """One step of power iteration, on the vectors in the order of their eigenvalues."""
        ordered = [_ordered(state) for state in states]
        bases = decompose(workload, lambda x: jnp.linalg.qr(x).Q, [each for each, _ in ordered])
        after = []
        for state, (_, square), new in zip(states, ordered, bases, strict=True):
            mean = transformed(transformed(state.mean, state.eigenbases, backwards=True), new)
            # Not in the paper: after sparse gradients, the mean may turn to where the square is
            # zero, and be divided by epsilon alone. So it counts as one gradient at least.
            square = jnp.maximum(square, (1 - settings.beta2) * mean**2)
            after.append(State(mean, square, state.kronecker_factors, new))
        return after

    def directions(
        stacks: list[jax.Array], before: list[State], step: jax.Array
    ) -> tuple[list[jax.Array], list[State]]:
        found, states, step = [], [], step - 1
        for gradients, state in zip(stacks, before, strict=True):
            bases, state = state.eigenbases, add_to_factors(settings, gradients, state)
            rotated, state = adam(settings, transformed(gradients, bases), state, step)
            found.append(transformed(jnp.where(step > 0, rotated, 0), bases, backwards=True))
            states.append(state)
        branch = jnp.where(step > 0, 1 + (step % settings.precondition_frequency > 0), 0)
        return found, jax.lax.switch(branch, (start, refresh, lambda same: same), states)

    return block_optimizer(workload, settings, rate, State, directions)


def _ordered(state: State) -> tuple[dict[int, jax.Array], jax.Array]:
    """Each factor times its basis, and the second moment, by falling eigenvalue."""
    products, square = {}, state.square
    for axis, basis in state.eigenbases.items():
        product = state.kronecker_factors[axis] @ basis
        order = (basis * product).sum(1).argsort(axis=1, descending=True, stable=True)
        products[axis], square = _in_order(product, order, 2), _in_order(square, order, axis)
    return products, square


def _in_order(stack: jax.Array, order: jax.Array, axis: int) -> jax.Array:
    return jax.vmap(lambda matrix, own: jnp.take(matrix, own, axis - 1, mode="clip"))(stack, order)


get_batch_size, init_optimizer_state, data_selection, update_params, prepare_for_eval = (
    from_settings(SoapSettings, soap)
)
