"""SOAP, Shampoo, AdEMAMix and Lion on given gradients, beside other implementations."""

import dataclasses
import functools
import itertools

import jax
import models
import numpy as np
import optax
import pytest
import pytorch_optimizer
import torch
from trials import SLOW_IN_JAX

from timetrial.common.errors import UsageError
from timetrial.runners.plugins import loading, plugin_source
from timetrial.submissions import baseline_settings
from timetrial.workloads.jax.adapter import nest

pytestmark = pytest.mark.usefixtures("quick_compiles")

SHAPE = dataclasses.replace(models.SMALL, vocab_size=11, width=8, mlp_width=16, layers=1)
START = dict(models.reference_weights(SHAPE, 0))
HIDDEN = [name for name, weight in START.items() if "layers" in name and weight.ndim == 2]
CLASSES = {"soap": "Soap", "shampoo": "Shampoo", "ademamix": "AdEMAMix", "lion": "Lion"}
RATE, BETAS, DECAY = 0.05, (0.8, 0.9), 0.3
workload_in = functools.cache(lambda framework: models.build(framework, SHAPE))


def settings_of(name, **point):
    usual = {"learning_rate": RATE, "one_minus_beta1": 0.2, "beta2": 0.9, "weight_decay": DECAY}
    return getattr(baseline_settings, f"{CLASSES[name]}Settings")(**usual | point)


def drawn(steps=8):
    draws = np.random.RandomState(0)
    return [
        {name: np.asarray(draws.standard_normal(w.shape), np.float32) for name, w in START.items()}
        for _ in range(steps)
    ]


def stepped(optimizer, params, gradients):
    for each in gradients:
        for name, p in params.items():
            p.grad = torch.tensor(each[name])
        optimizer.step()
    return {name: p.detach().numpy() for name, p in params.items()}


def ours(name, framework, *runs, **point):
    """The weights after each run of gradients, at a constant rate."""
    workload, settings = workload_in(framework), settings_of(name, **point)
    module, found = loading.load(plugin_source.locate(name, framework)).module, []
    if framework == "pytorch":
        for gradients in runs:
            model = workload.with_weights(START.items())[0]
            optimizer = getattr(module, CLASSES[name])(workload, settings, model)
            found.append(stepped(optimizer, dict(model.named_parameters()), gradients))
        return found
    optimizer = getattr(module, name)(workload, settings, RATE)

    @jax.jit
    def step(params, state, gradients):
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    def in_jax(named):
        return nest(dict(workload.model.parameters.in_jax(named.items())))

    for gradients in runs:
        params = in_jax(START)
        state = jax.tree.map(np.asarray, optimizer.init(params))
        for each in gradients:
            params, state = jax.device_get(step(params, state, in_jax(each)))
        found.append(models.by_name(workload, params))
    return found


def theirs(kind, gradients, start=START, weight_decay=DECAY, **options):
    params = {name: torch.tensor(weight, requires_grad=True) for name, weight in start.items()}
    optimizer = kind(params.values(), RATE, weight_decay=weight_decay, **options)
    return stepped(optimizer, params, gradients)


def by_block(of_block, gradients, size, max_side, **adamw):
    """`of_block` of each block's start and gradients, and AdamW's weights elsewhere."""

    def cuts(side):
        return (
            [slice(n, n + size) for n in range(0, side, size)] if side <= max_side else [np.s_[:]]
        )

    weights = theirs(torch.optim.AdamW, gradients, betas=BETAS, **adamw)
    for name in HIDDEN:
        stacks = [
            x[name].reshape(3 if "qkv" in name else 1, -1, x[name].shape[1])
            for x in (weights, START, *gradients)
        ]
        count, *sides = stacks[0].shape
        for place in itertools.product(range(count), *map(cuts, sides)):
            stacks[0][place] = of_block(*(stack[place] for stack in stacks[1:]))
    return weights


def assert_same_changes(found, expected, tolerance=1e-4):
    for name, start in START.items():
        error = models.norm(found[name] - expected[name])
        assert error < tolerance * models.norm(expected[name] - start), name


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_lion_is_pytorch_optimizers(framework):
    expected = theirs(pytorch_optimizer.Lion, drawn(), betas=BETAS)
    assert_same_changes(*ours("lion", framework, drawn()), expected)


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
@pytest.mark.parametrize(("unit", "length"), [("steps", 5), ("factor", 5 / 400)])
def test_ademamix_is_pytorch_optimizers(framework, unit, length):
    assert workload_in(framework).step_hint == 400
    same = {"betas": (*BETAS, 0.99), "alpha": 3, "t_alpha_beta3": 5, "eps": 0.1}
    expected = theirs(pytorch_optimizer.AdEMAMix, drawn(), weight_decouple=True, **same)
    point = {f"{name}_warmup_{unit}": length for name in ("alpha", "beta3")}
    (found,) = ours("ademamix", framework, drawn(), alpha=3, beta3=0.99, epsilon=0.1, **point)
    assert_same_changes(found, expected)


