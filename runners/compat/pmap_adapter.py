"""Runs a plug-in that expects a leading axis of devices on its parameters and batches.

Between steps the arrays stay as the plug-in returned them. They are converted only for evals and
checkpoints, while the clock is stopped.
"""

from typing import Any

import jax
import numpy as np

from timetrial.runners.algorithm import Algorithm
from timetrial.workloads import jax_devices, spec


class PmapAlgorithm(Algorithm):
    @property
    def params(self) -> spec.ParameterContainer:
        """The first device's."""
        return jax.tree.map(lambda leaf: jax_devices.replicate(_rows(leaf)[0]), self.held_params)

    def unshared_params(self) -> Any:
        """Under local SGD and its like, each device has weights of its own."""
        stacks = map(_rows, jax.tree.leaves(self.held_params))
        is_shared = all(row.tobytes() == rows[0].tobytes() for rows in stacks for row in rows[1:])
        return None if is_shared else self.held_params

    def restore_params(self, params: spec.ParameterContainer, unshared: Any = None) -> None:
        self.held_params = jax.tree.map(_on_each_device, params) if unshared is None else unshared

    def _place(self, state: spec.OptimizerState) -> spec.OptimizerState:
        return state


def to_device(windows: np.ndarray) -> dict[str, spec.Tensor]:
    """A batch of shape (devices, rows for each, length)."""
    stacked = windows.reshape(jax.device_count(), -1, windows.shape[1])
    halves = [np.array(half, np.int32) for half in (stacked[..., :-1], stacked[..., 1:])]
    inputs, targets = jax_devices.shard_batch(halves)
    return {"inputs": inputs, "targets": targets, "weights": None}


def _on_each_device(leaf: jax.Array) -> jax.Array:
    shape, row = (jax.device_count(), *leaf.shape), np.array(leaf)[None]
    return jax.make_array_from_callback(shape, jax_devices.batch_sharding(), lambda _: row.copy())


def _rows(leaf: Any) -> np.ndarray:
    """A copy, since a view would keep the next step from reusing the buffer."""
    return np.array(leaf)
