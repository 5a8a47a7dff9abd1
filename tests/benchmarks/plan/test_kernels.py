"""The accelerators' attention paths, as far as a CPU can check them."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from flax import linen as nn

from timetrial.workloads import jax_devices
from timetrial.workloads.families.lm.config import NORM_EPSILON, LmConfig
from timetrial.workloads.families.lm.jax import attention, tpu_norms
from timetrial.workloads.precision import Policy

BF16_STEP = 2**-8
SHAPE = LmConfig(vocab_size=61, width=64, heads=2, layers=1, mlp_width=32, context=128)


def noise(seed, *shape):
    values = np.random.RandomState(seed).standard_normal(shape)
    return values.astype(jnp.bfloat16).astype(np.float32)


def assert_close(function, exact_function, inputs, cotangent, tolerance):
    """In the result and in each input's gradient, by relative L2 distance."""

    def everything(function):
        result, pull_back = jax.vjp(lambda *x: function(*x).astype(jnp.float32), *inputs)
        return result, *pull_back(cotangent)

    found, exact = (jax.jit(everything, static_argnums=0)(f) for f in (function, exact_function))
    for ours, theirs in zip(found, exact, strict=True):
        assert models.norm(ours - theirs) <= tolerance * models.norm(theirs)


@pytest.mark.parametrize("length", [384, 1024])
def test_splash_agrees_with_fp32_attention(length):
    q, k, v, cotangent = (noise(seed, 1, length, 1, 16) for seed in range(4))
    mesh = jax_devices.mesh()
    assert_close(
        lambda *qkv: attention.attend(*qkv, Policy("bf16", "bf16"), "splash", mesh),
        lambda *qkv: attention.attend(*qkv, Policy("fp32", "ieee_fp32"), "reference", mesh),
        (q / 4, k, v),
        cotangent,
        2 * BF16_STEP,
    )


@pytest.mark.parametrize("scale", [20.0, -0.5])
def test_the_tpus_rope_agrees_with_the_plain_one(scale):
    cos, sin = (table[:, None] for table in SHAPE.rope_tables())

    def ours(x, scale):
        y = tpu_norms.rotate_and_normalise(x.astype(jnp.bfloat16), cos, sin, scale)
        return attention.split_pairs(y)

    def plain(x, scale):
        return attention.rotate_and_normalise(attention.split_pairs(x), cos, sin, scale)

    x = noise(0, 2, SHAPE.context, SHAPE.heads, SHAPE.head_size)
    # Partly along the result, so that the scale's gradient is more than rounding noise.
    cotangent = (noise(1, *x.shape) + plain(x, 2.0)).astype(jnp.bfloat16).astype(jnp.float32)
    assert_close(ours, plain, (x, scale), cotangent, BF16_STEP)


def test_the_tpus_rope_has_gradients_at_zero():
    x = jnp.array([[3, 4], [0, 0]], jnp.bfloat16)
    cos, sin = jnp.ones(1), jnp.zeros(1)
    total = jax.jit(jax.grad(lambda *a: tpu_norms.rotate_and_normalise(*a).sum(), (0, 3)))
    x_gradient, scale_gradient = total(x, cos, sin, 0.0)
    assert np.isfinite(models.as_numpy(x_gradient)).all()
    assert scale_gradient == pytest.approx(7 / 5, rel=BF16_STEP)


def test_the_tpus_rms_norm_agrees_with_flaxs_even_where_a_gain_is_zero():
    def plain(x, scale):
        return nn.RMSNorm(NORM_EPSILON).apply({"params": {"scale": scale}}, x)

    x, scale = 3 * noise(0, 2, 16, 8), np.array([0, 1, -2, 0.5, 1e-3, 1, 1, 1], np.float32)
    assert_close(tpu_norms.rms_norm, plain, (x, scale), noise(1, *x.shape), BF16_STEP)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compiles")
def test_the_tpus_model_is_as_close_to_fp32_as_the_cpus(monkeypatch):
    def gradients(mode, kernel):
        monkeypatch.setattr(attention, "kernel_name", lambda *unused: kernel)
        workload = models.build("jax", SHAPE, precision=mode)
        params = workload.with_weights(models.reference_weights(SHAPE, 0))[0]
        batch = workload.to_device(models.batch(SHAPE, 2, 0))
        return models.forward_and_backward(workload, params, batch)[2]

    exact = gradients("fp32", "xla")
    errors = [models.distance(gradients("bf16", kernel), exact) for kernel in ("splash", "xla")]
    assert errors[0] < 1.25 * errors[1] < 0.05


ON_FOUR_DEVICES = """
from unittest import mock
import jax, numpy as np
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from timetrial.workloads import jax_devices
from timetrial.workloads.families.lm.jax import attention
from timetrial.workloads.precision import Policy

def gradients(kernel):
    attend = lambda *qkv: attention.attend(*qkv, Policy("bf16", "bf16"), kernel, jax_devices.mesh())
    return jax.jit(jax.grad(lambda *qkv: (attend(*qkv).astype("float32") ** 2).sum(), (0, 1, 2)))

noise = np.random.RandomState(0).standard_normal((3, 8, 128, 1, 16)).astype("float32")
qkv = jax_devices.shard_batch(list(noise / 2))
splash, xla = (np.array(gradients(kernel)(*qkv)) for kernel in ("splash", "xla"))
assert np.linalg.norm(splash - xla) < 1e-2 * np.linalg.norm(xla)

with mock.patch.object(cudnn, "check_cudnn_version", lambda: 91000):
    print(gradients("cudnn").trace(*qkv).lower(lowering_platforms=("cuda",)).as_text())
"""


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compiles")
def test_on_several_devices_each_kernel_gets_its_own_rows():
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
    command = [sys.executable, "-c", ON_FOUR_DEVICES]
    done = subprocess.run(command, env=os.environ | flags, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    calls = [line for line in done.stdout.splitlines() if "__cudnn$fmha" in line]
    assert len(calls) == 2  # Forward and backward.
    for call in calls:
        assert "CAUSAL" in call
        assert "(" + ", ".join(["tensor<2x128x1x16xbf16>"] * 3) in call
