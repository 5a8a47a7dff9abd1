"""More of what plug-ins and search spaces that were written for AlgoPerf expect."""

import json
import os
import subprocess
import sys

import cluster_kit
import jax
import models
import numpy as np
import plugin_kit
import pytest
import resume_kit
import trials
from trials import FRAMEWORKS, ROOT

from timetrial.runners.commands import run_flags
from timetrial.runners.plugins import compat
from timetrial.runners.plugins.compat import param_utils, pmap_source, random_utils
from timetrial.runners.sweeps import scheduling
from timetrial.runners.sweeps.request import Request

PMAP = """
import functools, os
from flax import jax_utils
from jax import lax

def init_optimizer_state(workload, model_params, model_state, hyperparameters, rng):
    zeros = jax.tree_map(lambda shape: jnp.zeros(shape.shape_tuple), workload.param_shapes)
    optimizer = optax.sgd(0.1, momentum=0.9)
    return jax_utils.replicate(optimizer.init(zeros)), optimizer.update

@functools.partial(jax.pmap, axis_name="batch", in_axes=(None, None, 0, 0, 0, 0),
                   static_broadcasted_argnums=(0, 1), donate_argnums=(2, 3))
def pmapped_step(workload, update, state, params, batch, rng):
    def summed(params):
        logits, _ = workload.model_fn(params, batch, None, spec.ForwardPassMode.TRAIN, rng, True)
        losses = workload.loss_fn(batch["targets"], logits, batch.get("weights"))
        return losses["per_example"].mean()
    gradients = jax.grad(summed)(params)
    if not os.environ.get("LOCAL_SGD"):
        gradients = lax.pmean(gradients, "batch")
    updates, state = update(gradients, state, params)
    return state, optax.apply_updates(params, updates)
"""
DIRECT = """
def update_params(workload, current_param_container, optimizer_state, batch, rng, **unused):
    state, update = optimizer_state
    keys = jax.random.split(rng, jax.local_device_count())
    state, params = pmapped_step(workload, update, state, current_param_container, batch, keys)
    return (state, update), params, None
"""
THROUGH_A_HELPER = """
def step(workload, optimizer_state, params, batch, rng):
    seen.append(id(params))
    keys = jax.random.split(rng, jax.local_device_count())
    state, update = optimizer_state
    state, params = pmapped_step(workload, update, state, params, batch, keys)
    seen.append(id(params))
    return (state, optimizer_state[1]), params
"""


