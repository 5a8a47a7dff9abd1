"""What the JAX baselines share: the schedule, and a step with any optax optimizer."""

import functools
from typing import Any

import jax
import optax

from timetrial.submissions.jax_gradients import gradients
from timetrial.submissions.recipe import Settings
from timetrial.workloads import spec

__all__ = ["train_step", "warmup_and_cosine"]


def warmup_and_cosine(workload: spec.Workload, settings: Settings, peak: float) -> optax.Schedule:
    """A linear warm-up to `peak`, and a cosine decay to zero."""
    warmup, steps = settings.steps(workload)
    return optax.warmup_cosine_decay_schedule(0.0, peak, warmup, max(steps, warmup + 1))


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=(3, 4, 5))
def train_step(
    workload: spec.Workload,
    settings: Settings,
    update: Any,
    state: Any,
    params: Any,
    model_state: Any,
    batch: Any,
    rng: Any,
) -> tuple[Any, Any, Any, jax.Array]:
    """Returns the new `state`, `params` and `model_state`, which it donates, and the loss."""
    smoothing, rate = settings.label_smoothing, settings.dropout_rate
    loss, slopes, model_state = gradients(
        workload, params, model_state, batch, rng, label_smoothing=smoothing, dropout_rate=rate
    )
    if settings.grad_clip is not None:
        slopes, _ = optax.clip_by_global_norm(settings.grad_clip).update(slopes, optax.EmptyState())
    updates, state = update(slopes, state, params)
    return state, optax.apply_updates(params, updates), model_state, loss
