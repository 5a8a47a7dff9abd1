"""Skips a step by going back to a copy of the state from before it.

The gradient helper runs inside the plug-in's own jitted function. So the scale goes in, and news of
an overflow comes out, through array references that the function closes over.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from timetrial.common.errors import UsageError
from timetrial.workloads import loss_scale
from timetrial.workloads.loss_scale import Held

_copy = jax.jit(jnp.copy)


class LossScale(loss_scale.LossScale):
    def __init__(self, replicated: NamedSharding) -> None:
        self._replicated, self._before = replicated, (None, None, None)
        self._scale, self._overflowed = (jax.new_ref(self._put(0)) for _ in range(2))
        super().__init__()

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self._scale[...] = self._put(self.value)

    def begin_step(self, held: Held) -> None:
        self._overflowed[...] = self._put(0)
        self._before = jax.tree.map(_kept, held)  # The step may donate them.

    def end_step(self, held: Held) -> Held:
        before, self._before, value = self._before, (None, None, None), self.value
        overflowed = bool(np.asarray(self._overflowed[...].addressable_data(0)))
        is_skipped = overflowed and value > loss_scale.LEAST
        self._count_step(is_skipped)
        if self.value != value:
            self._scale[...] = self._put(self.value)
        return before if is_skipped else held

    def read(self) -> jax.Array:
        """The scale, as it is when the traced function runs."""
        if jax.sharding.get_abstract_mesh().manual_axes:
            raise UsageError(
                "fp16's loss scale can't reach a step under pmap or shard_map. Take the gradients "
                "under jax.jit, or choose --precision=bf16."
            )
        return self._scale[...]

    def note(self, gradients: Any) -> None:
        is_finite = jnp.stack([jnp.isfinite(each).all() for each in jax.tree.leaves(gradients)])
        self._overflowed[...] = jnp.maximum(self._overflowed[...], ~is_finite.all())

    def _put(self, value: float) -> jax.Array:
        return jax.make_array_from_callback((), self._replicated, lambda _: np.float32(value))


def _kept(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return _copy(leaf)
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    inside = jax.tree.leaves(list(getattr(leaf, "__dict__", {}).values()))
    if any(isinstance(each, jax.Array) for each in inside):
        raise UsageError(
            f"the plug-in keeps arrays in a {type(leaf).__name__}, which is no pytree, so fp16 "
            "couldn't undo a step that overflows. Keep them in dicts, tuples or registered classes."
        )
    return leaf


@jax.custom_jvp
def without_derivative(x: jax.Array) -> jax.Array:
    return x


@without_derivative.defjvp
def _refuse(given: Any, tangents: Any) -> Any:
    raise loss_scale.unscaled_gradients("jax")