def test_ademamixs_warm_ups_are_apart_and_may_be_left_out():
    settings = settings_of("ademamix", alpha=8, alpha_warmup_steps=500_000, beta3_warmup_factor=0)
    assert settings.alpha_at(1000, whole=400) == pytest.approx(0.016)
    by_length = [settings.beta3_at(1, whole) for whole in (10, 2500, 250_000)]
    assert by_length == pytest.approx([0.8, 0.99, 0.9999])


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_soap_is_pytorch_optimizers_on_each_block(framework):
    """Theirs decays after the update, and adds epsilon before the bias correction."""

    def of_block(start, *gradients):
        same = {"betas": BETAS, "shampoo_beta": 0.7, "precondition_frequency": 6, "eps": 1e-12}
        named = [{"w": each} for each in gradients]
        soap = functools.partial(pytorch_optimizer.SOAP, max_precondition_dim=16)
        return theirs(soap, named, {"w": start}, 0, **same)["w"]

    # Every factor has full rank, or its first basis would be arbitrary. `fc1` has only one.
    point = {"block_size": 8, "max_side": 16, "precondition_frequency": 6, "factor_beta": 0.7}
    (found,) = ours("soap", framework, drawn(15), weight_decay=0, epsilon=1e-12, **point)
    assert_same_changes(found, by_block(of_block, drawn(15), 8, 16, weight_decay=0, eps=1e-12))


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_shampoo_is_the_papers_on_each_block(framework):
    """In float64 NumPy, since pytorch-optimizer's Shampoo has other sums, roots and momentum."""

    def root(factor, power):
        values, vectors = np.linalg.eigh(factor)
        return vectors * (values + 1e-3 * values.max()) ** power @ vectors.T

    def of_block(w, *gradients):
        left = right = mean = square = 0
        for step, g in enumerate(np.float64(gradients), 1):
            left, right = 0.7 * left + 0.3 * g @ g.T, 0.7 * right + 0.3 * g.T @ g
            mean, square = 0.8 * mean + 0.2 * g, 0.9 * square + 0.1 * g**2
            update = mean / (1 - 0.8**step) / (np.sqrt(square / (1 - 0.9**step)) + 0.1)
            if step % 3 == 0:
                both = root(left, -1 / 4), root(right, -1 / 4)
                roots = both if len(g) <= 16 else (np.eye(len(g)), root(right, -1 / 2))
            if step >= 3:
                direction = roots[0] @ mean @ roots[1]
                update = direction * np.linalg.norm(update) / np.linalg.norm(direction)
            w = w - RATE * (update + DECAY * w)
        return w

    point = {"block_size": 7, "max_side": 16, "precondition_frequency": 3, "factor_beta": 0.7}
    (found,) = ours("shampoo", framework, drawn(), epsilon=0.1, ridge=1e-3, **point)
    assert_same_changes(found, by_block(of_block, drawn(), 7, 16, eps=0.1))


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
@pytest.mark.parametrize("name", ["soap", "shampoo"])
def test_degenerate_gradients_give_bounded_steps_and_nan_raises_nothing(name, framework):
    def filled(*values):
        return [{key: np.full_like(w, value) for key, w in START.items()} for value in values]

    def sparse(draws):
        """Of rank one, with most rows and columns zero, as behind dead units."""
        sides = {
            key: [draws.randn(n) * (draws.rand(n) < 0.4) for n in START[key].shape]
            for key in HIDDEN
        }
        return filled(0)[0] | {key: np.float32(np.outer(*sides[key])) for key in HIDDEN}

    runs = [filled(*[value] * 6) for value in (0, np.nan, 1, 1e-20, 1e15)]
    for draws in map(np.random.RandomState, range(5)):
        runs.append([*filled(0), sparse(draws), sparse(draws), *filled(0, 0), sparse(draws)])
    zero, nan, *others = ours(name, framework, *runs, precondition_frequency=2)
    decayed = {key: w * (1 - RATE * DECAY) ** 6 for key, w in START.items()}
    assert_same_changes(zero, decayed)
    assert all(np.isnan(weight).all() for weight in nan.values())
    for weights, key in itertools.product(others, HIDDEN):
        # Adam's step on a gradient that far outweighs all earlier ones, without momentum.
        longest = RATE * (START[key].size / (1 - BETAS[1])) ** 0.5
        assert models.norm(weights[key] - decayed[key]) < 6 * longest


def test_an_eigendecomposition_that_fails_in_fp32_is_repeated_in_float64(monkeypatch):
    def eigh(x, usual=torch.linalg.eigh):
        if x.dtype == torch.float32:
            raise torch.linalg.LinAlgError("failed to converge")
        return usual(x)

    (expected,) = ours("shampoo", "pytorch", drawn(), precondition_frequency=6)
    monkeypatch.setattr(torch.linalg, "eigh", eigh)
    assert_same_changes(*ours("shampoo", "pytorch", drawn(), precondition_frequency=6), expected)


@pytest.mark.parametrize(
    ("name", "point", "message"),
    [
        ("lion", {"epsilon": 1e-6}, "Drop epsilon"),
        ("ademamix", {"beta3": 1}, "beta3 must be above 0 and below 1, not 1"),
        ("ademamix", {"alpha": None}, "alpha must be 0 or more, not None"),
        ("ademamix", {"alpha_warmup_factor": 0.5, "alpha_warmup_steps": 9}, "Drop one"),
        ("soap", {"precondition_frequency": 0}, "precondition_frequency must be a whole number"),
        ("soap", {"block_size": 2.5}, "block_size must be a whole number"),
        ("shampoo", {"ridge": 0}, "ridge must be above 0"),
    ],
)
def test_a_value_that_makes_no_sense_is_refused(name, point, message):
    with pytest.raises(UsageError, match=message):
        settings_of(name, **point)
