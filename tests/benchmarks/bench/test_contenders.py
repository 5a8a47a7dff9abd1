"""Plain is our model, and the peer has our matmuls, or the table would compare unlike things."""

import dataclasses
from pathlib import Path

import jax
import models
import numpy as np
import pytest
import torch
from optional_tools import peer_python
from torch.utils.flop_counter import FlopCounterMode
from trials import FRAMEWORKS

from timetrial.benchmarks.bench import costs_pytorch, rows
from timetrial.benchmarks.bench.stock_adamw_pytorch import mean_loss
from timetrial.submissions import jax_gradients
from timetrial.workloads import registry
from timetrial.workloads.execution import Execution
from timetrial.workloads.families.lm.pytorch import matmul
from timetrial.workloads.families.lm.workload import FINEWEBEDU_LM, SOTU_LM
from timetrial.workloads.precision import Policy
from timetrial.workloads.pytorch import cpu

SHAPE = models.SMALL
WINDOWS = models.tokens(SHAPE, 3, 8)


def set_up(contender, framework, mode="fp32"):
    task = dataclasses.replace(SOTU_LM, config=SHAPE)
    execution = Execution(mode, torch_compile=False)
    variant = None if contender == "ours" else contender
    workload = registry.build(task, framework, execution, variant=variant)
    params = workload.with_weights(models.reference_weights(SHAPE, 7))[0]
    return workload, params, workload.to_device(models.as_batch(WINDOWS))


def loss_and_gradients(workload, params, batch):
    if isinstance(params, dict):
        step = jax.jit(jax_gradients.loss_and_gradients, static_argnums=0)
        loss, gradients = step(workload, params, batch, None)
        return float(loss), models.by_name(workload, gradients)
    loss = mean_loss(workload, params, batch)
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
        return workload.to_host(workload.eval_outputs((params, None), batch)["loss"])

    ours = window_losses(*set_up("ours", "pytorch"))
    np.testing.assert_allclose(window_losses(*set_up("plain", framework)), ours, rtol=1e-5)


@pytest.mark.parametrize("contender", ["ours", "plain"])
def test_each_contender_does_the_flops_that_mfu_counts(contender):
    step = models.forward_and_backward if contender == "ours" else loss_and_gradients
    trial = set_up(contender, "pytorch")
    flops = costs_pytorch.of_step(None, lambda: step(*trial))["flops"]
    # The fused kernel's backward pass computes the scores again, which MFU leaves out.
    again = 2 * SHAPE.layers * SHAPE.context * SHAPE.width
    assert flops == WINDOWS[:, 1:].size * (SOTU_LM.family.flops_per_token(SHAPE) + again)


@pytest.mark.slow
@pytest.mark.peer
def test_the_peer_is_a_fair_rival():
    checks = Path(__file__).with_name("in_peer_environment.py")
    done = peer_python("-m", "pytest", "-p", "no:cacheprovider", checks)
    assert done.returncode == 0, done.stdout + done.stderr


def test_mfu_of_algoperfs_published_step():
    # Batch 64 in 0.395 s on four A100s in TF32, at 1.668 GFLOP a token.
    devices = {"kind": "NVIDIA A100-SXM4-40GB", "count": 4}
    flops = FINEWEBEDU_LM.family.flops_per_token(FINEWEBEDU_LM.config)
    mfu = rows.mfu(64 * 1024 / 0.395 * flops, devices, "tf32")
    assert mfu == pytest.approx(64 * 1024 / 0.395 * 1.668e9 / (4 * 156e12), rel=1e-3)


@pytest.mark.parametrize(
    "kind", ["AMD EPYC, 2 cores", "NVIDIA A100-SXM4-40GB MIG 1g.5gb", "NVIDIA H200 NVL", "TPU v9"]
)
def test_an_unknown_device_has_no_mfu(kind):
    assert rows.mfu(1e14, {"kind": kind, "count": 1}, "bf16") is None


@pytest.mark.parametrize(
    "layer",
    [
        torch.nn.Conv1d(4, 6, 3, stride=2, padding=1),
        torch.nn.Conv2d(4, 6, (3, 2), padding=2, dilation=2, groups=2),
        torch.nn.ConvTranspose2d(4, 6, 3, stride=2),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_a_convolutions_flops_are_counted(layer):
    x = torch.ones(2, 4, *[9] * len(layer.kernel_size), requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        layer(x)
    step = costs_pytorch.of_step(None, lambda: layer(x).sum().backward())
    assert step["flops"] == 3 * counter.get_total_flops()


def test_so_are_those_of_a_dense_layer_that_runs_as_one(monkeypatch):
    monkeypatch.setattr(cpu, "prefers_onednn", lambda: True)
    x, weight = torch.ones(512, 128), torch.ones(256, 128)
    step = costs_pytorch.of_step(None, lambda: matmul.dense(x, weight, Policy("fp32", "")))
    assert step["flops"] == 2 * 512 * 128 * 256
