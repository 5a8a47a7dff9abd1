"""XLA:CPU can't run a bf16 product that it has folded a transpose into."""

import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest

from timetrial.workloads.families.lm.config import LmConfig
from timetrial.workloads.families.lm.jax import matmul
from timetrial.workloads.precision import Policy

BF16 = Policy("bf16", "bf16")


def whole_numbers(*shape):
    """Small enough for every product and sum to be exact in bf16."""
    return np.random.RandomState(0).randint(-1, 2, shape).astype(np.float32)


@pytest.mark.parametrize("x_shape", [(2, 8, 16), (1, 1, 16), (3, 7, 1), (9,)])
def test_a_transposed_kernel_gets_its_exact_gradient(x_shape):
    x, table = whole_numbers(*x_shape), whole_numbers(33, x_shape[-1])
    weights = whole_numbers(*x_shape[:-1], 33)

    def gradients(product):
        loss = jax.grad(lambda x, table: (product(x, table.T).T * weights.T).sum(), (0, 1))
        return jax.jit(loss)(x, table)

    found = gradients(lambda x, kernel: matmul.dense(x, kernel, BF16))
    for ours, exact in zip(found, gradients(jnp.matmul), strict=True):
        np.testing.assert_array_equal(ours, exact)


@pytest.mark.slow
def test_per_example_gradients_add_up_to_the_batchs():
    shape = LmConfig(vocab_size=256, width=16, heads=2, layers=1, mlp_width=32, context=16)
    workload = models.build("jax", shape, precision="bf16")
    params = workload.with_weights(models.reference_weights(shape, 0))[0]
    batch = workload.to_device(models.batch(shape, 8, 0))

    @jax.grad
    def gradients(params, batch):
        return models.mean_loss(workload, models.logits_of(workload, params, batch), batch)

    @jax.jit
    def by_example(params, batch):
        each = jax.vmap(gradients, (None, 0))(params, jax.tree.map(lambda x: x[:, None], batch))
        return jax.tree.map(lambda stacked: stacked.mean(0), each)

    whole, added = (
        models.by_name(workload, step(params, batch)) for step in (jax.jit(gradients), by_example)
    )
    assert models.distance(added, whole) < 1e-2
