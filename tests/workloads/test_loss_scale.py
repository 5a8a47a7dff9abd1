"""fp16's loss scale: true gradients, skipped steps, resuming, and the plug-ins that it refuses."""

import itertools
import types

import jax
import models
import numpy as np
import own_workloads
import pytest
import torch
import trials
from trials import FRAMEWORKS, SLOW_IN_JAX

from timetrial.common.errors import UsageError
from timetrial.runners.plugins import loading, plugin_source
from timetrial.runners.plugins.algorithm import Algorithm, train_state
from timetrial.runners.trials.checks import precision_check
from timetrial.submissions import jax_gradients, pytorch_gradients
from timetrial.workloads import loss_scale, precision
from timetrial.workloads.jax import cpu as jax_cpu
from timetrial.workloads.pytorch import cpu

KEY = models.KEY
HOST = types.SimpleNamespace(keys=list, place_state=lambda state, params: state)
TINY_LOSS = """
def {0}_loss(outputs, targets):
    return 1e-7 * ((outputs - targets[:, None]) ** 2).sum(-1)
"""
pytestmark = pytest.mark.usefixtures("quick_compiles")


def build(tmp_path, framework, extra="", mode="fp16", **execution):
    path = own_workloads.write(tmp_path, framework, extra, **{"loss": None} if extra else {})
    return own_workloads.build(path, framework, precision=mode, **execution)


def start(workload, plugin="adamw"):
    loaded = loading.load(plugin_source.locate(str(plugin), workload.framework))
    queue = itertools.repeat(workload.to_device(workload.sample(8)))
    return Algorithm(loaded, workload, HOST, queue, {"warmup_factor": 0.0}, seed=0)


def flat(tree):
    leaves = (x for x in jax.tree.leaves(tree) if hasattr(x, "shape"))
    return np.concatenate([np.ravel(x.tolist()) for x in leaves])


def everything(algorithm):
    if algorithm.workload.framework == "jax":
        return flat((algorithm.model, algorithm.optimizer_state))
    optimizer = algorithm.optimizer_state["optimizer"]
    return flat((algorithm.params.state_dict(), optimizer.state_dict()["state"]))


def gradients(workload, model):
    is_jax = workload.framework == "jax"
    helper = jax_gradients.jitted_gradients if is_jax else pytorch_gradients.gradients
    batch = workload.to_device(workload.sample(8))
    return flat(helper(workload, *model, batch, KEY, dropout_rate=0.0)[1])


def error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_the_scale_saves_small_gradients_and_is_read_when_the_step_runs(tmp_path, framework):
    options = {"extra": TINY_LOSS.format(framework), "micro_batch_size": 4}
    exact = build(tmp_path, framework, mode="fp32", **options)
    expected = gradients(exact, exact.init_model_fn(KEY))
    workload = build(tmp_path, framework, **options)
    assert error(gradients(workload, workload.init_model_fn(KEY)), expected) < 5e-3
    workload.loss_scale.restore({"value": 1.0})
    assert error(gradients(workload, workload.init_model_fn(KEY)), expected) > 0.1


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_an_overflow_skips_its_step_and_good_steps_double_the_scale(
    tmp_path, framework, monkeypatch
):
    monkeypatch.setattr(loss_scale, "GOOD_STEPS_TO_DOUBLE", 3)
    algorithm = start(build(tmp_path, framework))
    scale, steps = algorithm.workload.loss_scale, itertools.count()

    def changes_anything():
        before = everything(algorithm)
        assert algorithm.update(next(steps), train_state)
        return not np.array_equal(everything(algorithm), before)

    scale.restore({"value": 256.0})
    assert all(changes_anything() for _ in range(4))
    assert scale.state() == {"value": 512, "good_steps": 1, "skipped_steps": 0}
    scale.restore({"value": 2.0**30, "good_steps": 2})
    assert not any(changes_anything() for _ in range(2))
    assert scale.state() == {"value": 2**28, "good_steps": 0, "skipped_steps": 2}

    gradients(algorithm.workload, algorithm.model)  # Between steps, an overflow is nobody's.
    assert scale.state() == {"value": 2**28, "good_steps": 0, "skipped_steps": 2}
    scale.restore({"value": 256.0})
    assert changes_anything()
    assert np.isfinite(everything(algorithm)).all()
    start(algorithm.workload)
    assert scale.state() == {"value": 65536, "good_steps": 0, "skipped_steps": 0}


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_a_loss_that_no_scale_saves_diverges(tmp_path, framework):
    algorithm = start(build(tmp_path, framework, TINY_LOSS.format(framework).replace("-7", "9")))
    algorithm.workload.loss_scale.restore({"value": 2.0})
    for step in range(2):
        algorithm.update(step, train_state)
    assert algorithm.skipped_steps == 1
    assert not np.isfinite(everything(algorithm)).all()


