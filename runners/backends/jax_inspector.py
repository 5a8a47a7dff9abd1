"""The referee's view of a JAX model, whose parameters are only arrays."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen

from timetrial.runners.backends import inspector
from timetrial.workloads import spec
from timetrial.workloads.lm.workload import LmWorkload


class Inspector(inspector.Inspector):
    libraries = (jnp, jax.nn, jax.lax, linen, linen.Module)

    def shapes(self, params: Any) -> dict[str, tuple[int, ...]]:
        leaves = jax.tree.leaves_with_path(params)
        return {jax.tree_util.keystr(path): np.shape(leaf) for path, leaf in leaves}

    def leaves(self, params: Any) -> Iterable[Any]:
        return jax.tree.leaves(params)

    def compare_training(
        self,
        params: Any,
        windows: np.ndarray,
        aside: inspector.TwinAside,
        judge: Callable[[float], None],
    ) -> None:
        """At once: the model is a pure function, so running it changes nothing."""
        was_run = self.workload.model_was_run
        found = _logits(self.workload, params, windows)
        self.workload.model_was_run = was_run
        with aside() as twin:
            expected = _logits(twin, params, windows)
            if found.shape != expected.shape:
                return judge(math.inf)
            judge(float(jnp.linalg.norm(found - expected) / jnp.linalg.norm(expected)))


def _logits(workload: LmWorkload, params: Any, windows: np.ndarray) -> jax.Array:
    def forward(params: Any, batch: Any, rng: jax.Array) -> jax.Array:
        logits, _ = workload.model_fn(params, batch, None, spec.ForwardPassMode.TRAIN, rng, True)
        return logits.astype(jnp.float32)

    return jax.jit(forward)(params, workload.to_device(windows), np.zeros(2, np.uint32))
