"""The JAX model of a family that describes its parameters with a `Layout`."""

import abc
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from timetrial.workloads import laid_out, spec
from timetrial.workloads.jax import kernels, losses, model
from timetrial.workloads.jax.adapter import Workload
from timetrial.workloads.jax.layers import Params, Pass
from timetrial.workloads.precision import Policy

_STATISTICS = "batch_stats"
#: AlgoPerf's `model_fn` has this argument in its image and speech workloads.
WITH_RUNNING_AVERAGE = ("use_running_average_bn", "dropout_rate")


class Model(laid_out.Model, model.Model):
    ready_made = losses

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self._read_layout(workload)
        leaves = self.layout.leaves
        self.param_shapes = _nest({path: spec.ShapeTuple(leaves[path].shape) for path in leaves})
        self.param_types = _nest({path: leaves[path].type for path in leaves})
        self.state_shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self._initial_state()
        )
        self.attention_kernel = "xla" if hasattr(self.shape, "heads") else None
        self._compiled = functools.lru_cache(maxsize=32)(self._compile)

    @abc.abstractmethod
    def apply(self, run: Pass, params: Params, batch: Any) -> Any:
        """The outputs, computed as if in fp32."""

    def build(self, words: Any) -> spec.ModelInitState:
        return self.place(self.layout.initial_weights(words))

    def place(self, tensors: Iterable[tuple[str, np.ndarray]]) -> spec.ModelInitState:
        """The parameters and a fresh state on the mesh, from weights under PyTorch's names."""

        def put(array: np.ndarray) -> jax.Array:
            sharding = self.workload.sharding_of(array.shape)
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

        return jax.tree.map(put, (_nest(self.layout.in_jax(tensors)), self._initial_state()))

    def forward(
        self,
        params: Any,
        state: Any,
        batch: Any,
        policy: Policy,
        rng: Any,
        dropout_rate: Any,
        uses_batch_statistics: bool | None = None,
    ) -> tuple[Any, Any]:
        rate = getattr(self.shape, "dropout_rate", 0.0) if dropout_rate is None else dropout_rate
        # A plain number is compiled in, so that a rate of 0 draws nothing.
        fixed, traced = (rate, None) if isinstance(rate, int | float) else (None, rate)
        by_batch = rng is not None if uses_batch_statistics is None else uses_batch_statistics
        given = {
            key: value for key, value in batch.items() if key.startswith(("inputs", "targets"))
        }
        return self._compiled(policy, fixed, by_batch)(params, state, given, rng, traced)

    def in_fp32(self, array: jax.Array) -> jax.Array:
        return array.astype(jnp.float32)

    def is_output(self, param_key: str) -> bool:
        return param_key.partition("/")[0] == self.layout.output_path

    def _compile(self, policy: Policy, fixed_rate: Any, by_batch: bool) -> Callable[..., Any]:
        remat, saves_memory = self.workload.execution.remat, self._is_tuned_for_a_gpu()

        def call(params: Any, state: Any, batch: Any, rng: Any, rate: Any) -> tuple[Any, Any]:
            statistics = traverse_util.flatten_dict(state[_STATISTICS], sep="/") if state else {}
            rate = fixed_rate if rate is None else rate
            kernel = functools.partial(self._fused_attention, policy, rng is not None)
            run = Pass(
                rng, rate, statistics, by_batch, remat, kernel, saves_memory, self.workload.mesh
            )
            outputs = self.apply(run, params, batch)
            return outputs, {_STATISTICS: _nest(run.statistics)} if state else None

        return jax.jit(self.governed(call, policy, batch_argnum=2))

    def _is_tuned_for_a_gpu(self) -> bool:
        execution = self.workload.execution
        is_wanted = execution.attention == "fused" and not execution.plain
        return is_wanted and self.workload.platform == "gpu"

    def _fused_attention(
        self, policy: Policy, trains: bool, q: Any, k: Any, v: Any, visible: Any, drops: bool
    ) -> jax.Array | None:
        """JAX gives cuDNN's kernel no dropout, and a mask only at an even length."""
        workload, (rows, _, length, size) = self.workload, q.shape
        fits = not drops and (visible is None or length % 2 == 0)
        serves = kernels.cudnn_serves(policy, size, workload.has_tf32)
        serves = serves and fits and self._is_tuned_for_a_gpu()
        if trains:
            workload.kernels_used.add("cudnn" if serves else "xla")
        if not serves:
            return None

        def cudnn(q: jax.Array, k: jax.Array, v: jax.Array, mask: Any = None) -> jax.Array:
            return jax.nn.dot_product_attention(q, k, v, mask=mask, implementation="cudnn")

        parts = [x.swapaxes(1, 2).astype(jnp.bfloat16) for x in (q, k, v)]
        if visible is not None:
            parts.append(jnp.broadcast_to(visible, (rows, 1, length, length)))
        mixed_BTHK = kernels.on_each_device(cudnn, rows, workload.mesh)(*parts)
        return mixed_BTHK.reshape(rows, length, -1).astype(jnp.float32)

    def _initial_state(self) -> Any:
        statistics = {
            f"{path}/{name}": np.full(width, value, np.float32)
            for path, width in self.layout.statistics.items()
            for name, value in (("mean", 0), ("var", 1))
        }
        return {_STATISTICS: _nest(statistics)} if statistics else None


def _nest(by_path: Mapping[str, Any]) -> dict[str, Any]:
    return traverse_util.unflatten_dict(dict(by_path), sep="/")
