"""An image classifier's batch, in JAX."""

from typing import Any

import jax
import jax.numpy as jnp

from timetrial.workloads.jax import laid_out
from timetrial.workloads.vision import task


class Model(laid_out.Model):
    options = laid_out.WITH_RUNNING_AVERAGE

    def finish(self, batch: Any, devices: int) -> Any:
        images, targets = batch["inputs"], batch["targets"]
        if "share" in batch:
            share = batch["share"][:, None]
            own, other = (jax.nn.one_hot(labels, self.shape.classes) for labels in targets)
            targets = share * own + (1 - share) * other
            own, other = (x.astype(jnp.float32) for x in (images[0], _predecessors(*images)))
            images = other + share[..., None, None] * (own - other)
        images = (images - jnp.array(task.MEAN)) / jnp.array(task.STD)
        return {"inputs": images, "targets": targets, "weights": None}


def _predecessors(images: jax.Array, before: jax.Array) -> jax.Array:
    """The image before each one. Each device has its own `before`, so no image changes device."""
    by_device = images.reshape(len(before), -1, *images.shape[1:])
    return jnp.concatenate((before[:, None], by_device[:, :-1]), axis=1).reshape(images.shape)
