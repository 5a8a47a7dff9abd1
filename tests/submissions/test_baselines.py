import dataclasses
import json

import jax
import models
import numpy as np
import own_workloads
import pytest
import torch
import trials
from trials import FRAMEWORKS, ROOT, SLOW_IN_JAX

from timetrial.common.errors import UsageError
from timetrial.runners.plugins import loading, plugin_source
from timetrial.runners.plugins.algorithm import as_namedtuple
from timetrial.runners.sweeps import search_space
from timetrial.submissions import jax_gradients, pytorch_gradients
from timetrial.workloads.pytorch import audit, cpu

BASELINES = ["adamw", "muon", "nadamw", "schedule_free_adamw", "template"]
#: `test_oracles.py` holds both frameworks to one reference, so fewer tests here need them.
WITH_ORACLES = ["ademamix", "lion", "shampoo", "soap"]


def load(name, framework):
    return loading.load(plugin_source.locate(name, framework)).module


def test_these_are_all_the_baselines():
    assert plugin_source.baseline_names() == sorted(BASELINES + WITH_ORACLES)


def assert_twins(lab, name, **flags):
    losses = []
    for framework in FRAMEWORKS:
        flags |= {"submission_path": name, "max_global_steps": 20, "eval_every_steps": 10}
        assert lab.run(framework, batch_size=16, save_checkpoints=False, **flags) == 0
        (trial,) = lab.path.glob(f"run/*_{framework}/trial_1")
        losses.append(trials.losses(trial))
    assert losses[0] == pytest.approx(losses[1], abs=1e-2 if name == "muon" else 1e-3)
    assert losses[0][20] < losses[0][1] - 0.3


@pytest.mark.slow
@pytest.mark.fully_optimized
def test_adamws_twins_stay_together_for_20_steps_of_sotu_lm(lab):
    assert_twins(lab, "adamw", workload="sotu_lm")


@pytest.mark.slow
@pytest.mark.parametrize("name", BASELINES)
def test_twins_stay_together_over_a_whole_schedule_of_20_steps(lab, name):
    rate = 0.01 if name == "template" else 0.003
    point = {"learning_rate": rate, "warmup_factor": 0.2, "weight_decay": 1, "label_smoothing": 0.1}
    (lab.path / "point.json").write_text(json.dumps([point]))
    tuning = {"tuning_ruleset": "external", "tuning_search_space": lab.path / "point.json"}
    assert_twins(lab, name, workload=lab.workload(step_hint=20, model={"width": 32}), **tuning)


@pytest.mark.parametrize(
    ("name", "framework"),
    [
        *((name, "pytorch") for name in BASELINES + WITH_ORACLES),
        *(pytest.param(name, "jax", marks=pytest.mark.slow) for name in BASELINES),
    ],
)
@pytest.mark.usefixtures("quick_compiles")
def test_every_setting_in_a_shipped_search_space_changes_the_training(name, framework):
    shape = dataclasses.replace(models.SMALL, layers=1)
    workload, module = models.build(framework, shape), load(name, framework)
    workload.step_hint = 100
    batch = workload.to_device(models.batch(shape, 2, 0))
    unused = ("model_state", "current_params_types", "loss_type", "eval_results")

    def trained(point):
        point, params = as_namedtuple(point), workload.init_model_fn(models.KEY)[0]
        state = module.init_optimizer_state(workload, params, None, point, None)
        for step in range(4):
            state, params, _ = module.update_params(
                **dict.fromkeys(unused),
                **{"workload": workload, "hyperparameters": point, "batch": batch},
                current_param_container=params,
                optimizer_state=state,
                global_step=step,
                rng=models.KEY,
            )
        return models.by_name(workload, params)

    for file in (ROOT / "submissions" / name).glob("*.json"):
        (point,) = search_space.read(str(file)).points(1, seed=0)
        usual = trained(point)
        halved = {key: trained(point | {key: value / 2}) for key, value in point.items()}
        assert [key for key in point if models.distance(halved[key], usual) == 0] == []


