"""A JAX plug-in's steps, traced on shapes alone and compiled by the accelerator's compiler."""

import dataclasses
import itertools
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state
from jax.sharding import NamedSharding

from timetrial.benchmarks.plan import program, sizing
from timetrial.benchmarks.plan.topology import Gpus, Topology
from timetrial.common import patching
from timetrial.common.errors import UsageError
from timetrial.runners.base.options import Options
from timetrial.runners.plugins.algorithm import as_namedtuple, train_state
from timetrial.runners.plugins.loading import Plugin
from timetrial.workloads import registry, spec
from timetrial.workloads.jax.adapter import JaxWorkload
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.task import Task

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class Sizer(sizing.Sizer):
    workload: JaxWorkload
    left_out = "fragmentation, the queued batches, and branches that later steps take"

    def __init__(
        self,
        options: Options,
        task: Task,
        topology: Topology,
        point: dict[str, Any] | None,
    ) -> None:
        data = registry.shaping_data(task, options.data_dir)
        workload = cast(JaxWorkload, registry.build(task, "jax", options.execution, data))
        super().__init__(workload, options, point)
        self._training = Training(workload, self.plugin, point)
        devices = jax.devices()
        if isinstance(topology, Gpus):
            self.limit_bytes, kind = topology.pool_bytes, topology.card.kind
            self._describe = program.describe_on_gpu
            self.left_out += ". CUDA and NCCL take their memory outside the pool"
        else:
            self.limit_bytes, kind = devices[0].device_memory_bytes_limit, devices[0].device_kind
            self._describe = program.describe_on_tpu
        self.devices = {
            "platform": workload.platform,
            "kind": kind,
            "count": len(devices),
            "processes": len({device.process_index for device in devices}),
        }

    def train(self, batch_size: int) -> sizing.Step:
        return self._describe(self._training.lower(batch_size), self.limit_bytes)

    def evaluate(self, rows: int) -> sizing.Step:
        state_bytes = program.bytes_per_device(self._training.state())
        return self._describe(lower_eval(self.workload, rows), self.limit_bytes, state_bytes)

    def restoring_bytes(self) -> int:
        """One set: a resume lets go of the fresh weights and state before it places the saved."""
        weights = jax.tree.leaves(self.workload.abstract_model())
        return program.bytes_per_device([*weights, *self._training.state()])


def lower_eval(workload: JaxWorkload, rows: int) -> jax.stages.Lowered:
    with workload.evaluating():
        batch = workload.abstract_batch(rows, evaluates=True)
        return workload.eval_step.lower(*workload.abstract_model(), batch)


