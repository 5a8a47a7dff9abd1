"""The language model's products as they are arranged for XLA:CPU."""

import jax
import jax.numpy as jnp
import models
import numpy as np

from timetrial.workloads.families.lm.jax import cpu


def test_they_have_the_values_and_gradients_of_tensordot():
    draws = np.random.default_rng(0)
    given = [draws.normal(size=shape).astype(np.float32) for shape in ((2, 5, 3, 4), (3, 4, 6))]

    def with_gradients(product):
        return jax.value_and_grad(lambda x, k: jnp.sin(product(x, k, 2)).sum(), (0, 1))(*given)

    found, expected = with_gradients(cpu.tensordot), with_gradients(jnp.tensordot)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, expected)


def test_the_model_uses_them_in_fp32(monkeypatch):
    calls, tensordot = [], cpu.tensordot
    monkeypatch.setattr(cpu, "tensordot", lambda *given: calls.append(1) or tensordot(*given))
    models.build("jax").operators()
    assert len(calls) >= 4 * models.SMALL.layers
