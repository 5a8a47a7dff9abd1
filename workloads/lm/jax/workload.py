"""The plug-in API over the JAX model."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from timetrial.common.errors import UsageError
from timetrial.workloads import jax_devices, spec
from timetrial.workloads.execution import Execution
from timetrial.workloads.lm import weights
from timetrial.workloads.lm.definition import Definition
from timetrial.workloads.lm.jax import attention, layout, loss
from timetrial.workloads.lm.jax.model import Config, Transformer
from timetrial.workloads.lm.workload import LmWorkload
from timetrial.workloads.precision import Policy


class Workload(LmWorkload):
    """`mesh` may hold devices that aren't attached, to compile for them."""

    compiled = True

    def __init__(
        self, definition: Definition, execution: Execution, mesh: Mesh | None = None
    ) -> None:
        self.mesh = jax_devices.mesh() if mesh is None else mesh
        platform = self.mesh.devices.flat[0].platform
        self._has_tf32 = platform == "gpu" and _is_ampere_or_later(self.mesh.local_devices[0])
        super().__init__(definition, execution, platform, self._has_tf32, self.mesh.size)
        self.fsdp = execution.sharding == "fsdp"
        if self.fsdp and definition.model.width % self.mesh.size:
            raise UsageError(
                f"--sharding=fsdp can't split a width of {definition.model.width} among "
                f"{self.mesh.size} devices. Choose a width that is a multiple of that."
            )
        self.batch_sharding = NamedSharding(self.mesh, PartitionSpec("batch"))
        self.param_shapes, self.model_params_types = layout.shapes_and_types(definition.model)
        self.param_shardings = jax.tree.map(
            lambda leaf: self._sharding(leaf.shape_tuple), self.param_shapes
        )
        self.model = self._model(self.precision)
        self.attention_kernel = self.model.config.attention_kernel
        self.eval_step = jax.jit(self._window_losses, out_shardings=self.batch_sharding)

    def _sharding(self, shape: tuple[int, ...]) -> NamedSharding:
        return layout.parameter_sharding(shape, self.mesh, self.fsdp)

    def _model(self, policy: Policy) -> Transformer:
        shape, kernel = self.definition.model, "reference"
        if self.execution.attention == "fused":
            kernel = attention.kernel_name(shape, policy, self.platform, self._has_tf32)
        remat, for_gpu = self.execution.remat, self.platform == "gpu"
        return Transformer(Config(shape, policy, self.mesh, kernel, remat, self.fsdp, for_gpu))

    def init_model_fn(
        self,
        rng: spec.RandomState,
        dropout_rate: float | None = None,
        aux_dropout_rate: float | None = None,
    ) -> spec.ModelInitState:
        if isinstance(rng, jax.Array):
            rng = jax.random.key_data(rng)
        return self.place(weights.initial_weights(self.definition.model, rng)), None

    def place(self, tensors: Iterable[tuple[str, np.ndarray]]) -> dict[str, Any]:
        """The parameter tree on the mesh, from weights under their PyTorch names."""
        placed = {}
        for name, values in tensors:
            for path, view in layout.leaves(name, values, self.definition.model):
                placed[path] = jax.make_array_from_callback(
                    view.shape, self._sharding(view.shape), view.__getitem__
                )
        return layout.nest(placed)

    def model_fn(
        self,
        params: spec.ParameterContainer,
        augmented_and_preprocessed_input_batch: Mapping[str, jax.Array],
        model_state: spec.ModelAuxiliaryState,
        mode: spec.ForwardPassMode,
        rng: spec.RandomState,
        update_batch_norm: bool,
        dropout_rate: float = 0.0,
    ) -> tuple[spec.Tensor, None]:
        inputs = augmented_and_preprocessed_input_batch["inputs"]
        self.model_was_run = True
        self.kernels_used.add(attention.kernel_at(inputs.shape[-1], self.attention_kernel))
        return self.model.apply({"params": params}, inputs), None

    def loss_fn(
        self,
        label_batch: jax.Array,
        logits_batch: jax.Array,
        mask_batch: jax.Array | None = None,
        label_smoothing: float = 0.0,
    ) -> dict[str, jax.Array]:
        losses_BT = loss.token_losses(logits_batch, label_batch, label_smoothing)
        if mask_batch is None:
            count = jnp.asarray(losses_BT.size, jnp.float32)
        else:
            losses_BT, count = losses_BT * mask_batch, jnp.sum(mask_batch, dtype=jnp.float32)
        return {"summed": losses_BT.sum(), "n_valid_examples": count, "per_example": losses_BT}

    def output_activation_fn(self, logits_batch: jax.Array, framework: str) -> jax.Array:
        return jax.nn.softmax(logits_batch.astype(jnp.float32))

    def is_output_params(self, param_key: spec.ParameterKey) -> bool:
        return param_key.split("/")[-1] in ("embed", "embedding")

    def set_matmul_precision(self, policy: Policy) -> None:
        jax.config.update("jax_default_matmul_precision", self._setting(policy))

    def matmul_precision_is_set(self) -> bool:
        return jax.default_matmul_precision.value == self._setting(self.precision)

    def _setting(self, policy: Policy) -> str:
        """For a plug-in's own fp32 matmuls, which are as in tf32 unless the mode is fp32."""
        if policy.mode == "fp32":
            return "highest"
        return "default" if self._has_tf32 else "high"

    def dense_matmul(self, a: np.ndarray, b: np.ndarray, policy: Policy) -> np.ndarray:
        config = dataclasses.replace(self._model(policy).config, fsdp=False)
        return np.asarray(jax.jit(config.dense)(a, b), np.float32)

    def local_rows(self, batch_size: int) -> np.ndarray:
        indices = self.batch_sharding.addressable_devices_indices_map((batch_size,))
        return np.sort(np.concatenate([np.arange(batch_size)[part] for part in indices.values()]))

    def to_device(self, windows: np.ndarray) -> dict[str, spec.Tensor]:
        halves = [np.array(half, np.int32) for half in (windows[:, :-1], windows[:, 1:])]
        if self.batch_sharding.is_fully_addressable:
            inputs, targets = jax.device_put(halves, self.batch_sharding)
        else:
            inputs, targets = jax.make_array_from_process_local_data(self.batch_sharding, halves)
        return {"inputs": inputs, "targets": targets, "weights": None}

    def window_losses(self, params: Any, batch: dict[str, jax.Array]) -> jax.Array:
        return self.eval_step(params, batch)

    def _window_losses(self, params: Any, batch: dict[str, jax.Array]) -> jax.Array:
        logits_BTV: Any = self._model(self.eval_precision).apply(
            {"params": params}, batch["inputs"]
        )
        return loss.token_losses(logits_BTV, batch["targets"]).sum(-1)

    def to_host(self, rows: jax.Array) -> np.ndarray:
        shards = sorted(rows.addressable_shards, key=lambda shard: shard.index[0].start or 0)
        return np.concatenate([np.asarray(shard.data) for shard in shards])


def _is_ampere_or_later(device: Any) -> bool:
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return major.isdigit() and int(major) >= 8