@dataclasses.dataclass(frozen=True)
class Training:
    """All of one `update_params` call as one program."""

    workload: JaxWorkload
    plugin: Plugin
    point: Mapping[str, Any] | None = None

    def state(self) -> list[jax.ShapeDtypeStruct]:
        """The optimizer's arrays. One of a parameter's shape is split like it, as by zeros_like,
        unless it has a sharding constraint."""
        workload, model = self.workload, self.workload.abstract_model()
        shapes = {leaf.shape for leaf in jax.tree.leaves(model[0])}

        def placed(leaf: jax.ShapeDtypeStruct, constraint: Any) -> jax.ShapeDtypeStruct:
            usual = workload.sharding_of(leaf.shape * (leaf.shape in shapes))
            return leaf.update(sharding=constraint or usual)

        try:
            trace = jax.make_jaxpr(lambda *args: _arrays(self._init(*args)), return_shape=True)
            traced, arrays = trace(model, self._key())
        except _NEEDS_VALUES as error:
            raise _untraceable("init_optimizer_state", error) from error
        calls = (call for call in traced.eqns if call.primitive.name == "sharding_constraint")
        constraints = {id(call.outvars[0]): call.params["sharding"] for call in calls}
        pairs = zip(arrays, traced.jaxpr.outvars, strict=True)
        return [placed(leaf, constraints.get(id(variable))) for leaf, variable in pairs]

    def lower(self, batch_size: int) -> jax.stages.Lowered:
        workload = self.workload
        inputs = (
            self.state(),
            workload.abstract_model(),
            workload.abstract_batch(batch_size),
            self._key(),
        )
        try:
            return self._lower(inputs, logs=True)
        except _NEEDS_VALUES:
            pass  # Many plug-ins read the loss back only on the steps that they log.
        try:
            return self._lower(inputs, logs=False)
        except _NEEDS_VALUES as error:
            raise _untraceable("update_params", error) from error

    def _lower(self, inputs: Any, logs: bool) -> jax.stages.Lowered:
        leaves, structure = jax.tree.flatten(inputs)

        def train_step(*leaves: jax.Array) -> list[jax.Array]:
            with _keeping_placements():
                return self._update(logs, *jax.tree.unflatten(structure, leaves))

        # An inner jit's donations are ignored, so the outer one repeats them, and no others.
        jaxpr = jax.jit(train_step).trace(*leaves).jaxpr.jaxpr
        donated = {
            id(operand)
            for call in jaxpr.eqns
            for operand in itertools.compress(call.invars, call.params.get("donated_invars", ()))
        }
        positions = [index for index, each in enumerate(jaxpr.invars) if id(each) in donated]
        return jax.jit(train_step, donate_argnums=positions).lower(*leaves)

    def _update(
        self,
        logs: bool,
        arrays: list[jax.Array],
        model: spec.ModelInitState,
        batch: DeviceBatch,
        rng: jax.Array,
    ) -> list[jax.Array]:
        workload, module, hyperparameters = self.workload, self.plugin.module, self._point()
        workload.metrics_logger = logger = _Logger() if logs else None
        step, (params, model_state) = 0 if logs else 1, model
        # A fresh state supplies the functions and plain values around the arrays.
        given = iter(arrays)
        state = jax.tree.map(
            lambda leaf: next(given) if _is_traced(leaf) else leaf, self._init(model, rng)
        )
        queue = (dict(batch) for _ in itertools.count())
        returned = module.update_params(
            workload=workload,
            current_param_container=params,
            current_params_types=workload.model_params_types,
            model_state=model_state,
            hyperparameters=hyperparameters,
            batch=module.data_selection(
                workload, queue, state, params, model_state, hyperparameters, step, rng
            ),
            loss_type=workload.loss_type,
            optimizer_state=state,
            eval_results=[],
            global_step=step,
            rng=rng,
            **({"train_state": train_state()} if self.plugin.takes_train_state else {}),
        )
        return _arrays((returned, logger and logger.values))

    def _init(self, model: spec.ModelInitState, rng: jax.Array) -> spec.OptimizerState:
        init = self.plugin.module.init_optimizer_state
        return init(self.workload, *model, self._point(), rng)

    def _point(self) -> Any:
        return None if self.point is None else as_namedtuple(self.point)

    def _key(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((2,), jnp.uint32, sharding=self.workload.replicated)


class _Logger:
    """Keeps what is logged among the program's results, or the compiler would drop it."""

    def __init__(self) -> None:
        self.values: list[Any] = []

    def append_scalar_metrics(self, metrics: Mapping[str, Any], global_step: int) -> None:
        self.values += metrics.values()


def _keeping_placements() -> AbstractContextManager[Any]:
    """`jit` ignores `device_put`, which must still count where the plug-in calls it outside one."""
    device_put, outside = jax.device_put, get_opaque_trace_state()

    def place(tree: Any, device: Any = None, **options: Any) -> Any:
        targets = jax.tree.leaves(device)
        on_mesh = targets and all(isinstance(target, NamedSharding) for target in targets)
        if on_mesh and get_opaque_trace_state() == outside:
            return jax.lax.with_sharding_constraint(tree, device)
        return device_put(tree, device, **options)

    return patching.attributes(jax, device_put=place)


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _arrays(tree: Any) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if _is_traced(leaf)]


def _untraceable(function: str, error: Exception) -> UsageError:
    cause = str(error).partition("\n")[0]
    return UsageError(
        f"the plug-in's {function} reads an array's value, and plan has only shapes ({cause})\n"
        "Keep that work inside jax.jit, or plan a shipped baseline instead."
    )
