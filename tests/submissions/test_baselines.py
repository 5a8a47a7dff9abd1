import dataclasses
import json

import jax
import models
import numpy as np
import pytest
import torch
import trials
from trials import FRAMEWORKS, ROOT

from timetrial.runners import plugin_source, plugins, search_space
from timetrial.runners.algorithm import as_namedtuple
from timetrial.submissions import jax_gradients, pytorch_gradients

BASELINES = ["adamw", "muon", "nadamw", "schedule_free_adamw", "template"]


def load(name, framework):
    return plugins.load(plugin_source.locate(name, framework)).module


def test_these_are_all_the_baselines():
    assert plugin_source.baseline_names() == BASELINES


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


@pytest.mark.parametrize("framework", ["pytorch", pytest.param("jax", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", BASELINES)
@pytest.mark.usefixtures("quick_compiles")
def test_every_setting_in_a_shipped_search_space_changes_the_training(name, framework):
    shape = dataclasses.replace(models.SMALL, layers=1)
    workload, module = models.build(framework, shape), load(name, framework)
    workload.step_hint = 100
    batch = workload.to_device(models.tokens(shape, 2, 0))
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
    model = workload.place(models.reference_weights(models.SMALL, 0))
    point = as_namedtuple({"learning_rate": 1.0, "weight_decay": 0.0, "warmup_factor": 0.0})
    state = module.init_optimizer_state(workload, model, None, point, None)
    before = model.layers[0].attn.w_qkv.weight.detach().clone()
    batch = workload.to_device(models.tokens(models.SMALL, 8, 0))
    for step in range(2):  # The first has a rate of zero.
        module.update_params(workload, model, None, point, batch, state, step, None)
    for update in (model.layers[0].attn.w_qkv.weight.detach() - before).chunk(3):
        singular_values = torch.linalg.svdvals(update) / (0.2 * 32**0.5)
        assert 0.65 < singular_values[24] < singular_values[0] < 1.25


def helper_gradients(framework, mask, **execution):
    workload = models.build(framework, **execution)
    params = workload.place(models.reference_weights(models.SMALL, 0))
    batch = workload.to_device(models.tokens(models.SMALL, 7, 0))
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
@pytest.mark.parametrize("framework", FRAMEWORKS)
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
