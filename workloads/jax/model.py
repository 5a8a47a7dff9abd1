"""What a family's JAX model provides."""

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from timetrial.workloads import family, spec
from timetrial.workloads.jax import numerics
from timetrial.workloads.precision import Policy

if TYPE_CHECKING:
    from timetrial.workloads.jax.adapter import Workload

#: The part of the model state that holds the weights which aren't trained.
FROZEN = "frozen_params"


class Model(family.Model):
    #: The model state as `jax.ShapeDtypeStruct`s, or None.
    state_shapes: Any = None
    #: What `model_fn` takes after `update_batch_norm`, in order.
    options: tuple[str, ...] = ("dropout_rate",)
    #: `finish(batch, devices)` makes the batch that plug-ins get, from the host's compact one.
    finish: Any = None

    def __init__(self, workload: "Workload") -> None:
        self.workload = workload

    @abc.abstractmethod
    def build(self, words: Any) -> spec.ModelInitState:
        """On the workload's mesh, with the initial weights that the words stand for."""

    @abc.abstractmethod
    def forward(
        self, params: Any, state: Any, batch: Any, policy: Policy, rng: Any, dropout_rate: Any
    ) -> tuple[Any, Any]:
        """The outputs and the new state. It trains if `rng` isn't None."""

    def settings(self, trains: bool, updates: bool, options: dict[str, Any]) -> dict[str, Any]:
        """Further keywords for `forward`, from those of a call of `model_fn`."""
        return {}

    def evaluate(self, params: Any, state: Any, batch: Any, policy: Policy) -> Any:
        """What `scores` gets."""
        return self.forward(params, state, batch, policy, None, None)[0]

    def row_weights(self, rows: int) -> jax.Array:
        """`weights` under which every example counts in full."""
        return jnp.ones(rows)

    def dense(self, a: np.ndarray, b: np.ndarray, policy: Policy) -> np.ndarray:
        return np.asarray(jax.jit(self.governed(jnp.matmul, policy))(a, b))

    def governed(
        self, function: Callable[..., Any], policy: Policy, batch_argnum: int | None = None
    ) -> Callable[..., Any]:
        workload = self.workload
        device = (workload.platform, workload.has_tf32)
        reference = workload.execution.attention == "reference"
        return numerics.governed(function, policy, *device, reference, workload.mesh, batch_argnum)
