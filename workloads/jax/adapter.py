"""The plug-in API over any JAX model."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from timetrial.common import patching, trees
from timetrial.common.errors import UsageError
from timetrial.datasets.examples import Batch, Data
from timetrial.workloads import jax_devices, spec
from timetrial.workloads.adapter import Adapter, completed, nudged
from timetrial.workloads.audit import Operator
from timetrial.workloads.execution import Execution
from timetrial.workloads.jax import audit, covering, cpu, loss_scale, numerics, quantised
from timetrial.workloads.jax.model import JaxModel, Mode, Params, State
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.param_spec import NamedArrays
from timetrial.workloads.precision import Policy
from timetrial.workloads.task import Task

STATISTICS = "batch_stats"


class JaxWorkload(Adapter):
    """`mesh` may hold devices that aren't attached, to compile for them."""

    model: JaxModel
    loss_scale: loss_scale.LossScale | None
    framework, compiled = "jax", True

    def __init__(
        self,
        task: Task,
        execution: Execution,
        data: Data | None = None,
        variant: str | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        self.mesh = jax_devices.mesh() if mesh is None else mesh
        platform = self.mesh.devices.flat[0].platform
        has_tf32 = platform == "gpu" and _is_ampere_or_later(self.mesh.local_devices[0])
        types = ["bf16"] * cpu.has_bf16()  # XLA:CPU multiplies fp16 in fp32.
        super().__init__(task, execution, data, platform, has_tf32, self.mesh.size, types)
        self.fsdp = execution.sharding == "fsdp"
        self.batch_sharding = NamedSharding(self.mesh, PartitionSpec("batch"))
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        if self.precision.mode == "fp16":
            self.loss_scale = loss_scale.LossScale(self.replicated)
        self._load_model(variant)
        leaves = self.model.parameters.leaves
        self.param_shapes = nest({path: spec.ShapeTuple(leaves[path].shape) for path in leaves})
        self.model_params_types = nest({path: leaves[path].type for path in leaves})
        #: The model state as `jax.ShapeDtypeStruct`s, or None.
        self.state_shapes = self.model.state_shapes or jax.eval_shape(self._initial_statistics)
        self.usual_kernel = self.model.attention_kernel if task.family.has_attention else None
        self.param_shardings = jax.tree.map(
            lambda leaf: self.sharding_of(leaf.shape_tuple), self.param_shapes
        )
        if preprocess := self.model.preprocess:
            rows = self.batch_sharding
            self._preprocess = jax.jit(
                preprocess, static_argnums=1, in_shardings=rows, out_shardings=rows
            )
        self.eval_step = jax.jit(self._eval_outputs, out_shardings=self.batch_sharding)
        self._eval_whole = jax.jit(self._eval_outputs, out_shardings=self.replicated)
        self._tally = jax.jit(self._tally_pass, static_argnums=0, out_shardings=self.replicated)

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
        params, state = self._build(jax.random.key_data(rng) if isinstance(rng, jax.Array) else rng)
        return _nudge(params) if self.execution.nudged else params, state

    def dummy_model(self) -> spec.ModelInitState:
        return self._build(np.zeros(2, np.uint32))

    def _build(self, seed: spec.RandomState) -> spec.ModelInitState:
        if self.model.initialise:
            return self.model.initialise(seed)
        return self.with_weights(self.model.parameters.initial_weights(seed))

    def with_weights(self, weights: NamedArrays) -> spec.ModelInitState:
        def put(array: np.ndarray) -> jax.Array:
            sharding = self.sharding_of(array.shape)
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

        params = {path: put(values) for path, values in self.model.parameters.in_jax(weights)}
        return nest(params), jax.tree.map(put, self._initial_statistics())

    def _initial_statistics(self) -> State:
        statistics = {
            f"{path}/{name}": np.full(width, value, np.float32)
            for path, width in self.model.parameters.statistics.items()
            for name, value in (("mean", 0), ("var", 1))
        }
        return {STATISTICS: nest(statistics)} if statistics else None

    def apply_precision(
        self,
        function: Callable[..., Any],
        policy: Policy,
        batch_argnum: int | None = None,
        run: quantised.Pass | None = None,
    ) -> Callable[..., Any]:
        device, reference = (self.platform, self.has_tf32), self.execution.attention == "reference"
        coverable = self._coverable(policy) if run else ()
        return numerics.apply_precision(
            function, policy, *device, reference, self.mesh, batch_argnum, run, coverable
        )

    def compile_forward(self, function: Callable[..., Any], policy: Policy) -> Callable[..., Any]:
        """For `function(params, state, batch, rng, ...)`. The result takes `Mode.tallies` first."""

        def call(tallies: dict[str, jax.Array] | None, *arguments: Any) -> Any:
            run = self.new_pass(Mode(policy, arguments[3], tallies=tallies))
            return self.apply_precision(function, policy, 2, run)(*arguments)

        return jax.jit(call)

    def new_pass(self, mode: Mode) -> quantised.Pass | None:
        """For a call in an 8 or 4-bit mode."""
        if not mode.policy.recipe:
            return None
        return quantised.Pass(mode.policy, mode.rng, mode.tallies, self.covered)

    def _coverable(self, policy: Policy) -> set[str]:
        assert policy.recipe
        # A frozen weight has no type, so an embedding table is told by its name.
        frozen = (path for own in covering.sources({}, self.state_shapes) for path in own)
        others = (p for p in frozen if policy.recipe.covers_output or "embed" not in p.lower())
        return {*self.model.parameters.coverable(policy.recipe), *others}

    def scale_output_layer(self, params: Params, factor: float) -> Params:
        flat = traverse_util.flatten_dict(params, sep="/")
        return nest(
            {path: p * factor if self.is_output_params(path) else p for path, p in flat.items()}
        )

    def matmul(self, a: np.ndarray, b: np.ndarray, policy: Policy) -> np.ndarray:
        if policy.recipe:
            product = jax.jit(lambda a, b: quantised.linear(a, b, quantised.Pass(policy)))
            return np.asarray(product(a, b), np.float32)
        if linear := self.model.linear:
            return np.asarray(jax.jit(linear, static_argnums=2)(a, b, policy), np.float32)
        return np.asarray(jax.jit(self.apply_precision(jnp.matmul, policy))(a, b))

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
            if rng is None and self.is_random:
                who = "this model" if self.model.is_random else self.precision.mode
                raise UsageError(f"{who} draws random numbers, so `model_fn` needs an `rng`.")
            key = np.zeros(2, np.uint32) if rng is None else rng
        rate, by_batch = options.get("dropout_rate"), key is not None
        if rule := self.model.uses_batch_statistics:
            uses_running = options.get("use_running_average_bn")
            by_batch = (
                rule(by_batch, update_batch_norm) if uses_running is None else not uses_running
            )
        call = Mode(self.precision, key, self.dropout_rate if rate is None else rate, by_batch)
        params = _widened(params)
        outputs, state = self.model.forward(params, self._own_state(model_state), batch, call)
        if self.loss_scale and not self.loss_scale.is_applied:
            outputs = jax.tree.map(loss_scale.without_derivative, outputs)
        return outputs, state if update_batch_norm or state is None else model_state

    @property
    def is_random(self) -> bool:
        """Whether training draws from the key, for the model or for stochastic rounding."""
        recipe = self.precision.recipe
        return self.model.is_random or bool(recipe and recipe.is_stochastic)

    def _bound(self, in_order: tuple[Any, ...], by_name: dict[str, Any]) -> dict[str, Any]:
        names = [
            *["use_running_average_bn"] * bool(self.model.uses_batch_statistics),
            "dropout_rate",
        ]
        if len(in_order) > len(names) or by_name.keys() - set(names[len(in_order) :]):
            raise TypeError(f"after update_batch_norm, model_fn takes only {', '.join(names)}")
        return dict(zip(names, in_order, strict=False)) | by_name

    def _own_state(self, state: State) -> State:
        if state is None and self.state_shapes is not None:
            raise UsageError(
                f"this model has state ({', '.join(self.state_shapes)}), and the plug-in "
                "passed None for it. Pass `model_state` to `model_fn`, and return the new one."
            )
        return self.state_shapes and state

    def _tallies(
        self, model: spec.ModelInitState, batch: DeviceBatch, policy: Policy
    ) -> dict[str, np.ndarray]:
        scale = np.float32(self.loss_scale.value if self.loss_scale else 1)
        with patching.attributes(self, kernels_used=set(), covered=set()):
            found = self._tally(policy, model[0], self.state_shapes and model[1], batch, scale)
        return {path: np.asarray(each.addressable_data(0)) for path, each in found.items()}

    def _tally_pass(
        self, policy: Policy, params: Params, state: State, batch: DeviceBatch, scale: jax.Array
    ) -> dict[str, jax.Array]:
        batch, share = self._first_part(batch, self.device_count)

        def loss(tallies: dict[str, jax.Array]) -> jax.Array:
            mode = Mode(policy, np.zeros(2, np.uint32), None, True, tallies=tallies)
            outputs, _ = self.model.forward(params, state, batch, mode)
            return self._scaled_loss(outputs, batch, share * scale)

        return jax.grad(loss)({path: jnp.zeros(3) for path in self._coverable(policy)})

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
        state = self.state_shapes
        return params, jax.tree.map(lambda leaf: leaf.update(sharding=self.replicated), state)

    def abstract_batch(self, rows: int, evaluates: bool = False) -> dict[str, Any]:
        batch = narrowed(self.sample(rows, self.device_count, evaluates))
        if preprocess := self.model.preprocess:
            batch = jax.eval_shape(lambda given: preprocess(given, self.device_count), batch)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.batch_sharding), batch
        )

    def operators(self) -> list[Operator]:
        def loss(params: Params, state: State, batch: DeviceBatch) -> jax.Array:
            training = Mode(self.precision, np.zeros(2, np.uint32), uses_batch_statistics=True)
            outputs, _ = self.model.forward(params, state, batch, training)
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

    def to_device(self, batch: Batch) -> DeviceBatch:
        placed = narrowed(batch)
        if not self.batch_sharding.is_fully_addressable:
            placed = jax.make_array_from_process_local_data(self.batch_sharding, placed)
        elif not self.model.preprocess:  # A jitted call places its arguments faster itself.
            placed = jax.device_put(placed, self.batch_sharding)
        return self._preprocess(placed, self.device_count) if self.model.preprocess else placed

    def eval_outputs(
        self, model: spec.ModelInitState, batch: DeviceBatch
    ) -> dict[str, spec.Tensor]:
        return self.eval_step(model[0], self.state_shapes and model[1], batch)

    def eval_whole_batch(self, model: spec.ModelInitState, batch: Batch, seed: int) -> Batch:
        def put(x: np.ndarray) -> jax.Array:
            place = self.replicated if len(x) % self.device_count else self.batch_sharding
            return jax.make_array_from_callback(x.shape, place, x.__getitem__)

        given = (model[0], self.state_shapes and model[1], trees.apply(put, narrowed(batch)))
        found = self._eval_whole(*given, np.uint32(seed))
        return jax.tree.map(lambda x: np.asarray(x.addressable_data(0)), found)

    def _eval_outputs(
        self, params: Params, state: State, batch: DeviceBatch, seed: jax.typing.ArrayLike = 0
    ) -> dict[str, jax.Array]:
        model, policy, params = self.model, self.eval_precision, _widened(params)
        outputs, _ = model.forward(
            params, self._own_state(state), batch, Mode(policy, eval_seed=seed)
        )
        decoded = self.apply_precision(model.decode, policy)(params, batch) if model.decode else {}
        return model.eval_outputs(model.loss, outputs, batch) | decoded

    def to_host(self, rows: jax.Array) -> np.ndarray:
        shards = sorted(rows.addressable_shards, key=lambda shard: shard.index[0].start or 0)
        return np.concatenate([np.asarray(shard.data) for shard in shards])


def nest(by_path: Mapping[str, Any]) -> dict[str, Any]:
    return traverse_util.unflatten_dict(dict(by_path), sep="/")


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

    return trees.apply(narrow, completed(batch))


def _widened(params: Params) -> Params:
    """Weights that a plug-in has cast to bf16 compute as fp32 ones of the same values."""
    return jax.tree.map(lambda p: p.astype(jnp.float32) if p.dtype == jnp.bfloat16 else p, params)


def _nudge(params: Params) -> Params:
    def one(leaf: jax.Array, number: int) -> jax.Array:
        shards = leaf.addressable_shards
        moved = [jax.device_put(nudged(np.asarray(s.data), number), s.device) for s in shards]
        return jax.make_array_from_single_device_arrays(leaf.shape, leaf.sharding, moved)

    leaves, structure = jax.tree.flatten(params)
    return jax.tree.unflatten(structure, map(one, leaves, range(len(leaves))))


def _is_ampere_or_later(device: Any) -> bool:
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return major.isdigit() and int(major) >= 8