@pytest.mark.slow
def test_a_pmap_plugin_on_two_devices_trains_as_its_jit_port_and_resumes_exactly(lab):
    port, mapped = (
        plugin_kit.write(lab.path, "jax", text, name)
        for text, name in (("", "port.py"), (PMAP + DIRECT, "mapped.py"))
    )
    assert pmap_source.is_certain([mapped])

    def run(*runs, **env):
        commands = [
            lab.flags(
                "jax",
                submission_path=plugin,
                experiment_name=name,
                max_global_steps=steps,
                resume_last_run=True,
            )
            for plugin, name, steps in runs
        ]
        command = [sys.executable, *cluster_kit.script(*commands)]
        done = subprocess.run(
            command,
            env=os.environ | env | {"JAX_NUM_CPU_DEVICES": "2"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
        return [resume_kit.ending(lab.trial("jax", name)) for _, name, _ in runs[-2:]]

    whole, resumed = run((port, "port", 10), (mapped, "b", 5), (mapped, "a", 10), (mapped, "b", 10))
    assert whole == resumed
    assert trials.losses(lab.trial("jax", "a")) == pytest.approx(
        trials.losses(lab.trial("jax", "port")), abs=1e-5
    )
    assert trials.result(lab.trial("jax", "a"))["non_standard"] == ["tiny is a custom workload"]

    local, resumed = run((mapped, "d", 5), (mapped, "c", 10), (mapped, "d", 10), LOCAL_SGD="1")
    assert local == resumed != whole


@pytest.mark.slow
def test_a_pmap_that_a_helper_calls_is_found_and_gets_its_own_parameters_back(lab):
    plugin = plugin_kit.write(lab.path, "jax", PMAP + THROUGH_A_HELPER)
    assert lab.run("jax", submission_path=plugin) == 0
    calls = plugin_kit.seen[-20:]
    assert calls[1:-1:2] == calls[2::2]


@pytest.mark.slow
def test_pmap_code_that_never_runs_changes_nothing(lab):
    dead = "def unused(): return jax.pmap(train_step)"
    for name, extra in (("plain", ""), ("dead", dead)):
        plugin = plugin_kit.write(lab.path, "jax", extra, f"{name}.py")
        assert lab.run("jax", submission_path=plugin, experiment_name=name, max_global_steps=2) == 0
    assert trials.losses(lab.trial("jax", "dead")) == trials.losses(lab.trial("jax", "plain"))


@pytest.mark.parametrize(
    ("mistake", "error"),
    [("import not_installed", ModuleNotFoundError), ("def on_step(*unused): {}['x']", KeyError)],
)
def test_a_pmap_plugins_other_errors_keep_their_traceback(lab, mistake, error):
    with pytest.raises(error):
        lab.run("jax", submission_path=plugin_kit.write(lab.path, "jax", PMAP + mistake))


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer", ["contrib.prodigy(1.0)", "contrib.dog()", "polyak_sgd()", "lbfgs()"]
)
def test_the_jax_template_takes_any_optax_optimizer(lab, optimizer):
    source = (ROOT / "submissions/template/jax/submission.py").read_text()
    (lab.path / "mine.py").write_text(source.replace("sgd(rate, momentum=0.9)", optimizer))
    assert lab.run("jax", submission_path=lab.path / "mine.py") == 0
    losses = trials.losses(lab.trial("jax"))
    assert losses[10] < losses[1]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_workload_takes_dropout_rates_and_param_utils_agree_with_it(framework):
    workload = models.build(framework)
    params, _ = workload.init_model_fn(models.KEY, dropout_rate=0.1, aux_dropout_rate=None)
    shapes = getattr(param_utils, f"{framework}_param_shapes")(params)
    assert shapes == workload.param_shapes
    assert getattr(param_utils, f"{framework}_param_types")(shapes) == workload.model_params_types
    assert workload.step_hint_batch_size == 16


def test_random_utils_follow_the_framework():
    compat.install_aliases("jax")
    key = random_utils.fold_in(random_utils.split(random_utils.PRNGKey(3))[1], 7)
    assert (key == jax.random.fold_in(jax.random.split(jax.random.PRNGKey(3))[1], 7)).all()

    compat.install_aliases("pytorch")
    keys = random_utils.split(random_utils.PRNGKey(-3), 4)
    assert (keys.shape, keys.dtype) == ((4, 2), np.uint32)
    assert len({random_utils.bits(random_utils.fold_in(k, n)) for k in keys for n in (0, 1)}) == 8
    assert (keys == random_utils.split(random_utils.PRNGKey(-3), 4)).all()


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("from algoperf import data_utils", "random_utils, param_utils"),
        ("import algorithmic_efficiency.workloads.wmt", "spec, pytorch_utils"),
        ("from algoperf.pytorch_utils import sync_ddp_time", "offers pytorch_setup"),
        ("def init_optimizer_state(*unused): spec.Nothing", "LossType"),
    ],
)
def test_a_missing_part_of_algoperf_names_those_that_are_there(lab, capsys, line, offered):
    assert lab.run("pytorch", submission_path=plugin_kit.write(lab.path, "pytorch", line)) == 2
    assert offered in capsys.readouterr().err


def points(lab, space, trials, **flags):
    (lab.path / "space.json").write_text(json.dumps(space))
    flags |= {"tuning_ruleset": "external", "tuning_search_space": lab.path / "space.json"}
    options = run_flags.parse(lab.flags("pytorch", num_tuning_trials=trials, **flags))
    return [job.point for job in scheduling.jobs_of(Request.of(options))]


def test_constants_stand_beside_ranges_and_move_no_sample(lab):
    ranges = {"rate": {"min": 0, "max": 1, "scaling": "linear"}}
    constants = {"betas": [0.9, 0.95], "clip": None, "a": 3}
    assert points(lab, ranges | constants, 3) == [p | constants for p in points(lab, ranges, 3)]
    assert points(lab, constants, 2) == [constants] * 2
    assert points(lab, {"b": {"feasible_points": [[1, None]]}}, 1) == [{"b": [1, None]}]


def test_a_list_runs_as_far_as_it_goes_and_what_is_left_is_said(lab, capsys):
    listed = [{"a": 1}, {"a": None}]
    assert points(lab, listed, 5) == listed
    assert "lists 2 of the 5 trials' points" in capsys.readouterr().err
    assert points(lab, listed, 1) == listed[:1]
    assert "1 of the search space's 2 points are left unrun" in capsys.readouterr().err
    flags = {"tuning_ruleset": "external", "tuning_search_space": lab.path / "space.json"}
    assert lab.run("pytorch", num_tuning_trials=5, hparam_start_index=3, **flags) == 0
    assert not (lab.path / "run").exists()