def test_the_target_setting_recipe_warms_up_for_2700_steps_and_ends_at_54000():
    (point,) = json.loads((ROOT / "submissions/nadamw/target_setting.json").read_text())
    workload = models.build("pytorch")
    workload.step_hint = 72_000
    params, _ = workload.init_model_fn(models.KEY)
    state = load("nadamw", "pytorch").init_optimizer_state(
        workload, params, None, as_namedtuple(point), None
    )
    shares = [
        state["scheduler"].lr_lambdas[0](step) for step in (1350, 2700, 28_350, 54_000, 60_000)
    ]
    assert shares == pytest.approx([0.5, 1, 0.5, 0, 0])
    assert state["scheduler"].base_lrs == [3.8418421332238876e-4]


def test_muon_orthogonalises_q_k_and_v_apart(lab):
    workload, module = models.build("pytorch"), load("muon", "pytorch")
    model = workload.with_weights(models.reference_weights(models.SMALL, 0))[0]
    point = as_namedtuple({"learning_rate": 1.0, "weight_decay": 0.0, "warmup_factor": 0.0})
    state = module.init_optimizer_state(workload, model, None, point, None)
    before = model.layers[0].attn.w_qkv.weight.detach().clone()
    batch = workload.to_device(models.batch(models.SMALL, 8, 0))
    for step in range(2):  # The first has a rate of zero.
        module.update_params(workload, model, None, point, batch, state, step, None)
    for update in (model.layers[0].attn.w_qkv.weight.detach() - before).chunk(3):
        singular_values = torch.linalg.svdvals(update) / (0.2 * 32**0.5)
        assert 0.65 < singular_values[24] < singular_values[0] < 1.25


def helper_gradients(framework, mask, **execution):
    workload = models.build(framework, **execution)
    params = workload.with_weights(models.reference_weights(models.SMALL, 0))[0]
    batch = workload.to_device(models.batch(models.SMALL, 7, 0))
    if framework == "jax":
        helper = jax.jit(jax_gradients.loss_and_gradients, static_argnums=0)
        loss, gradients = helper(workload, params, batch | {"weights": mask}, models.KEY, 0.1)
        return float(loss), models.by_name(workload, gradients)
    batch["weights"] = None if mask is None else torch.from_numpy(mask)
    sizes = []
    params.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    for _ in range(2):  # The second call must not add to the first one's gradients.
        loss = pytorch_gradients.loss_and_gradients(workload, params, batch, models.KEY, 0.1)
    assert max(sizes) == execution.get("micro_batch_size", 7)
    return float(loss), {name: p.grad.numpy() for name, p in params.named_parameters()}


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("framework", SLOW_IN_JAX)
@pytest.mark.usefixtures("quick_compiles")
def test_micro_batches_give_the_gradient_of_one_large_batch(framework, masked):
    mask = np.tri(7, models.SMALL.context, dtype=np.float32) if masked else None
    whole_loss, whole = helper_gradients("pytorch", mask)
    loss, gradients = helper_gradients(framework, mask, micro_batch_size=3)
    assert loss == pytest.approx(whole_loss, abs=1e-5)
    assert models.distance(gradients, whole) < 1e-5


def test_micro_batch_size_reaches_a_baseline(lab):
    assert lab.run("pytorch", experiment_name="whole") == 0
    assert lab.run("pytorch", micro_batch_size=3) == 0
    whole = trials.losses(lab.trial("pytorch", "whole"))
    assert trials.losses(lab.trial("pytorch")) == pytest.approx(whole, abs=1e-5)
    assert trials.result(lab.trial("pytorch"))["provenance"]["execution"]["micro_batch_size"] == 3


