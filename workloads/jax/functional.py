"""Makes a model's `forward` from a plain function of its parameters, built from `layers`."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import traverse_util

from timetrial.workloads.jax import kernels, rounding
from timetrial.workloads.jax.adapter import STATISTICS, JaxWorkload, nest
from timetrial.workloads.jax.layers import Pass
from timetrial.workloads.jax.model import Forward, Mode, Params, State
from timetrial.workloads.losses import Outputs
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.precision import Policy


def forward(
    workload: JaxWorkload,
    apply: Callable[..., Outputs],
    dropout_rate: float = 0.0,
) -> Forward:
    """`apply(config, run, params, batch)` computes the outputs as if in fp32. `run` is a `Pass`."""
    execution = workload.execution
    is_tuned = workload.platform == "gpu" and execution.attention == "fused" and not execution.plain

    @functools.lru_cache(maxsize=32)
    def compiled(
        policy: Policy, fixed_rate: float | None, by_batch: bool
    ) -> Callable[..., Outputs]:
        def call(
            params: Params,
            state: State,
            batch: DeviceBatch,
            rng: jax.Array | None,
            rate: jax.Array | None,
        ) -> tuple[Outputs, State]:
            run = Pass(
                rng,
                fixed_rate if rate is None else rate,
                traverse_util.flatten_dict(state[STATISTICS], sep="/") if state else {},
                by_batch,
                execution.remat,
                functools.partial(_fused_attention, workload, policy, is_tuned, rng is not None),
                is_tuned,
                workload.mesh,
            )
            outputs = apply(workload.task.config, run, params, batch)
            return outputs, {STATISTICS: nest(run.statistics)} if state else None

        return workload.compile_forward(call, policy)

    def forward(
        params: Params, state: State, batch: DeviceBatch, mode: Mode
    ) -> tuple[Outputs, State]:
        rate = dropout_rate if mode.dropout_rate is None else mode.dropout_rate
        # A plain number is compiled in, so that a rate of 0 draws nothing.
        fixed, traced = (rate, None) if isinstance(rate, int | float) else (None, rate)
        given = {key: batch[key] for key in batch if key.startswith(("inputs", "targets"))}
        call = compiled(mode.policy, fixed, mode.uses_batch_statistics)
        return call(mode.tallies, params, state, given, mode.rng, traced)

    return forward


def _fused_attention(
    workload: JaxWorkload,
    policy: Policy,
    is_wanted: bool,
    trains: bool,
    *qkv: jax.Array,
    visible: jax.Array | None,
    drops: bool,
) -> jax.Array | None:
    """JAX gives cuDNN's kernel no dropout, and a mask only at an even length."""
    rows, _, length, size = qkv[0].shape
    fits = not drops and (visible is None or length % 2 == 0)
    serves = is_wanted and fits and kernels.cudnn_serves(policy, size, workload.has_tf32)
    if trains:
        workload.kernels_used.add("cudnn" if serves else "xla")
    if not serves:
        return None

    def cudnn(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        return jax.nn.dot_product_attention(q, k, v, mask=mask, implementation="cudnn")

    parts = [x.swapaxes(1, 2).astype(rounding.DTYPES[policy.half]) for x in qkv]
    if visible is not None:
        parts.append(jnp.broadcast_to(visible, (rows, 1, length, length)))
    mixed_BTHK = kernels.on_each_device(cudnn, rows, workload.mesh)(*parts)
    return mixed_BTHK.reshape(rows, length, -1).astype(jnp.float32)
