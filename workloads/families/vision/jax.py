"""An image classifier's batch, in JAX."""

import jax
import jax.numpy as jnp

from timetrial.workloads.families.vision import data
from timetrial.workloads.model import DeviceBatch


def preprocess(classes: int, batch: DeviceBatch, devices: int) -> DeviceBatch:
    """Normalises the pixels, and applies any mixup."""
    images, targets = batch["inputs"], batch["targets"]
    if "share" in batch:
        share = batch["share"][:, None]
        own, other = (jax.nn.one_hot(labels, classes) for labels in targets)
        targets = share * own + (1 - share) * other
        own, other = (x.astype(jnp.float32) for x in (images[0], _predecessors(*images)))
        images = other + share[..., None, None] * (own - other)
    images = (images - jnp.array(data.MEAN)) / jnp.array(data.STD)
    return {"inputs": images, "targets": targets, "weights": None}


def _predecessors(images: jax.Array, before: jax.Array) -> jax.Array:
    """The image before each one. Each device has its own `before`, so no image changes device."""
    by_device = images.reshape(len(before), -1, *images.shape[1:])
    return jnp.concatenate((before[:, None], by_device[:, :-1]), axis=1).reshape(images.shape)
