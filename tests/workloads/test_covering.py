"""Which layers the 8 and 4-bit modes cover, in built-in models and in users' own."""

import copy

import jax
import models
import numpy as np
import own_workloads
import pytest
import torch
import torch.nn.functional as F
import trials
from torch import nn
from torch.utils.checkpoint import checkpoint
from trials import FRAMEWORKS, SLOW_IN_JAX

from timetrial.common.errors import UsageError
from timetrial.runners.trials.checks import precision_check
from timetrial.submissions import jax_gradients, pytorch_gradients
from timetrial.workloads import families, precision, registry
from timetrial.workloads.execution import Execution
from timetrial.workloads.formats import RECIPES
from timetrial.workloads.pytorch import numerics, quantised

KEY = models.KEY


def flat_gradients(workload, model, batch, key=KEY):
    if workload.framework == "jax":
        found = jax.tree.leaves(jax_gradients.jitted_gradients(workload, *model, batch, key)[1])
    else:
        found = pytorch_gradients.gradients(workload, *model, batch, key)[1].values()
    return np.concatenate([np.ravel(each.tolist()) for each in found])


def error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


class Uses(nn.Module):
    def __init__(self, function, *shape):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(shape))
        self.register_buffer("mask", torch.rand(shape) < 0.8)

    def forward(self, x):
        return self.function(x, self.weight * self.mask)


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)[0]


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


def in_fp32(x, weight):
    with torch.autocast("cpu", enabled=False):
        return x @ weight


#: Each takes inputs of the shape (5, 16, 16). With the number of its weights that are covered.
LAYERS = {
    "linear": (lambda: nn.Linear(16, 32), 1),
    "normalised": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(16, 32)), 2),
    "attention": (lambda: SelfAttention(16, 2), 2),
    "strided": (lambda: nn.Conv1d(16, 32, 3, stride=2, padding=1), 1),
    "same": (lambda: nn.Conv1d(16, 16, 3, dilation=2, padding="same"), 1),
    "transposed": (lambda: nn.ConvTranspose1d(16, 32, 3, stride=2, output_padding=1), 1),
    "transpose": (lambda: Uses(lambda x, w: x @ w.T, 32, 16), 1),
    "on the left": (lambda: Uses(lambda x, w: w @ x, 32, 16), 1),
    "addmm": (lambda: Uses(lambda x, w: torch.addmm(w[0], x[0], w), 16, 32), 1),
    "heads": (lambda: Uses(lambda x, w: torch.einsum("btd,dhk->bhtk", x, w), 16, 2, 8), 1),
    "recomputed": (
        lambda: Uses(lambda x, w: checkpoint(F.linear, x, w, use_reentrant=False), 16, 16),
        1,
    ),
    "odd side": (lambda: nn.Linear(16, 24), 0),
    "grouped": (lambda: nn.Conv1d(16, 16, 3, groups=16), 0),
    "recurrent": (lambda: Recurrent(16, 16), 0),
    "experts": (lambda: Uses(lambda x, w: torch.einsum("etd,edh->eth", x, w), 5, 16, 16), 0),
    "two weights": (lambda: Uses(lambda x, w: x + w @ w, 16, 16), 0),
    "two activations": (lambda: Uses(lambda x, w: (x[0] + w) @ x, 16, 16), 0),
    "without autocast": (lambda: Uses(in_fp32, 16, 16), 0),
}


def in_mode(layer, mode):
    layer, policy = copy.deepcopy(layer), precision.policy_for(mode, "cpu", has_tf32=False)
    names = tuple(dict(layer.named_parameters()))
    numerics.apply_precision(layer, numerics.Setting(policy, torch.device("cpu"), False, names))
    return layer


@pytest.mark.parametrize("mode", RECIPES)
@pytest.mark.parametrize("name", LAYERS)
def test_a_pytorch_layer_is_covered_in_all_three_products_or_left_in_bf16(name, mode):
    torch.manual_seed(0)
    make, count = LAYERS[name]
    layer, x, run = make(), torch.randn(5, 16, 16, requires_grad=True), quantised.Pass("")

    def products(model):
        with quantised.during(run):
            y = model(x).float()
        gradient = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
        weight = max(model.parameters(), key=torch.numel)
        return [
            each.detach().numpy() for each in (y, *torch.autograd.grad(y, (x, weight), gradient))
        ]

    errors = list(map(error, products(in_mode(layer, mode)), products(in_mode(layer, "bf16"))))
    assert len(run.weights) == count
    if not count:
        assert errors == [0, 0, 0]
        return
    low, high = RECIPES[mode].band
    assert low / 2 < min(errors) <= max(errors) < 2.5 * high


