"""The baselines' schedules, and their average of the weights."""

import math
import types

import cluster_kit
import jax
import numpy as np
import optax
import own_workloads
import pytest
import resume_kit
import torch
import trials
from own_workloads import KEY
from trials import SLOW_IN_JAX

from timetrial.common import trees
from timetrial.common.errors import UsageError
from timetrial.runners.plugins import loading, plugin_source
from timetrial.runners.plugins.algorithm import as_namedtuple
from timetrial.submissions import baseline_settings, jax_recipe, pytorch_recipe, recipe

WORKLOAD = types.SimpleNamespace(step_hint=100, model_width=128)
BASELINES = ["adamw", "muon", "nadamw", "schedule_free_adamw"]


def shares(framework, steps, **point):
    settings = recipe.BaselineSettings(**{"warmup_factor": 0.2} | point)
    if framework == "jax":
        return [float(jax_recipe.schedule(WORKLOAD, settings, 3.0)(step)) / 3 for step in steps]
    optimizer = torch.optim.SGD([torch.ones(1)], 3.0)
    scheduler, rates = pytorch_recipe.scheduler(WORKLOAD, settings, optimizer), []
    for _ in range(max(steps) + 1):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return [rates[step] / 3 for step in steps]


@pytest.mark.parametrize("framework", trials.FRAMEWORKS)
@pytest.mark.parametrize(
    ("point", "expected"),
    [
        ({}, {0: 0, 10: 0.5, 20: 1, 40: (2 + math.sqrt(2)) / 4, 60: 0.5, 100: 0, 150: 0}),
        ({"schedule": "linear"}, {0: 0, 10: 0.5, 20: 1, 40: 0.75, 100: 0, 150: 0}),
        ({"schedule": "constant"}, {0: 0, 10: 0.5, 20: 1, 100: 1, 150: 1}),
        ({"schedule": "wsd"}, {10: 0.5, 20: 1, 79: 1, 80: 1, 85: 0.5, 100: 0, 150: 0}),
        ({"schedule": "wsd", "decay_factor": 0.4}, {60: 1, 70: 0.5, 100: 0}),
        ({"schedule": "wsd", "decay_factor": 1}, {10: 0.5, 20: 1, 40: 0.5, 100: 0}),
        ({"schedule": "wsd", "decay_factor": 1e-9}, {99: 1, 100: 0}),
        ({"schedule": "wsd", "step_hint_factor": 2}, {20: 0.5, 160: 1, 170: 0.5, 200: 0}),
        ({"schedule": "linear", "warmup_factor": 1}, {50: 0.5, 100: 1, 101: 0}),
    ],
)
def test_each_schedule_has_its_shape(framework, point, expected):
    assert shares(framework, expected, **point) == pytest.approx([*expected.values()], abs=1e-6)


@pytest.mark.parametrize(
    ("point", "message"),
    [
        ({"schedule": "WSD"}, "unknown schedule 'WSD'. Did you mean 'wsd'"),
        ({"schedule": 3}, "Choose from: cosine, linear, constant, wsd"),
        ({"decay_factor": 0.5}, "is for the schedule wsd, not cosine"),
        ({"schedule": "wsd", "decay_factor": 0}, "decay_factor must be above 0"),
        ({"ema_decay": 1}, "ema_decay must be from 0 to below 1"),
        ({"ema_decay": "yes"}, "not 'yes'"),
    ],
)
def test_a_wrong_value_is_refused(point, message):
    with pytest.raises(UsageError, match=message):
        recipe.BaselineSettings.of(as_namedtuple(point))


def test_settings_that_would_have_no_effect_are_refused():
    with pytest.raises(UsageError, match="unknown hyperparameter 'schedule'"):
        recipe.Settings.of(as_namedtuple({"schedule": "wsd"}))
    with pytest.raises(UsageError, match="its own average"):
        baseline_settings.ScheduleFreeSettings.of(as_namedtuple({"ema_decay": 0.9}))


def test_an_argument_named_schedule_still_gets_the_rates():
    given = []
    init = jax_recipe.from_optimizer(lambda schedule: given.append(schedule) or optax.sgd(1))[1]
    point = as_namedtuple({"schedule": "constant", "learning_rate": 2})
    init(WORKLOAD, np.ones(1), None, point, None)
    assert given[0](100) == 2


