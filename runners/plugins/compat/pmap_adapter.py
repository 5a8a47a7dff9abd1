"""Runs a plug-in that expects a leading axis of devices on its parameters and batches.

Between steps the arrays stay as the plug-in returned them. They are converted only for evals and
checkpoints, while the clock is stopped.
"""

from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np

from timetrial.common import trees
from timetrial.datasets.examples import Batch
from timetrial.runners.plugins.algorithm import Algorithm
from timetrial.workloads import jax_devices, spec
from timetrial.workloads.adapter import Adapter
from timetrial.workloads.jax.adapter import JaxWorkload, narrowed


class PmapAlgorithm(Algorithm):
    @property
    def params(self) -> spec.ParameterContainer:
        return jax.tree.map(_of_first_device, self.held_params)

    @property
    def model(self) -> spec.ModelInitState:
        has_state = cast(JaxWorkload, self.workload).state_shapes is not None
        return self.params, jax.tree.map(_of_first_device, self.model_state) if has_state else None

    def _hold_state(self, model_state: spec.ModelAuxiliaryState) -> spec.ModelAuxiliaryState:
        return jax.tree.map(_on_each_device, model_state)

    def unshared_params(self) -> Any:
        """Under local SGD and its like, each device has weights of its own."""
        stacks = map(_rows, jax.tree.leaves(self.held_params))
        is_shared = all(row.tobytes() == rows[0].tobytes() for rows in stacks for row in rows[1:])
        return None if is_shared else self.held_params

    def restore_params(self, params: spec.ParameterContainer, unshared: Any = None) -> None:
        self.held_params = jax.tree.map(_on_each_device, params) if unshared is None else unshared

    def _place(self, state: spec.OptimizerState) -> spec.OptimizerState:
        return state


def placer(workload: Adapter) -> Callable[[Batch], dict[str, spec.Tensor]]:
    """As `to_device`, for batches of the shape (devices, rows for each, ...)."""
    devices, preprocess = jax.device_count(), cast(JaxWorkload, workload).model.preprocess
    preprocess_each = preprocess and jax.jit(
        jax.vmap(lambda share: preprocess(share, 1)), out_shardings=jax_devices.batch_sharding()
    )

    def place(batch: Batch) -> dict[str, spec.Tensor]:
        stacked = trees.apply(lambda x: x.reshape(devices, -1, *x.shape[1:]), narrowed(batch))
        placed = jax_devices.shard_batch(stacked)
        return preprocess_each(placed) if preprocess_each else placed

    return place


def _of_first_device(leaf: Any) -> jax.Array:
    return jax_devices.replicate(_rows(leaf)[0])


def _on_each_device(leaf: jax.Array) -> jax.Array:
    shape, row = (jax.device_count(), *leaf.shape), np.array(leaf)[None]
    return jax.make_array_from_callback(shape, jax_devices.batch_sharding(), lambda _: row.copy())


def _rows(leaf: Any) -> np.ndarray:
    """A copy, since a view would keep the next step from reusing the buffer."""
    return np.array(leaf)