def test_pytorch_has_second_derivatives_and_per_example_gradients():
    torch.manual_seed(0)
    layer, x = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)), torch.randn(8, 16)

    def derivatives(model):
        weight = model[0].weight
        (gradient,) = torch.autograd.grad(model(x).square().sum(), weight, create_graph=True)

        def loss(weight, row):
            return torch.func.functional_call(model, {"0.weight": weight}, row).square().sum()

        each = torch.vmap(torch.func.grad(loss), (None, 0))(weight.detach(), x)
        return torch.autograd.grad(gradient.sum(), weight)[0].numpy(), each.detach().numpy()

    for distance in map(error, derivatives(in_mode(layer, "fp8")), derivatives(layer)):
        assert 0.02 < distance < 0.15


def language_model(framework, mode, **execution):
    workload = models.build(framework, precision=mode, **execution)
    model = workload.with_weights(models.reference_weights(models.SMALL, 7))
    return workload, model, workload.to_device(models.batch(models.SMALL, 4, 8))


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_the_record_lists_the_layers_and_evals_stay_in_the_reference_precision(framework):
    workload, model, batch = language_model(framework, "nvfp4")
    found = precision_check.audit_model(workload) | precision_check.measure(workload)
    assert (found["realisation"], found["in_band"]) == ("emulated_nvfp4", True)
    assert [each["operands"] for each in found["operators"]][:2] == ["nvfp4", "bf16"]
    covered, (table, *_) = found["layers"]["covered"], found["layers"]["uncovered"]
    assert len(covered) == (12 if framework == "jax" else 8)
    assert table.startswith("embed")
    flops = found["share_in_mode"] * found["flops_per_example"]
    assert flops == pytest.approx(6 * 24 * 2 * 32 * (4 * 32 + 3 * 64))
    exact = models.build(framework, precision="fp32")
    with workload.evaluating():
        ours, theirs = (each.eval_outputs(model, batch) for each in (workload, exact))
    assert all(np.array_equal(ours[key], theirs[key]) for key in theirs)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["nvfp4", "fp16"])
@pytest.mark.usefixtures("quick_compiles")
def test_the_frameworks_lose_the_same_shares_and_counting_changes_nothing(mode):
    found = {}
    for framework in FRAMEWORKS:
        workload, model, batch = language_model(framework, mode, attention="reference")
        before = flat_gradients(workload, model, batch) if framework == "pytorch" else None
        generator = torch.get_rng_state()
        if workload.loss_scale:
            workload.loss_scale.value = 2.0**-8
        found[framework] = workload.format_losses(model, batch)
        assert workload.format_losses(model, batch) == found[framework]
        assert torch.equal(torch.get_rng_state(), generator)
        if framework == "pytorch":
            kept = np.concatenate([p.grad.numpy().ravel() for p in model[0].parameters()])
            np.testing.assert_array_equal(kept, before)
    ours, theirs = found["pytorch"], found["jax"]
    assert (len(ours), len(theirs)) == ((9, 13) if mode == "fp16" else (8, 12))
    shares = ours["layers.0.mlp.fc1.weight"]
    assert shares == pytest.approx(theirs["blocks_0/Mlp_0/Dense_0/kernel"], rel=0.1, abs=2e-4)
    assert shares["underflow"] > 0.02
    assert (shares["clipped"] > 0) == (mode == "nvfp4")


@pytest.mark.parametrize("mode", precision.EVAL_MODES)
def test_a_mode_with_fp32s_range_loses_nothing_and_runs_no_pass(mode):
    assert models.build("pytorch", precision=mode).format_losses(None, None) == {}


def test_pytorch_rounds_by_the_call_and_recomputing_changes_nothing():
    def gradients(label, **execution):
        workload, model, batch = language_model("pytorch", "nvfp4", **execution)
        workload.begin_call(label)
        return [flat_gradients(workload, model, batch) for _ in range(2)]

    first, second = gradients("seed 1")
    np.testing.assert_array_equal(gradients("seed 1", remat=True), [first, second])
    assert min(error(second, first), error(gradients("seed 2")[0], first)) > 0.05


@pytest.mark.slow
@pytest.mark.parametrize("name", families.groups()["laptop"])
def test_a_twin_has_the_same_layers_covered_in_both_frameworks(name):
    task = registry.find_task(name)
    ours, theirs = (registry.build(task, each, Execution("fp8")) for each in FRAMEWORKS)
    for workload in (ours, theirs):
        assert precision_check.audit_model(workload)["share_in_mode"] > 0
    leaves = theirs.model.parameters.leaves
    assert {name for path in theirs.covered for name in leaves[path].sources} == ours.covered


