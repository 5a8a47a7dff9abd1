"""The language model in JAX. It casts its own parts. `lm.pytorch` mirrors it."""

import dataclasses

import jax
import jax.numpy as jnp

from timetrial.common.errors import UsageError
from timetrial.workloads.families.lm.config import LmConfig
from timetrial.workloads.families.lm.jax import attention
from timetrial.workloads.families.lm.jax.model import Context, Transformer
from timetrial.workloads.families.lm.workload import eval_outputs, token_loss
from timetrial.workloads.jax import losses
from timetrial.workloads.jax.adapter import JaxWorkload
from timetrial.workloads.jax.model import JaxModel, Mode, Params, State
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.precision import Policy


def token_losses(
    logits_BTV: jax.Array, targets_BT: jax.Array, label_smoothing: jax.Array | float = 0.0
) -> jax.Array:
    """Compiled, this upcasts on the fly and never holds fp32 logits."""
    logits_BTV = logits_BTV.astype(jnp.float32)
    # A masked sum fuses with the other reductions, where a gather's gradient is a full scatter.
    is_target = jnp.arange(logits_BTV.shape[-1]) == targets_BT[..., None]
    expected_BT = jnp.sum(jnp.where(is_target, logits_BTV, 0.0), axis=-1)
    if isinstance(label_smoothing, jax.Array) or label_smoothing:
        expected_BT += label_smoothing * (logits_BTV.mean(axis=-1) - expected_BT)
    return jax.nn.logsumexp(logits_BTV, axis=-1) - expected_BT


def context_for(workload: JaxWorkload, policy: Policy) -> Context:
    config, kernel = workload.task.config, "reference"
    if workload.execution.attention == "fused":
        kernel = attention.kernel_name(config, policy, workload.platform, workload.has_tf32)
    remat, for_gpu = workload.execution.remat, workload.platform == "gpu"
    return Context(config, policy, workload.mesh, kernel, remat, workload.fsdp, for_gpu)


def jax_model(config: LmConfig, workload: JaxWorkload) -> JaxModel:
    if workload.fsdp and config.width % workload.mesh.size:
        raise UsageError(
            f"--sharding=fsdp can't split a width of {config.width} among "
            f"{workload.mesh.size} devices. Choose a width that is a multiple of that."
        )

    def forward(
        params: Params, state: State, batch: DeviceBatch, mode: Mode
    ) -> tuple[jax.Array, None]:
        inputs, context = batch["inputs"], context_for(workload, mode.policy)
        context = dataclasses.replace(context, run=workload.new_pass(mode))
        if mode.rng is not None:
            kernel = attention.kernel_at(inputs.shape[-1], context.attention_kernel)
            workload.kernels_used.add(kernel)
        return Transformer(context).apply({"params": params}, inputs), None  # type: ignore[return-value]

    def linear(x: jax.Array, kernel: jax.Array, policy: Policy) -> jax.Array:
        return dataclasses.replace(context_for(workload, policy), fsdp=False).dense(x, kernel)

    return JaxModel(
        parameters=config.param_spec(),
        forward=forward,
        loss=token_loss(token_losses, losses.ready_made("cross_entropy").activation),
        eval_outputs=eval_outputs,
        weights_ndim=2,
        linear=linear,
        attention_kernel=context_for(workload, workload.precision).attention_kernel,
    )
