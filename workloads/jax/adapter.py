"""The plug-in API over any JAX model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from timetrial.common import trees
from timetrial.common.errors import UsageError
from timetrial.datasets.examples import Batch, Data
from timetrial.workloads import families, jax_devices, spec
from timetrial.workloads.adapter import Adapter, nudged
from timetrial.workloads.audit import Operator
from timetrial.workloads.definition import Definition
from timetrial.workloads.execution import Execution
from timetrial.workloads.jax import audit, numerics
from timetrial.workloads.jax.model import Model
from timetrial.workloads.precision import Policy


class Workload(Adapter):
    """`mesh` may hold devices that aren't attached, to compile for them."""

    model: Model
    compiled = True

    def __init__(
        self,
        definition: Definition,
        execution: Execution,
        data: Data | None = None,
        variant: str | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        self.mesh = jax_devices.mesh() if mesh is None else mesh
        platform = self.mesh.devices.flat[0].platform
        has_tf32 = platform == "gpu" and _is_ampere_or_later(self.mesh.local_devices[0])
        super().__init__(definition, execution, data, platform, has_tf32, self.mesh.size)
        self.fsdp = execution.sharding == "fsdp"
        self.batch_sharding = NamedSharding(self.mesh, PartitionSpec("batch"))
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self._adopt(families.model_class(definition.family, "jax", variant)(self))
        self.param_shardings = jax.tree.map(
            lambda leaf: self.sharding_of(leaf.shape_tuple), self.param_shapes
        )
        if finish := self.model.finish:
            rows = self.batch_sharding
            self._finish = jax.jit(finish, static_argnums=1, in_shardings=rows, out_shardings=rows)
        self.eval_step = jax.jit(self._scores, out_shardings=self.batch_sharding)

    def sharding_of(self, shape: tuple[int, ...]) -> NamedSharding:
        """Under FSDP a matrix is split on its first axis that divides among the devices."""
        axes = [axis for axis, size in enumerate(shape) if size % self.mesh.size == 0]
        if not self.fsdp or len(shape) < 2 or not axes:
            return self.replicated
        return NamedSharding(self.mesh, PartitionSpec(*[None] * axes[0], "batch"))

    def init_model_fn(
        self,
        rng: spec.RandomState,
        dropout_rate: float | None = None,
        aux_dropout_rate: float | None = None,
    ) -> spec.ModelInitState:
        self.dropout_rate = self.dropout_rate if dropout_rate is None else dropout_rate
        words = jax.random.key_data(rng) if isinstance(rng, jax.Array) else rng
        params, state = self.model.build(words)
        return _nudge(params) if self.execution.nudged else params, state

    def specimen(self) -> spec.ModelInitState:
        return self.model.build(np.zeros(2, np.uint32))

    def model_fn(
        self,
        params: spec.ParameterContainer,
        augmented_and_preprocessed_input_batch: Mapping[str, jax.Array],
        model_state: spec.ModelAuxiliaryState,
        mode: spec.ForwardPassMode,
        rng: spec.RandomState,
        update_batch_norm: bool,
        *in_order: Any,
        **by_name: Any,
    ) -> tuple[spec.Tensor, spec.ModelAuxiliaryState]:
        self.model_was_run, batch = True, augmented_and_preprocessed_input_batch
        key, options = None, self._bound(in_order, by_name)
        if mode != spec.ForwardPassMode.EVAL:
            if rng is None and self.model.is_random:
                raise UsageError("this model draws random numbers, so `model_fn` needs an `rng`.")
            key = np.zeros(2, np.uint32) if rng is None else rng
        rate = options.get("dropout_rate")
        outputs, state = self.model.forward(
            params,
            self._own_state(model_state),
            batch,
            self.precision,
            key,
            self.dropout_rate if rate is None else rate,
            **self.model.settings(key is not None, update_batch_norm, options),
        )
        return outputs, state if update_batch_norm or state is None else model_state

    def _bound(self, in_order: tuple[Any, ...], by_name: dict[str, Any]) -> dict[str, Any]:
        names = self.model.options
        if len(in_order) > len(names) or by_name.keys() - set(names[len(in_order) :]):
            raise TypeError(f"after update_batch_norm, model_fn takes only {', '.join(names)}")
        return dict(zip(names, in_order, strict=False)) | by_name

    def _own_state(self, state: Any) -> Any:
        if state is None and self.model.state_shapes is not None:
            raise UsageError(
                f"this model has state ({', '.join(self.model.state_shapes)}), and the plug-in "
                "passed None for it. Pass `model_state` to `model_fn`, and return the new one."
            )
        return self.model.state_shapes and state

    def _count(self, losses: jax.Array, counted: jax.Array | None) -> jax.Array:
        if counted is None:
            return jnp.asarray(losses.size, jnp.float32)
        return jnp.sum(jnp.broadcast_to(counted, losses.shape), dtype=jnp.float32)

    def set_matmul_precision(self, policy: Policy) -> None:
        jax.config.update("jax_default_matmul_precision", numerics.setting(policy, self.has_tf32))

    def matmul_precision_is_set(self) -> bool:
        return jax.default_matmul_precision.value == numerics.setting(self.precision, self.has_tf32)

    def abstract_model(self) -> spec.ModelInitState:
        """The parameters and the model state as shapes, placed as they are in a trial."""
        params = jax.tree.map(
            lambda leaf, place: jax.ShapeDtypeStruct(leaf.shape_tuple, jnp.float32, sharding=place),
            self.param_shapes,
            self.param_shardings,
        )
        state = self.model.state_shapes
        return params, jax.tree.map(lambda leaf: leaf.update(sharding=self.replicated), state)

    def abstract_batch(self, rows: int, evaluates: bool = False) -> dict[str, Any]:
        batch = narrowed(self.sample(rows, self.device_count, evaluates))
        if self.model.finish:
            batch = jax.eval_shape(lambda given: self.model.finish(given, self.device_count), batch)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.batch_sharding), batch
        )

    def operators(self) -> list[Operator]:
        def loss(params: Any, state: Any, batch: Any) -> jax.Array:
            key = np.zeros(2, np.uint32)
            outputs, _ = self.model.forward(params, state, batch, self.precision, key, None)
            return self.loss_fn(batch["targets"], outputs, batch["weights"])["summed"]

        batch = self.abstract_batch(self.audited_rows * self.device_count)
        used = set(self.kernels_used)
        program = audit.without_dead_code(
            jax.make_jaxpr(jax.value_and_grad(loss))(*self.abstract_model(), batch).jaxpr
        )
        self.kernels_expected |= self.kernels_used
        self.kernels_used &= used
        found = audit.operators(program, self.platform, self.has_tf32)
        return [dataclasses.replace(each, flops=each.flops // self.device_count) for each in found]

    def local_rows(self, batch_size: int) -> np.ndarray:
        indices = self.batch_sharding.addressable_devices_indices_map((batch_size,))
        return np.sort(np.concatenate([np.arange(batch_size)[part] for part in indices.values()]))

    def to_device(self, batch: Batch) -> dict[str, spec.Tensor]:
        placed = narrowed(batch)
        if not self.batch_sharding.is_fully_addressable:
            placed = jax.make_array_from_process_local_data(self.batch_sharding, placed)
        elif not self.model.finish:  # A jitted call places its arguments faster itself.
            placed = jax.device_put(placed, self.batch_sharding)
        return self._finish(placed, self.device_count) if self.model.finish else placed

    def score(self, params: Any, model_state: Any, batch: dict[str, jax.Array]) -> Any:
        return self.eval_step(params, self.model.state_shapes and model_state, batch)

    def _scores(self, params: Any, state: Any, batch: dict[str, jax.Array]) -> Any:
        outputs = self.model.evaluate(params, self._own_state(state), batch, self.eval_precision)
        return self.model.scores(outputs, batch)

    def to_host(self, rows: jax.Array) -> np.ndarray:
        shards = sorted(rows.addressable_shards, key=lambda shard: shard.index[0].start or 0)
        return np.concatenate([np.asarray(shard.data) for shard in shards])


def narrowed(batch: Batch) -> Batch:
    """With `weights`. Floats become fp32 and integers int32, but for bytes, which are pixels."""

    def narrow(array: np.ndarray) -> np.ndarray:
        if array.dtype in (np.uint8, np.bool_):
            return array
        result = np.ascontiguousarray(array, np.float32 if array.dtype.kind == "f" else np.int32)
        may_overflow = result.dtype == np.int32 and not np.can_cast(array.dtype, np.int32)
        if may_overflow and not np.array_equal(result, array):
            raise UsageError("the data has integers beyond 32 bits, which JAX would cut short.")
        return result

    return trees.apply(narrow, {**batch, "weights": batch.get("weights")})


def _nudge(params: Any) -> Any:
    def one(leaf: jax.Array, number: int) -> jax.Array:
        shards = leaf.addressable_shards
        moved = [jax.device_put(nudged(np.asarray(s.data), number), s.device) for s in shards]
        return jax.make_array_from_single_device_arrays(leaf.shape, leaf.sharding, moved)

    leaves, structure = jax.tree.flatten(params)
    return jax.tree.unflatten(structure, map(one, leaves, range(len(leaves))))


def _is_ampere_or_later(device: Any) -> bool:
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return major.isdigit() and int(major) >= 8
