"""An optimizer as a whole plug-in."""

import functools
import re

import cluster_kit
import jax
import jax.numpy as jnp
import numpy as np
import optax
import own_workloads
import pytest
import resume_kit
import torch
import trials
from torch import optim
from trials import ROOT, SLOW_IN_JAX

from timetrial.common.errors import UsageError
from timetrial.runners.plugins.algorithm import as_namedtuple
from timetrial.submissions import jax_recipe, pytorch_recipe

FUNCTIONS = "get_batch_size, init_optimizer_state, data_selection, update_params, prepare_for_eval"


class Workload:
    """All that making an optimizer needs. The default peak rate is 0.5 / 250."""

    step_hint, model_width = 4, 250


class Own(optim.Optimizer):
    def __init__(self, params, lr=1.0, beta1=0.5, beta2=0.6, epsilon=0.7, grad_clip=9):
        own = {"lr": lr, "beta1": beta1, "beta2": beta2, "epsilon": epsilon, "clip": grad_clip}
        super().__init__(params, own)


class Forwarding(optim.AdamW):
    def __init__(self, params, caution=0.0, **kwargs):
        super().__init__(params, **kwargs)
        self.defaults["caution"] = caution


class Bare(optim.Optimizer):
    pass


def in_pytorch(optimizer, fixed=(), **point):
    model = torch.nn.Linear(2, 2)
    model.bias.requires_grad_(False)
    init = pytorch_recipe.from_optimizer(optimizer, **dict(fixed))[1]
    return init(Workload, model, None, as_namedtuple(point) if point else None, None)["optimizer"]


@pytest.mark.parametrize(
    ("optimizer", "fixed", "point", "expected"),
    [
        (optim.AdamW, {}, {}, {"lr": 0.002, "betas": (0.9, 0.99), "weight_decay": 0.1}),
        (optim.Adam, {}, {}, {"lr": 0.002, "betas": (0.9, 0.999), "weight_decay": 0}),
        (optim.Adam, {}, {"one_minus_beta1": 0.5}, {"betas": (0.5, 0.999)}),
        (optim.Adam, {}, {"beta2": 0.5, "epsilon": 0.1}, {"betas": (0.9, 0.5), "eps": 0.1}),
        (optim.Adam, {}, {"betas": [0.1, 0.2], "lr": 3}, {"betas": (0.1, 0.2), "lr": 3}),
        (optim.SGD, {"momentum": 0.8}, {"nesterov": True}, {"momentum": 0.8, "nesterov": True}),
        (optim.SGD, {"learning_rate": 0.3}, {}, {"lr": 0.3, "weight_decay": 0}),
        (optim.Adafactor, {}, {"d": 2}, {"eps": (None, 1e-3), "d": 2}),
        (optim.Muon, {}, {"ns_steps": 3}, {"eps": 1e-7, "ns_steps": 3}),
        (
            functools.partial(optim.AdamW, lr=0.5, betas=(0.1, 0.2), weight_decay=0),
            {},
            {"epsilon": 0.1},
            {"lr": 0.5, "betas": (0.1, 0.2), "weight_decay": 0, "eps": 0.1},
        ),
        (Own, {}, {"one_minus_beta1": 0.75}, {"beta1": 0.25, "beta2": 0.6, "epsilon": 0.7}),
        (Own, {}, {"grad_clip": 0, "beta2": 0.1}, {"clip": 0, "beta2": 0.1}),
        (Forwarding, {}, {"caution": 1, "amsgrad": True}, {"caution": 1, "betas": (0.9, 0.99)}),
        (Forwarding, {"beta2": 0.5, "lr": 2}, {}, {"betas": (0.9, 0.5), "lr": 2}),
        (Bare, {"weight_decay": 0.5}, {"learning_rate": 0.1}, {"lr": 0.1, "weight_decay": 0.5}),
        (lambda model, lr, eps: optim.Adam([model.weight], lr, eps=eps * 2), {}, {}, {"eps": 2e-8}),
    ],
)
def test_what_a_pytorch_optimizer_is_given(optimizer, fixed, point, expected):
    made = in_pytorch(optimizer, fixed, **point)
    assert {name: made.defaults[name] for name in expected} == expected
    assert [p.shape for p in made.param_groups[0]["params"]] == [(2, 2)]


