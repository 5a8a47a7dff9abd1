"""What JAX hands to the TPU compiler. It needs no libtpu, and can't show what the compiler does."""

import functools
import re

import jax
import jax.numpy as jnp
import models
import pytest

from timetrial.benchmarks.plan import sizer_jax
from timetrial.runners.plugins import loading, plugin_source
from timetrial.workloads.families.lm.config import LmConfig
from timetrial.workloads.families.lm.jax import matmul, splash
from timetrial.workloads.jax.adapter import JaxWorkload

SHAPE = LmConfig(vocab_size=257, width=128, heads=1, layers=1, mlp_width=128, context=128)


@pytest.fixture
def lowered(monkeypatch):
    """Gives AdamW's step in a mode, as text."""
    start, attend = JaxWorkload.__base__.__init__, splash.attend

    def start_on_tpu(self, task, execution, data, platform, *rest):
        start(self, task, execution, data, "tpu", *rest)

    monkeypatch.setattr(JaxWorkload.__base__, "__init__", start_on_tpu)
    monkeypatch.setattr(splash, "attend", lambda interpret, *qkv: attend(False, *qkv))
    for_tpu = functools.partialmethod(jax.stages.Traced.lower, lowering_platforms=("tpu",))
    monkeypatch.setattr(jax.stages.Traced, "lower", for_tpu)

    def lower(mode):
        workload = models.build("jax", SHAPE, precision=mode)
        plugin = loading.load(plugin_source.locate("adamw", "jax"))
        return sizer_jax.Training(workload, plugin).lower(2).as_text()

    return lower


def dense_dtypes(text):
    """Each distinct (operand, operand, result). Attention's products have batch axes."""
    signatures = re.findall(r"dot_general %\S+ %\S+ contracting_dims.* : (.*)", text)
    return {tuple(re.findall(r"x(b?f\d+)>", signature)) for signature in signatures}


@pytest.mark.parametrize(
    ("mode", "precision", "operand", "kernels"),
    [
        ("fp32", "HIGHEST", "f32", []),
        ("tf32", "HIGH", "f32", []),
        ("bf16", "DEFAULT", "bf16", ["splash_mha_fwd_residuals", "splash_mha_dkv_no_residuals"]),
    ],
)
def test_each_mode_asks_for_its_matmuls_and_its_kernel(lowered, mode, precision, operand, kernels):
    text = lowered(mode)
    asked = re.findall(r"dot_general .* precision = \[(.*?)\]", text)
    assert asked == [f"{precision}, {precision}"] * text.count("stablehlo.dot_general")
    assert dense_dtypes(text) == {(operand, operand, "f32")}
    assert re.findall(r'kernel_name = "(\w+)"', text) == kernels


def test_a_naive_cast_to_bf16_shows_in_the_results(lowered, monkeypatch):
    def naive(on_gpu, axes, x, kernel):
        return jnp.tensordot(x, kernel.astype(jnp.bfloat16), axes)

    monkeypatch.setattr(matmul, "_mixed_matmul", naive)
    assert ("bf16", "bf16", "bf16") in dense_dtypes(lowered("bf16"))
