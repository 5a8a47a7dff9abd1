"""bf16 narrows the same tensors in both frameworks: those that docs/precision.md lists."""

import built_ins
import family_samples
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from flax import linen
from jax import lax
from torch import nn

from timetrial.workloads import families
from timetrial.workloads.family import named
from timetrial.workloads.jax import numerics as jax_numerics
from timetrial.workloads.precision import Policy
from timetrial.workloads.pytorch import numerics
from timetrial.workloads.user.linen import keep_type

BF16 = Policy("bf16", "bf16")
X, WEIGHT = np.random.RandomState(0).randn(2, 8, 8, 8).astype(np.float32)
KEY = jax.random.key(0)


def flax(layer):
    def call(y, x):
        with linen.intercept_methods(keep_type):
            return layer.init_with_output({"params": KEY, "dropout": KEY}, y)[0]

    return call


def pytorch(layer):
    return lambda y, x: layer(y)


def both(function):
    return function, function


#: What follows a product `y` of the fp32 `x`, in PyTorch and in JAX.
NARROW = {
    "a product": both(lambda y, x: y),
    "a bias": (pytorch(nn.Linear(8, 8)), flax(linen.Dense(8, bias_init=linen.initializers.ones))),
    "a convolution": (pytorch(nn.Conv1d(8, 8, 3)), flax(linen.Conv(8, 3))),
    "a sum of two": both(lambda y, x: y + y.mT),
    "a gate": (lambda y, x: y * y.mT.sigmoid(), lambda y, x: y * jax.nn.sigmoid(y.mT)),
    "a scale": both(lambda y, x: y * 0.3),
    "a sum after relu": (lambda y, x: y.relu() + y.mT, lambda y, x: jax.nn.relu(y) + y.mT),
    "silu": (pytorch(F.silu), lambda y, x: jax.nn.silu(y)),
    "leaky relu": (pytorch(F.leaky_relu), lambda y, x: jax.nn.leaky_relu(y)),
    "pooling": (pytorch(nn.AvgPool1d(2)), lambda y, x: linen.avg_pool(y, (2,), (2,))),
    "dropout": (pytorch(nn.Dropout(0.3)), flax(linen.Dropout(0.3, deterministic=False))),
    "a batch norm": (pytorch(nn.BatchNorm1d(8)), flax(linen.BatchNorm(use_running_average=False))),
    "an instance norm": (pytorch(nn.InstanceNorm1d(8)), flax(linen.InstanceNorm())),
    "a recomputed sum": (
        lambda y, x: torch.utils.checkpoint.checkpoint(torch.tanh, y, use_reentrant=False) + y.mT,
        lambda y, x: jax.checkpoint(jnp.tanh)(y) + y.mT,
    ),
}
WIDE = {
    "a sum with fp32": both(lambda y, x: y + x),
    "a table of positions": both(lambda y, x: y + x[0]),
    "a gain": both(lambda y, x: y * x[0, 0]),
    "a layer norm": (pytorch(nn.LayerNorm(8)), flax(linen.LayerNorm())),
    "a group norm": (pytorch(nn.GroupNorm(2, 8)), flax(linen.GroupNorm(2))),
    "an RMS norm": (pytorch(nn.RMSNorm(8)), flax(linen.RMSNorm())),
    "softmax": (lambda y, x: y.softmax(-1), lambda y, x: jax.nn.softmax(y)),
    "exp": (pytorch(torch.exp), lambda y, x: jnp.exp(y)),
    "a square": both(lambda y, x: y**2),
    "a total": both(lambda y, x: y.sum(-1)),
    "a mean": both(lambda y, x: y.mean(-1)),
    "a batch norm of fp32": (
        lambda y, x: nn.BatchNorm1d(8)(y + x),
        lambda y, x: flax(linen.BatchNorm(use_running_average=False))(y + x, x),
    ),
}


def is_rounded(values):
    return np.array_equal(values, np.asarray(values).astype(jnp.bfloat16).astype(np.float32))


def in_jax(function):
    return jax.jit(
        jax_numerics.apply_precision(function, BF16, "cpu", has_tf32=False, batch_argnum=1)
    )


@pytest.mark.parametrize("name", NARROW | WIDE)
@pytest.mark.usefixtures("quick_compiles")
def test_both_frameworks_narrow_the_same_results(name):
    ours, theirs = (NARROW | WIDE)[name]
    with numerics.applying(BF16, torch.device("cpu")):
        result = ours(torch.tensor(X) @ torch.tensor(WEIGHT[0]), torch.tensor(X))
    assert (result.dtype == torch.bfloat16) == (name in NARROW)
    compiled = in_jax(lambda weight, x: theirs(x @ weight, x))
    assert is_rounded(compiled(WEIGHT[0], X)) == (name in NARROW)


@pytest.mark.parametrize(
    "product",
    [lambda w, x: x @ w[0], lambda w, x: w[0] @ x, lambda w, x: lax.conv(x, w, (1,), "SAME")],
)
def test_in_jax_only_a_gradient_that_is_summed_over_the_batch_stays_fp32(product):
    gradients = jax.grad(lambda w, x: jnp.sin(in_jax(product)(w, x)).sum(), (0, 1))
    assert list(map(is_rounded, jax.jit(gradients)(WEIGHT, X))) == [False, True]


def test_in_jax_a_mask_of_the_lowest_fp32_number_stays_finite():
    def attention(weight, x):
        return jax.nn.softmax(jnp.where(x > 99, x @ weight, jnp.finfo(jnp.float32).min))

    np.testing.assert_array_equal(in_jax(attention)(WEIGHT[0], X), 1 / 8)


def test_in_jax_a_loop_narrows_its_products_and_keeps_its_state():
    step = jax.jit(lambda weight, row: row @ (weight + np.float32(np.eye(8))))

    def total(weight, x):
        return lax.scan(lambda state, row: (state + step(weight, row), step(weight, row)), x[0], x)

    state, products = in_jax(total)(WEIGHT[0], X)
    assert is_rounded(products) and not is_rounded(state)
    np.testing.assert_allclose(state, X[0] + products.sum(0), atol=1e-5)


def twin(family, framework):
    name = families.tasks_of(named(family))[1].name
    workload = built_ins.build(name, framework, precision="bf16", attention="reference")
    model = workload.with_weights(built_ins.reference_weights(workload, seed=0))
    return workload, model, workload.to_device(workload.sample(3))


@pytest.mark.slow
@pytest.mark.parametrize("family", family_samples.TINY)
@pytest.mark.usefixtures("quick_compiles")
def test_a_familys_layers_get_the_same_types_in_both_frameworks(family, monkeypatch):
    """By its size, each input of a layer: whether it was narrow before the layer cast it."""
    ours, theirs, rounded = set(), set(), jax_numerics._rounded

    def note(mode, equation, x, weight):
        if x.of_batch and not weight.of_batch:
            theirs.add((x.array.size, x.is_narrow))
        return rounded(mode, equation, x, weight)

    monkeypatch.setattr(jax_numerics, "_rounded", note)
    built_ins.outputs_of(*twin(family, "jax"))
    workload, model, batch = twin(family, "pytorch")
    for layer in model[0].modules():
        if type(layer) in (nn.Linear, nn.Conv2d, nn.ConvTranspose2d):
            layer.register_forward_pre_hook(
                lambda _, x: ours.add((x[0].numel(), x[0].dtype == torch.bfloat16))
            )
    built_ins.outputs_of(workload, model, batch)
    sizes = {size for size, _ in ours}
    assert ours and ours == {each for each in theirs if each[0] in sizes}
