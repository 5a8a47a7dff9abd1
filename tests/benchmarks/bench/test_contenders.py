"""Plain is our model, and the peer has our matmuls, or the table would compare unlike things."""

import dataclasses
from pathlib import Path

import jax
import models
import numpy as np
import pytest
from optional_tools import peer_python
from trials import FRAMEWORKS

from timetrial.benchmarks.bench import contenders, fingerprint_pytorch, utilisation
from timetrial.workloads.execution import Execution
from timetrial.workloads.lm.definition import FINEWEBEDU_LM, SOTU_LM

SHAPE = models.SMALL
WINDOWS = models.tokens(SHAPE, 3, 8)


def set_up(contender, framework, mode="fp32"):
    definition = dataclasses.replace(SOTU_LM, model=SHAPE)
    execution = Execution(mode, torch_compile=False)
    workload = contenders.build(contender, definition, framework, execution)
    params = workload.place(models.reference_weights(SHAPE, 7))
    return workload, params, workload.to_device(WINDOWS)


def loss_and_gradients(workload, params, batch):
    if isinstance(params, dict):
        loss, gradients = jax.jit(jax.value_and_grad(workload.mean_loss))(params, batch)
        return float(loss), models.by_name(workload, gradients)
    loss = workload.mean_loss(params, batch)
    loss.backward()
    return loss.item(), {name: p.grad.numpy() for name, p in params.named_parameters()}


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "low", "high"), [("fp32", 0, 1e-5), ("bf16", 1e-3, 5e-2)])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_plain_computes_our_loss_and_gradients_in_the_mode_asked_for(framework, mode, low, high):
    our_loss, _, our_gradients = models.forward_and_backward(*set_up("ours", "pytorch"))
    loss, gradients = loss_and_gradients(*set_up("plain", framework, mode))
    assert loss == pytest.approx(our_loss.item(), abs=high)
    assert gradients.keys() == our_gradients.keys()
    assert low <= models.distance(gradients, our_gradients) < high


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_plain_evaluates_to_our_losses(framework):
    def window_losses(workload, params, batch):
        return workload.to_host(workload.window_losses(params, batch))

    ours = window_losses(*set_up("ours", "pytorch"))
    np.testing.assert_allclose(window_losses(*set_up("plain", framework)), ours, rtol=1e-5)


@pytest.mark.parametrize("contender", ["ours", "plain"])
def test_each_contender_does_the_flops_that_mfu_counts(contender):
    step = models.forward_and_backward if contender == "ours" else loss_and_gradients
    trial = set_up(contender, "pytorch")
    flops = fingerprint_pytorch.of_step(None, lambda: step(*trial))["flops"]
    # The fused kernel's backward pass computes the scores again, which MFU leaves out.
    again = 2 * SHAPE.layers * SHAPE.context * SHAPE.width
    assert flops == WINDOWS[:, 1:].size * (utilisation.flops_per_token(SHAPE) + again)


@pytest.mark.slow
@pytest.mark.peer
def test_the_peer_is_a_fair_rival():
    checks = Path(__file__).with_name("in_peer_environment.py")
    done = peer_python("-m", "pytest", "-p", "no:cacheprovider", checks)
    assert done.returncode == 0, done.stdout + done.stderr


def test_mfu_of_algoperfs_published_step():
    # Batch 64 in 0.395 s on four A100s in TF32, at 1.668 GFLOP a token.
    devices = {"kind": "NVIDIA A100-SXM4-40GB", "count": 4}
    mfu = utilisation.mfu(64 * 1024 / 0.395, FINEWEBEDU_LM.model, devices, "tf32")
    assert mfu == pytest.approx(64 * 1024 / 0.395 * 1.668e9 / (4 * 156e12), rel=1e-3)


@pytest.mark.parametrize(
    "kind", ["AMD EPYC, 2 cores", "NVIDIA A100-SXM4-40GB MIG 1g.5gb", "NVIDIA H200 NVL", "TPU v9"]
)
def test_an_unknown_device_has_no_mfu(kind):
    assert utilisation.mfu(1e5, FINEWEBEDU_LM.model, {"kind": kind, "count": 1}, "bf16") is None
