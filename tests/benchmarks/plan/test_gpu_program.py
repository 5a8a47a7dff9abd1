"""The model as it is arranged for a GPU, and its programs as text: what needs no GPU compiler."""

import dataclasses

import jax
import models
import numpy as np
import pytest

from timetrial.benchmarks.plan import program
from timetrial.workloads import jax_devices
from timetrial.workloads.families.lm import jax as lm
from timetrial.workloads.families.lm.jax import attention
from timetrial.workloads.precision import Policy


@pytest.mark.parametrize("length", [100, 600])
@pytest.mark.usefixtures("quick_compiles")
def test_blocked_attention_is_as_precise_as_the_whole_matrix(length):
    q, k, v, cotangent = np.random.RandomState(0).standard_normal((4, 1, length, 2, 8))

    def everything(kernel):
        def attend(*qkv):
            return attention.attend(*qkv, Policy("fp32", "ieee_fp32"), kernel, jax_devices.mesh())

        result, pull_back = jax.vjp(attend, q, k, v)
        return result, *pull_back(cotangent), jax.jvp(attend, (q, k, v), (v, q, k))[1]

    blocked, whole = (jax.jit(everything, static_argnums=0)(name) for name in ("blocked", "xla"))
    for ours, theirs in zip(blocked, whole, strict=True):
        assert models.norm(ours - theirs) < 1e-6 * models.norm(theirs)


@pytest.mark.parametrize(("mode", "tolerance"), [("fp32", 1e-5), ("bf16", 5e-2)])
@pytest.mark.usefixtures("quick_compiles")
def test_the_gpus_model_has_the_cpus_gradients(monkeypatch, mode, tolerance):
    def gradients(framework, mode):
        workload = models.build(framework, precision=mode, remat=mode == "bf16")
        if framework == "jax":
            changes = {"for_gpu": True, "attention_kernel": "blocked"}
            usual = lm.context_for
            monkeypatch.setattr(
                lm, "context_for", lambda *given: dataclasses.replace(usual(*given), **changes)
            )
        params = workload.with_weights(models.reference_weights(models.SMALL, 0))[0]
        batch = workload.to_device(models.batch(models.SMALL, 2, 0))
        return models.forward_and_backward(workload, params, batch)[2]

    assert models.distance(gradients("jax", mode), gradients("pytorch", "fp32")) < tolerance


def test_a_programs_text_gives_its_matmuls_kernels_and_repeats():
    cublas = 'custom_call_target="__cublas$lt$matmul", backend_config='
    text = f"""
      %a = f32[8,8]{{1,0}} parameter(0)
      %b = bf16[8,8]{{1,0}} parameter(1)
      %c = f32[8,8] dot(%a, %a), operand_precision={{high,high}}
      %d = f32[8,8] dot(%a, %a), algorithm=dot_tf32_tf32_f32
      %e.remat2 = f32[8,8] dot(%b, %b)
      %f = (f32[8,8], s8[4]) custom-call(%a, %c), {cublas}{{"operand_precision":["HIGH","HIGH"]}}
      %h = (bf16[8], u8[0]) custom-call(%b, %b), custom_call_target="__cudnn$convForward"
      %i = (f32[8], u8[0]) custom-call(%a, %a), custom_call_target="__cudnn$convBackwardFilter"
      %g.remat = f32[8,8] negate(%e.remat2), metadata={{op_name="checkpoint/rematted_computation"}}
    """
    assert program.gpu_details(text) == {
        "recomputed": 2,
        "matmuls": {"bf16": 1, "fp32": 1, "tf32": 2},
        "matmul_results": {"f32": 4},
        "convolutions": {"bf16": 1, "tf32": 1},
        "kernels": ["cublas$lt$matmul", "cudnn$convBackwardFilter", "cudnn$convForward"],
    }