@pytest.mark.parametrize(
    ("optimizer", "fixed", "point", "message"),
    [
        (optim.SGD, {}, {"momentun": 0.9}, "hyperparameter 'momentun'. Did you mean 'momentum'"),
        (optim.SGD, {"momentun": 0.9}, {}, "argument 'momentun'. Did you mean 'momentum'"),
        (optim.SGD, {}, {"beta2": 0.9}, "SGD has no argument for 'beta2'. It takes: .*momentum"),
        (optim.Adafactor, {}, {"epsilon": 0.1}, "Adafactor has no argument for 'epsilon'"),
        (Bare, {}, {"weight_decay": 0.1}, "Bare has no argument for 'weight_decay'"),
        (Forwarding, {}, {"cation": 1}, "Did you mean 'caution'"),
        (optim.SGD, {"momentum": 0.9}, {"momentum": 0.5}, "fixed momentum and the hyperparameter"),
        (functools.partial(optim.SGD, lr=1), {}, {"learning_rate": 2}, "fixed lr and the hyper"),
        (optim.Adam, {"betas": (0.1, 0.2)}, {"beta2": 0.5}, "fixed betas and the hyperparameter"),
        (optim.Adam, {}, {"eps": 1, "epsilon": 2}, "eps and the hyperparameter epsilon set the"),
        (optim.SGD, {}, {"momentum": -1}, r"can't make SGD\(momentum=-1\): Invalid momentum"),
        (optim.SGD, {}, {"learning_rate": "fast"}, "a number, not 'fast'"),
        (lambda params: optim.SGD(params), {}, {}, "has no argument named lr"),
        (lambda params, lr: [optim.SGD(params)], {}, {}, "must return one torch.optim.Optimizer"),
        (optim.SGD([torch.ones(1)]), {}, {}, "takes a class or a function"),
    ],
)
def test_nothing_is_dropped_or_overridden(optimizer, fixed, point, message):
    with pytest.raises(UsageError, match=message):
        in_pytorch(optimizer, fixed, **point)


def in_jax(optimizer, fixed=(), **point):
    """The second update, where the schedule is at its peak."""
    init = jax_recipe.from_optimizer(optimizer, **dict(fixed))[1]
    params = {"w": jnp.ones((3, 3))}
    state, update = init(Workload, params, None, as_namedtuple(point) if point else None, None)
    return second_update(state, update, params)


def second_update(state, update, params):
    for gradient in (1.0, -0.25):
        updates, state = update({"w": jnp.full((3, 3), gradient)}, state, params)
    return updates["w"]


@pytest.mark.parametrize(
    ("optimizer", "fixed", "point", "same"),
    [
        (optax.adamw, {}, {}, optax.adamw(0.002, b2=0.99, weight_decay=0.1)),
        (optax.lion, {}, {"one_minus_beta1": 0.95}, optax.lion(0.002, 0.05, weight_decay=0.1)),
        (optax.adam, {"b2": 0.5}, {"epsilon": 1.0}, optax.adam(0.002, b2=0.5, eps=1.0)),
        (functools.partial(optax.sgd, learning_rate=2), {}, {"momentum": 0.5}, optax.sgd(2, 0.5)),
        (lambda lr, decay=0.5: optax.rmsprop(lr, decay), {}, {}, optax.rmsprop(0.002, 0.5)),
        (optax.scale_by_adam(), {}, {}, optax.adam(0.002)),
        (optax.scale_by_adam(), {}, {"weight_decay": 3}, optax.adamw(0.002, weight_decay=3)),
    ],
)
def test_what_an_optax_optimizer_is_given(optimizer, fixed, point, same):
    params = {"w": jnp.ones((3, 3))}
    expected = second_update(same.init(params), same.update, params)
    np.testing.assert_allclose(in_jax(optimizer, fixed, **point), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("optimizer", "point", "message"),
    [
        (optax.adam(1e-3), {}, "has a learning rate or a schedule already"),
        (optax.sgd(optax.linear_schedule(0, 1, 9)), {}, "has a learning rate or a schedule"),
        (optax.scale_by_adam(), {"beta2": 0.5}, "no argument for 'beta2'"),
        (optax.scale_by_adam, {}, "scale_by_adam has no argument named learning_rate"),
        (optax.adam, {"weight_decay": 0.1}, "adam has no argument for 'weight_decay'"),
        (functools.partial(optax.adam, 0.1), {}, "by keyword"),
    ],
)
def test_what_optax_can_not_take_is_refused(optimizer, point, message):
    with pytest.raises(UsageError, match=message):
        in_jax(optimizer, **point)


def test_a_ready_transformation_can_be_traced_for_a_plan():
    init = jax_recipe.from_optimizer(optax.trace(0.9))[1]
    shapes = jax.eval_shape(lambda p: init(Workload, p, None, None, None)[0], jnp.ones((5, 7)))
    assert shapes[0].trace.shape == (5, 7)


