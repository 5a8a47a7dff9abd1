"""Both models against what AlgoPerf's own models compute."""

import json
from pathlib import Path

import jax
import models
import numpy as np
import optax
import pytest
import torch
from trials import FRAMEWORKS

from timetrial.workloads.families.lm.config import LmConfig
from timetrial.workloads.families.lm.workload import FINEWEBEDU_LM, SOTU_LM

CASES = json.loads(Path(__file__).with_name("lm_values.json").read_text())


def set_up(framework, case):
    shape = LmConfig(**case["config"])
    workload = models.build(framework, shape, precision="fp32")
    tokens = models.tokens(shape, case["batch"], case["seed"] - 1)
    assert tokens[0, :4].tolist() == case["first_tokens"]
    params = workload.with_weights(models.reference_weights(shape, case["seed"]))[0]
    return workload, params, workload.to_device(models.as_batch(tokens))


def test_the_cases_are_the_built_in_shapes():
    assert LmConfig(**CASES["full"]["config"]) == FINEWEBEDU_LM.config
    assert LmConfig(**CASES["small"]["config"]) == SOTU_LM.config
    assert CASES["full"]["parameters"] == 252_815_372


@pytest.mark.parametrize("size", ["small", pytest.param("full", marks=pytest.mark.slow)])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_loss_logits_and_gradients(framework, size):
    case = CASES[size]
    workload, params, batch = set_up(framework, case)
    loss, logits, gradients = models.forward_and_backward(workload, params, batch)

    assert sum(gradient.size for gradient in gradients.values()) == case["parameters"]
    assert logits.shape == (case["batch"], case["length"], case["config"]["vocab_size"])
    assert float(loss) == pytest.approx(case["mean_loss"], abs=2e-5)
    smoothed = float(models.mean_loss(workload, logits, batch, 0.1))
    assert smoothed == pytest.approx(case["mean_loss_smoothing_0_1"], abs=2e-5)
    np.testing.assert_allclose(logits[0, -1, :8], case["last_logits"], rtol=0, atol=3e-4)
    assert models.norm(*gradients.values()) == pytest.approx(case["grad_norm"], rel=1e-4)
    for name, expected in case["grad_norms"].items():
        tolerance = 1e-3 if "attn_scale" in name else 1e-4
        assert models.norm(gradients[name]) == pytest.approx(expected, rel=tolerance), name


def test_ten_adamw_steps_in_pytorch():
    workload, model, batch = set_up("pytorch", CASES["small"])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, (0.9, 0.95), 1e-8, weight_decay=0.1)
    losses = []
    for _ in range(10):
        losses.append(float(models.forward_and_backward(workload, model, batch)[0]))
        optimizer.step()
    assert losses == pytest.approx(CASES["small"]["adamw_losses"], abs=1e-4)


@pytest.mark.slow
def test_ten_adamw_steps_in_jax():
    workload, params, batch = set_up("jax", CASES["small"])
    optimizer = optax.adamw(1e-3, 0.9, 0.95, 1e-8, weight_decay=0.1)

    @jax.jit
    def step(params, state):
        loss, gradients = jax.value_and_grad(
            lambda p: models.mean_loss(workload, models.logits_of(workload, p, batch), batch)
        )(params)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    state, losses = optimizer.init(params), []
    for _ in range(10):
        params, state, loss = step(params, state)
        losses.append(float(loss))
    assert losses == pytest.approx(CASES["small"]["adamw_losses"], abs=1e-4)