def one_step(name, framework, workload, **point):
    """Each parameter's change in the second step, since the first has a rate of zero."""
    module, point = load(name, framework), as_namedtuple({"warmup_factor": 0.0} | point)
    params, state = workload.init_model_fn(models.KEY)
    before = own_workloads.by_name(params)
    optimizer_state = module.init_optimizer_state(workload, params, state, point, None)
    for step in range(2):
        workload.begin_call(str(step))
        optimizer_state, params, state = module.update_params(
            workload,
            params,
            state,
            point,
            workload.to_device(workload.sample(64)),
            optimizer_state,
            step,
            models.KEY,
        )
    return {name: values - before[name] for name, values in own_workloads.by_name(params).items()}


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
@pytest.mark.usefixtures("quick_compiles")
def test_muon_orthogonalises_convolutions_and_leaves_nothing_untrained(framework):
    workload = own_workloads.build(own_workloads.DIGITS, framework)
    changes = one_step("muon", framework, workload, learning_rate=1.0, weight_decay=0.0)
    # A bias before a BatchNorm has no gradient.
    assert {name for name, change in changes.items() if not change.any()} <= {"0.bias", "3.bias"}
    singular_values = np.linalg.svd(changes["3.weight"].reshape(32, -1), compute_uv=False) / (
        0.2 * 12
    )
    assert 0.6 < singular_values[24] < singular_values[0] < 1.25
    assert np.median(np.abs(changes["8.weight"])) > 0.7  # AdamW's first steps are about the rate.


@pytest.mark.parametrize("has_bf16", [False, True])
def test_muon_orthogonalises_in_the_type_that_the_cpu_has(has_bf16, monkeypatch):
    monkeypatch.setattr(cpu, "has_bf16", lambda: has_bf16)
    workload = own_workloads.build(own_workloads.DIGITS, "pytorch")
    with audit.Watch(workload.precision, has_tf32=False) as watch:
        one_step("muon", "pytorch", workload)
    assert {each.operands for each in watch.operators} == {"fp32", *["bf16"] * has_bf16}


@pytest.mark.parametrize(
    "model",
    [
        "nn.Linear(6, 3)",
        "nn.Sequential(nn.Unflatten(1, (2, 3, 1)), nn.Conv2d(2, 4, (2, 1)), nn.Flatten(), "
        "nn.Linear(8, 3)).to(memory_format=torch.channels_last)",
    ],
    ids=["no hidden layer", "channels last"],
)
def test_muon_takes_any_pytorch_model(tmp_path, model):
    path = own_workloads.write(tmp_path, "pytorch", f"def pytorch_model(): return {model}")
    changes = one_step("muon", "pytorch", own_workloads.build(path, "pytorch"), weight_decay=0.0)
    assert all(change.all() for change in changes.values())


@pytest.mark.parametrize("framework", ["pytorch", pytest.param("jax", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", BASELINES[:-1])
@pytest.mark.usefixtures("quick_compiles")
def test_clipping_epsilon_dropout_and_smoothing_take_effect(name, framework):
    def size(**point):
        change = one_step(name, framework, workload, weight_decay=0.0, **point)["8.bias"]
        return models.norm(change)

    workload = own_workloads.build(own_workloads.DIGITS, framework)
    # Under a large epsilon, the step is in proportion to the gradient.
    usual, damped = size(), size(epsilon=100.0)
    assert damped < usual / 50
    assert size(epsilon=100.0, grad_clip=1e-2) < damped / 50
    assert size(epsilon=100.0, grad_clip=1e6) == pytest.approx(damped)
    assert size(epsilon=100.0, dropout_rate=0.7) != pytest.approx(damped, rel=1e-2)
    assert size(epsilon=100.0, label_smoothing=0.7) != pytest.approx(damped, rel=1e-2)


def test_a_hyperparameter_that_a_baseline_lacks_is_refused():
    with pytest.raises(UsageError, match=r"'learning_rat'\. Did you mean 'learning_rate'"):
        one_step("adamw", "pytorch", models.build("pytorch"), learning_rat=1)
