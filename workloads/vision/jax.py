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
            own, other = (pixels.astype(jnp.float32) for pixels in images)
            images = other + share[..., None, None] * (own - other)
        images = (images - jnp.array(task.MEAN)) / jnp.array(task.STD)
        return {"inputs": images, "targets": targets, "weights": None}