def write(folder, framework, arguments, extra=""):
    library = "torch" if framework == "pytorch" else "optax"
    (folder / "mine.py").write_text(
        f"import {library}\nfrom timetrial.submissions.{framework}_recipe import from_optimizer\n"
        f"{FUNCTIONS} = from_optimizer({arguments})\n{extra}"
    )
    return folder / "mine.py"


SGD = {"pytorch": "torch.optim.SGD", "jax": "optax.sgd"}
TUNED = {"tuning_ruleset": None, "hparams": "learning_rate=0.5,momentum=0.8,warmup_factor=0"}


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_it_is_tuned_and_resumes_exactly_in_micro_batches(lab, framework):
    plugin = write(lab.path, framework, f"{SGD[framework]}, grad_clip=1.0, batch_size=4")
    flags = TUNED | {"submission_path": plugin, "batch_size": None, "micro_batch_size": 3}
    resume_kit.assert_resumes_exactly(lab, framework, **flags)
    result = trials.result(lab.trial(framework))
    assert result["provenance"]["execution"]["batch_size"] == 4
    assert not [mark for mark in result["non_standard"] if re.search("read|restore", mark)]
    losses = trials.losses(lab.trial(framework))
    assert losses[10] < losses[1] - 1


@pytest.mark.parametrize(
    ("framework", "arguments"),
    [
        ("pytorch", "torch.optim.LBFGS, lr=0.5, max_iter=3"),
        pytest.param("jax", "optax.contrib.momo, learning_rate=1.0", marks=pytest.mark.slow),
        pytest.param("jax", "optax.scale_by_adam(), learning_rate=0.1", marks=pytest.mark.slow),
    ],
)
def test_unusual_optimizers_train_and_resume(lab, framework, arguments):
    plugin = write(lab.path, framework, f"{arguments}, warmup_factor=0")
    workload = own_workloads.write(lab.path, framework, "DROPOUT = 0.0")
    flags = {"submission_path": plugin, "workload": workload, "batch_size": 96}
    resume_kit.assert_resumes_exactly(lab, framework, from_steps=[5], **flags)
    losses = trials.losses(lab.trial(framework))
    assert losses[10] < 0.8 * losses[1]


@pytest.mark.slow
def test_two_ranks_train_as_one_does(lab):
    grouped = "lambda model, lr, momentum: torch.optim.SGD(model.layers.parameters(), lr, momentum)"
    flags = TUNED | {"submission_path": write(lab.path, "pytorch", grouped)}
    assert lab.run("pytorch", experiment_name="one", **flags) == 0
    (ran,) = cluster_kit.torchrun(lab.flags("pytorch", **flags))
    assert ran.returncode == 0, ran.stdout
    alone = trials.losses(lab.trial("pytorch", "one"))
    assert trials.losses(lab.trial("pytorch")) == pytest.approx(alone, abs=1e-4)


def test_a_plugin_may_replace_a_function_and_read_its_own_hyperparameter(lab):
    own = """
def data_selection(workload, queue, state, model, model_state, hyperparameters, *unused):
    return [next(queue) for _ in range(hyperparameters.draws)][0]
"""
    plugin = write(lab.path, "pytorch", "torch.optim.SGD", own)
    flags = {"tuning_ruleset": None, "hparams": "draws=3", "max_global_steps": 2}
    assert lab.run("pytorch", submission_path=plugin, **flags) == 0
    assert trials.result(lab.trial("pytorch"))["steps"] == 6


@pytest.mark.parametrize(
    ("arguments", "extra", "message"),
    [
        ("torch.optim.Muon", "", "can't make Muon.*only supports 2D"),
        ("torch.optim.SGD, momentun=1", "", "Did you mean 'momentum'"),
        ("torch.optim.SGD", "data_selection = init_optimizer_state", "returns them in this order"),
    ],
)
def test_a_mistake_ends_the_command_before_it_trains(lab, capsys, arguments, extra, message):
    assert lab.run("pytorch", submission_path=write(lab.path, "pytorch", arguments, extra)) == 2
    error = capsys.readouterr().err
    assert re.search(message, error) and "Traceback" not in error
    assert not lab.trial("pytorch").exists()


def test_the_examples_in_the_docs_train(lab):
    page = (ROOT / "docs" / "submissions.md").read_text()
    examples = re.findall(r"^```python\n(import torch.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert len(examples) == 2
    for example in examples:
        (lab.path / "mine.py").write_text(example)
        assert lab.run("pytorch", submission_path=lab.path / "mine.py", overwrite=True) == 0
        losses = trials.losses(lab.trial("pytorch"))
        assert losses[10] < losses[1] - 0.02