def test_pytorch_repeats_a_pass_whose_step_has_moved_the_weights(tmp_path):
    exact = build(tmp_path, "pytorch", mode="fp32")
    workload, found = build(tmp_path, "pytorch"), []
    workload.loss_scale.restore({"value": 2.0**24})
    for each in (exact, workload):
        model = each.init_model_fn(KEY)
        workload.loss_scale.begin_step((None, *model))
        model[0][0].weight.data += 0.1
        found.append((gradients(each, model), flat(dict(model[0].named_buffers()))))
    assert max(map(error, found[1], found[0])) < 5e-3
    assert workload.loss_scale.value < 2**20


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_a_plugin_that_takes_its_own_gradients_is_refused(framework):
    workload = models.build(framework, precision="fp16")
    params, batch = workload.dummy_model()[0], workload.to_device(workload.sample(2))
    with pytest.raises(UsageError, match=f"{framework}_gradients.gradients"):
        models.forward_and_backward(workload, params, batch)
    if framework == "pytorch":
        with pytest.raises(UsageError, match="its own gradients"):
            workload.loss_fn(batch["targets"], params(batch["inputs"]))
        with torch.no_grad():
            assert models.logits_of(workload, params, batch).dtype == torch.float16


@pytest.mark.slow
def test_jax_refuses_what_it_could_not_scale_or_undo():
    workload = models.build("jax", precision="fp16")
    scale, batch = workload.loss_scale, workload.to_device(workload.sample(2))
    by_helper = jax.grad(lambda p: jax_gradients.jitted_gradients(workload, p, None, batch, KEY)[0])
    with pytest.raises(UsageError, match="its own gradients"):
        jax.eval_shape(by_helper, workload.abstract_model()[0])
    with pytest.raises(UsageError, match="no pytree"):
        scale.begin_step((types.SimpleNamespace(mean=jax.numpy.ones(2)), None, None))
    with pytest.raises(UsageError, match="under pmap"):
        jax.pmap(lambda x: x * scale.read())(np.ones(1))


def test_pytorchs_own_fp16_kernels_agree_with_the_emulation(tmp_path, monkeypatch):
    found = {}
    for has_fp16 in (False, True):
        monkeypatch.setattr(cpu, "has_fp16", lambda answer=has_fp16: answer)
        for workload in (build(tmp_path, "pytorch"), models.build("pytorch", precision="fp16")):
            assert precision_check.audit_model(workload)["share_in_mode"] > 0.8
            realisation = precision_check.measure(workload)["realisation"]
            found.setdefault(realisation, []).append(gradients(workload, workload.dummy_model()))
    assert max(map(error, found["fp16"], found["emulated_fp16"])) < 2e-3


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_bf16_without_its_instructions_is_recorded_as_emulated(framework, monkeypatch):
    monkeypatch.setattr(jax_cpu if framework == "jax" else cpu, "has_bf16", lambda: False)
    measured = precision_check.measure(models.build(framework, precision="bf16"))
    assert (measured["realisation"], measured["in_band"]) == ("emulated_bf16", True)


def test_only_a_device_with_the_instructions_runs_fp16_itself():
    devices = [("gpu", False), ("gpu", True), ("tpu", False), ("cpu", False, ["bf16", "fp16"])]
    found = [precision.policy_for("fp16", *device).realisation for device in devices]
    assert found == ["fp16", "fp16", "emulated_fp16", "fp16"]


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_scale_and_the_count_survive_a_resume(lab, framework, monkeypatch):
    monkeypatch.setattr(loss_scale, "FIRST", 2.0**22)
    monkeypatch.setattr(loss_scale, "GOOD_STEPS_TO_DOUBLE", 3)
    flags = {"precision": "fp16", "eval_every_steps": 4, "max_global_steps": 20}
    assert lab.run(framework, **flags, experiment_name="whole") == 0
    assert lab.run(framework, **flags | {"max_global_steps": 8}) == 0
    whole, resumed = (lab.trial(framework, name) for name in ("whole", "run"))
    at_first = trials.result(resumed)["skipped_steps"]
    assert lab.run(framework, **flags, resume_last_run=True) == 0
    assert trials.losses(resumed) == trials.losses(whole)
    assert trials.losses(whole)[20] < trials.losses(whole)[4]
    assert 0 < at_first < trials.result(resumed)["skipped_steps"]
    assert trials.result(resumed)["skipped_steps"] == trials.result(whole)["skipped_steps"]
