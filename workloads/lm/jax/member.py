"""The transformer as a member of its family. It casts its own parts."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from timetrial.common.errors import UsageError
from timetrial.workloads import spec
from timetrial.workloads.jax import model
from timetrial.workloads.jax.adapter import Workload
from timetrial.workloads.lm import weights
from timetrial.workloads.lm.jax import attention, layout, loss
from timetrial.workloads.lm.jax.model import Config, Transformer
from timetrial.workloads.lm.shape import ModelShape
from timetrial.workloads.precision import Policy


class Model(model.Model):
    attention_kernel: str

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self.shape: ModelShape = workload.definition.model
        self.width = self.shape.width
        if workload.fsdp and self.width % workload.mesh.size:
            raise UsageError(
                f"--sharding=fsdp can't split a width of {self.width} among "
                f"{workload.mesh.size} devices. Choose a width that is a multiple of that."
            )
        self.param_shapes, self.param_types = layout.shapes_and_types(self.shape)
        self.attention_kernel = self.config(workload.precision).attention_kernel

    def config(self, policy: Policy) -> Config:
        workload, kernel = self.workload, "reference"
        if workload.execution.attention == "fused":
            kernel = attention.kernel_name(self.shape, policy, workload.platform, workload.has_tf32)
        remat, for_gpu = workload.execution.remat, workload.platform == "gpu"
        return Config(self.shape, policy, workload.mesh, kernel, remat, workload.fsdp, for_gpu)

    def build(self, words: Any) -> spec.ModelInitState:
        return self.place(weights.initial_weights(self.shape, words)), None

    def place(self, tensors: Iterable[tuple[str, np.ndarray]]) -> dict[str, Any]:
        """The parameter tree on the mesh, from weights under their PyTorch names."""
        placed = {}
        for name, values in tensors:
            for path, view in layout.leaves(name, values, self.shape):
                placed[path] = jax.make_array_from_callback(
                    view.shape, self.workload.sharding_of(view.shape), view.__getitem__
                )
        return layout.nest(placed)

    def forward(
        self, params: Any, state: Any, batch: Any, policy: Policy, rng: Any, dropout_rate: Any
    ) -> tuple[Any, None]:
        inputs, config = batch["inputs"], self.config(policy)
        if rng is not None:
            kernel = attention.kernel_at(inputs.shape[-1], config.attention_kernel)
            self.workload.kernels_used.add(kernel)
        return Transformer(config).apply({"params": params}, inputs), None

    def losses(self, outputs: Any, targets: Any, label_smoothing: Any) -> tuple[Any, None]:
        return loss.token_losses(outputs, targets, label_smoothing), None

    def weights_for(self, mask: Any, losses: Any) -> Any:
        """A mask with one axis is of positions."""
        return mask

    def row_weights(self, rows: int) -> jax.Array:
        return jnp.ones((rows, 1))

    def scores(self, outputs: Any, batch: Any) -> dict[str, jax.Array]:
        return {"loss": self.losses(outputs, batch["targets"], 0.0)[0].sum(-1)}

    def activation(self, outputs: jax.Array) -> jax.Array:
        return jax.nn.softmax(outputs.astype(jnp.float32))

    def is_output(self, param_key: str) -> bool:
        return param_key.split("/")[-1] in ("embed", "embedding")

    def dense(self, a: np.ndarray, b: np.ndarray, policy: Policy) -> np.ndarray:
        config = dataclasses.replace(self.config(policy), fsdp=False)
        return np.asarray(jax.jit(config.dense)(a, b), np.float32)