def train(workload, framework, name, evals=(), **point):
    """The weights after each of six steps, and the model after each eval."""
    plugin = loading.load(plugin_source.locate(name, framework)).module
    point = as_namedtuple({"learning_rate": 0.1, "warmup_factor": 0.0} | point)
    workload.step_hint = 6
    params, state = workload.init_model_fn(KEY)
    held = (plugin.init_optimizer_state(workload, params, state, point, KEY), params, state)

    def call(function, label, **arguments):
        workload.begin_call(label)
        names = ("optimizer_state", "current_param_container", "model_state")
        arguments |= dict(zip(names, held, strict=True))
        return function(workload=workload, hyperparameters=point, rng=KEY, **arguments)

    def seen():
        """The whole model, and its weights by name."""
        if framework == "pytorch":
            parts = (dict(held[1].state_dict()), dict(held[1].named_parameters()))
            return jax.tree.map(lambda x: x.detach().numpy().copy(), parts)
        return jax.tree.map(np.array, (held[1:], dict(trees.named_leaves(held[1]))))

    stepped, evaluated = [], []
    for step, x in enumerate(np.random.default_rng(0).normal(size=(6, 16, 6)).astype(np.float32)):
        batch = workload.to_device({"inputs": x, "targets": x[:, :3].argmax(1)})
        held = call(plugin.update_params, f"step {step}", batch=batch, global_step=step)
        stepped.append(seen())
        if step in evals:
            held = call(plugin.prepare_for_eval, f"eval {step}")
            evaluated.append(seen())
    return stepped, evaluated


def built(folder, framework):
    """It has BatchNorm and dropout."""
    return own_workloads.build(own_workloads.write(folder, framework), framework)


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
@pytest.mark.parametrize("name", BASELINES)
@pytest.mark.usefixtures("quick_compiles")
def test_every_baseline_follows_the_schedule(tmp_path, name, framework):
    def last_change(schedule):
        point = {"schedule": schedule, "step_hint_factor": 0.7}
        (*_, (_, before), (_, after)), _ = train(workload, framework, name, **point)
        return max(np.abs(after[key] - before[key]).max() for key in before)

    workload = built(tmp_path, framework)
    # The schedule is over by then. Schedule-Free's average still drifts towards its iterate.
    limit = last_change("constant") / 2 if name == "schedule_free_adamw" else 0
    assert last_change("linear") <= limit < last_change("constant")


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
@pytest.mark.parametrize("name", BASELINES[:3])
@pytest.mark.usefixtures("quick_compiles")
def test_evals_see_the_average_and_training_does_not(tmp_path, name, framework):
    workload, evals = built(tmp_path, framework), [0, 2, 3, 5]
    plain, _ = train(workload, framework, name)
    stepped, evaluated = train(workload, framework, name, evals, ema_decay=0.6)
    jax.tree.map(np.testing.assert_array_equal, stepped, plain)
    for step, (_, found) in zip(evals, evaluated, strict=True):
        ages = np.arange(step, -1, -1)
        for key, value in found.items():
            history = [weights[key] for _, weights in plain[: step + 1]]
            expected = np.average(history, 0, weights=0.6**ages)
            np.testing.assert_allclose(value, expected, atol=1e-6)


TUNED = {"tuning_ruleset": None, "hparams": "schedule=wsd,ema_decay=0.8,learning_rate=0.05"}


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_an_average_resumes_exactly_and_unmarked(lab, name, framework):
    flags = TUNED | {"workload": own_workloads.write(lab.path, framework), "submission_path": name}
    resume_kit.assert_resumes_exactly(lab, framework, [5], **flags)
    assert trials.result(lab.trial(framework))["non_standard"] == ["tiny is a custom workload"]


@pytest.mark.slow
@pytest.mark.parametrize("framework", trials.FRAMEWORKS)
def test_an_average_is_the_same_on_two_devices(lab, framework):
    assert lab.run(framework, experiment_name="one", **TUNED) == 0
    if framework == "pytorch":
        (ran,) = cluster_kit.torchrun(lab.flags(framework, **TUNED))
    else:
        devices = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
        ran = trials.timetrial("run", *lab.flags(framework, sharding="fsdp", **TUNED), env=devices)
    assert ran.returncode == 0, ran.stdout
    alone = trials.losses(lab.trial(framework, "one"))
    assert trials.losses(lab.trial(framework)) == pytest.approx(alone, abs=1e-3)


def test_an_average_that_no_eval_would_see_is_refused(lab, capsys):
    source = plugin_source.locate("adamw", "pytorch").read_text()
    (lab.path / "mine.py").write_text(f"{source}\ndel prepare_for_eval\n")
    assert lab.run("pytorch", submission_path=lab.path / "mine.py", **TUNED) != 0
    assert "ema_decay needs the prepare_for_eval" in capsys.readouterr().err
