"""The referee's view of a JAX model, whose parameters are only arrays."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen

from timetrial.common import patching
from timetrial.datasets.examples import Batch
from timetrial.runners.backends import interface
from timetrial.workloads import spec
from timetrial.workloads.adapter import Adapter
from timetrial.workloads.jax.adapter import JaxWorkload
from timetrial.workloads.jax.model import FROZEN
from timetrial.workloads.spec import ParameterContainer


class Inspector(interface.Inspector):
    libraries = (jnp, jax.nn, jax.lax, linen, linen.Module)

    def shapes(self, params: ParameterContainer) -> dict[str, tuple[int, ...]]:
        leaves = jax.tree.leaves_with_path(params)
        return {jax.tree_util.keystr(path): np.shape(leaf) for path, leaf in leaves}

    def leaves(self, params: ParameterContainer) -> Iterable[jax.Array]:
        return jax.tree.leaves(params)

    def state_checksum(self, model: spec.ModelInitState) -> str:
        return checksum(self._state(model))

    def frozen_weights(self, model: spec.ModelInitState) -> list[jax.Array]:
        return jax.tree.leaves(self._state(model).get(FROZEN))

    def _state(self, model: spec.ModelInitState) -> Mapping[str, Any]:
        """Where the model has none, a plug-in may keep what it likes there."""
        has_state = cast(JaxWorkload, self.workload).state_shapes is not None
        return model[1] if has_state and isinstance(model[1], Mapping) else {}

    def compare_training(self, model: spec.ModelInitState) -> None:
        """At once: the model is a pure function, so running it changes nothing."""
        workload, model = self.workload, (model[0], self._state(model) or None)
        rows = workload.local_sample(workload.audited_rows * workload.device_count)
        with patching.attributes(workload, model_was_run=False):
            found = _outputs(workload, model, rows, workload.dropout_rate)
        with self.using_reference() as reference:
            expected = _outputs(reference, model, rows, workload.dropout_rate)
            self.judge(interface.distance(found, expected))


def checksum(tree: Any) -> str:
    shards = (jnp.asarray(leaf).addressable_data(0) for leaf in jax.tree.leaves(tree))
    return " ".join(f"{zlib.crc32(np.array(shard).tobytes()):x}" for shard in shards)


def _outputs(
    workload: Adapter, model: spec.ModelInitState, rows: Batch, rate: float | None
) -> list[jax.Array]:
    def forward(
        params: ParameterContainer, state: Any, batch: Batch, rng: jax.Array
    ) -> list[jax.Array]:
        train = spec.ForwardPassMode.TRAIN
        outputs, _ = workload.model_fn(params, batch, state, train, rng, True, dropout_rate=rate)
        return [leaf.astype(jnp.float32) for leaf in jax.tree.leaves(outputs)]

    return jax.jit(forward)(*model, workload.to_device(rows), np.zeros(2, np.uint32))