PYTORCH_OBJECTIVE = """
def pytorch_model():
    hidden = (nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh())
    return nn.Sequential(*hidden, nn.Linear(32, 3))

def pytorch_objective(model, batch):
    logits = model(batch["inputs"]).float()
    return nn.functional.cross_entropy(logits, batch["targets"], reduction="none")
"""
LINEN_SCAN = """
class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.tanh(nn.Dense(32)(x)), None

class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        stack = nn.scan(nn.remat(Block), {"params": 0}, split_rngs={"params": True}, length=2)
        x = stack(name="stack")(nn.Dense(32)(x), None)[0]
        x = nn.ConvTranspose(16, (2,), (2,), name="up")(x.reshape(len(x), 2, 16))
        x = nn.RNN(nn.SimpleCell(16))(x)
        return nn.Dense(3)(x[:, -1])

def jax_model():
    return Net()
"""
NNX = """
from flax import nnx

class Net(nnx.Module):
    def __init__(self, rngs):
        self.a, self.b = nnx.Linear(6, 32, rngs=rngs), nnx.Linear(32, 32, rngs=rngs)
        self.c = nnx.Linear(32, 3, rngs=rngs)

    def __call__(self, x):
        return self.c(jnp.tanh(self.b(jnp.tanh(self.a(x)))))

def jax_model(rngs):
    return Net(rngs)

def jax_trainable(path):
    return not path.startswith("b")
"""
EQUINOX_OBJECTIVE = """
import equinox as eqx
import optax

def jax_model(key):
    return eqx.nn.MLP(6, 3, 32, 2, jnp.tanh, key=key)

def jax_objective(model, batch, key):
    logits = jax.vmap(model)(batch["inputs"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
"""
LOSS = {"loss": None, "metric": "task.Metric('loss', higher_is_better=False)"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "source", "covered"),
    [
        ("pytorch", PYTORCH_OBJECTIVE, {"model.2.weight"}),
        ("jax", LINEN_SCAN, {"stack/Dense_0/kernel", "up/kernel"}),
        ("jax", NNX, {"b/kernel"}),
        ("jax", EQUINOX_OBJECTIVE, {"layers/1/weight"}),
    ],
    ids=["pytorch objective", "linen scan", "frozen in nnx", "equinox objective"],
)
@pytest.mark.usefixtures("quick_compiles")
def test_a_users_model_is_covered(tmp_path, framework, source, covered):
    path = own_workloads.write(tmp_path, framework, source, **LOSS if "objective" in source else {})
    found = {}
    for mode in ("fp32", "fp16", "nvfp4"):
        workload = own_workloads.build(path, framework, precision=mode)
        model, batch = workload.init_model_fn(KEY), workload.to_device(workload.sample(16))
        found[mode] = flat_gradients(workload, model, batch)
    assert set(precision_check.audit_model(workload)["layers"]["covered"]) == covered
    assert workload.format_losses(model, batch).keys() == covered
    assert 1e-4 < error(found["fp16"], found["fp32"]) < 5e-3
    assert 0.05 < error(found["nvfp4"], found["fp32"]) < 0.5
    workload.begin_call("another step")
    assert error(flat_gradients(workload, model, batch, KEY + 1), found["nvfp4"]) > 0.02


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_a_model_whose_only_fitting_layer_is_its_output_is_refused(tmp_path, framework):
    sources = {
        "pytorch": "pytorch_model = lambda: nn.Sequential(nn.Linear(6, 16), nn.Linear(16, 16))",
        "jax": "jax_model = lambda: nn.Sequential([nn.Dense(16), nn.Dense(16)])",
    }
    path = own_workloads.write(tmp_path, framework, sources[framework])
    with pytest.raises(UsageError, match="fp8 covers no layer"):
        precision_check.audit_model(own_workloads.build(path, framework, precision="fp8"))


def test_what_a_mode_cannot_do_is_refused():
    with pytest.raises(UsageError, match="can't compile"):
        models.build("pytorch", precision="fp8", torch_compile=True)
    with pytest.raises(UsageError, match="evals can't run in fp16"):
        models.build("pytorch", eval_precision="fp16")


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_stochastic_rounding_resumes_exactly(lab, framework):
    flags = {"precision": "nvfp4", "eval_every_steps": 2, "max_global_steps": 4}
    assert lab.run(framework, **flags, experiment_name="whole") == 0
    assert lab.run(framework, **flags | {"max_global_steps": 2}) == 0
    assert lab.run(framework, **flags, resume_last_run=True) == 0
    whole, resumed = (lab.trial(framework, name) for name in ("whole", "run"))
    assert trials.result(resumed)["preemption_count"] == 1
    assert trials.losses(resumed) == trials.losses(whole)
