"""JAX models that hold their own weights."""

import cluster_kit
import jax
import numpy as np
import own_workloads
import pytest
import resume_kit
import trials
from flax import traverse_util
from own_workloads import KEY

from timetrial.common.errors import UsageError
from timetrial.runners.trials.checks import precision_check
from timetrial.submissions import jax_statistics
from timetrial.workloads import spec

EVAL = spec.ForwardPassMode.EVAL
MODELS = {
    "nnx": """
from flax import nnx

class Net(nnx.Module):
    def __init__(self, rngs):
        self.a_head, self.first = nnx.Linear(8, 3, rngs=rngs), nnx.Linear(6, 8, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.9, rngs=rngs)
        self.drop = nnx.Dropout(DROPOUT, rngs=rngs)

    def __call__(self, x):
        return self.a_head(self.drop(nnx.tanh(self.norm(self.first(x)))))

def jax_model(rngs):
    return Net(rngs)
""",
    "equinox": """
import equinox as eqx

class Net(eqx.Module):
    a_head: eqx.nn.Linear
    first: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    drop: eqx.nn.Dropout

    def __init__(self, key):
        one, two = jax.random.split(key)
        self.a_head, self.first = eqx.nn.Linear(8, 3, key=one), eqx.nn.Linear(6, 8, key=two)
        self.norm = eqx.nn.BatchNorm(8, "examples", momentum=0.9, mode="batch")
        self.drop = eqx.nn.Dropout(DROPOUT)

    def __call__(self, x, state, key):
        x, state = self.norm(self.first(x), state)
        return self.a_head(self.drop(jnp.tanh(x), key=key)), state

def jax_model(key):
    return eqx.nn.make_with_state(Net)(key)
""",
}
OWN_KEY = {
    "nnx": "def jax_model(): return Net(nnx.Rngs(0))",
    "equinox": "def jax_model(): return Net(jax.random.PRNGKey(0))",
}
NOISY = {
    "nnx": """
def jax_objective(model, batch, key):
    return jnp.square(model(batch["inputs"]) - jax.random.normal(key, (3,))).mean(1)
""",
    "equinox": """
def jax_objective(model, batch, key, state):
    each = jax.vmap(model, (0, None, 0), (0, None), axis_name="examples")
    outputs, state = each(batch["inputs"], state, jax.random.split(key, len(batch["inputs"])))
    return jnp.square(outputs - jax.random.normal(key, (3,))).mean(1), state
""",
}
pytestmark = pytest.mark.usefixtures("quick_compiles")
each_library = pytest.mark.parametrize("library", MODELS)


def written(folder, library, extra="", **settings):
    return own_workloads.write(folder, "jax", MODELS[library] + extra, **settings)


def built(folder, library, extra="", **execution):
    workload = own_workloads.build(written(folder, library, extra), "jax", **execution)
    return workload, workload.init_model_fn(KEY), workload.to_device(workload.sample(8))


def leaf(tree, ending):
    (found,) = [
        x for k, x in traverse_util.flatten_dict(tree, sep="/").items() if k.endswith(ending)
    ]
    return np.asarray(found)


def weight(params, layer):
    return np.asarray(params[layer].get("kernel", params[layer].get("weight")))


@each_library
def test_it_computes_the_users_function_and_moves_its_statistics(tmp_path, library):
    workload, (params, state), batch = built(tmp_path, library)
    hidden = np.asarray(batch["inputs"]) @ weight(params, "first") + params["first"]["bias"]

    def expected(mean, variance):
        normed = (hidden - mean) / np.sqrt(variance + 1e-5)
        return np.tanh(normed) @ weight(params, "a_head") + params["a_head"]["bias"]

    trained, new = own_workloads.outputs(workload, (params, state), batch, dropout_rate=0.0)
    np.testing.assert_allclose(trained, expected(hidden.mean(0), hidden.var(0)), atol=1e-5)
    assert not np.allclose(leaf(new, "mean"), leaf(state, "mean"))
    scored, _ = own_workloads.outputs(workload, (params, new), batch, EVAL)
    np.testing.assert_allclose(scored, expected(leaf(new, "mean"), leaf(new, "var")), atol=1e-5)
    measured = jax_statistics.measure(workload, params, new, [batch], 0.0, KEY)
    np.testing.assert_allclose(leaf(measured, "var"), hidden.var(0), rtol=1e-3)


@each_library
def test_plug_ins_can_tell_its_parameters_apart(tmp_path, library):
    workload, _, _ = built(tmp_path, library)
    assert [name for name in workload.param_shapes if workload.is_output_params(name)] == ["a_head"]
    assert workload.model_params_types["norm"]["bias"] == spec.ParameterType.BATCH_NORM_BIAS
    assert workload.model.has_dropout and workload.model.has_batch_statistics


@each_library
def test_dropout_follows_the_key_and_a_traced_rate(tmp_path, library):
    workload, model, batch = built(tmp_path, library)

    @jax.jit
    def outputs(rng, rate):
        return own_workloads.outputs(workload, model, batch, rng=rng, dropout_rate=rate)[0]

    np.testing.assert_array_equal(outputs(KEY, 0.0), outputs(KEY + 1, 0.0))
    assert not np.allclose(outputs(KEY, 0.5), outputs(KEY + 1, 0.5))
    own = [own_workloads.outputs(workload, model, batch, rng=KEY + n)[0] for n in (0, 0, 1)]
    assert np.array_equal(own[0], own[1]) and not np.allclose(own[0], own[2])


@each_library
@pytest.mark.parametrize("has_own_key", [False, True])
def test_each_seed_has_its_own_weights(tmp_path, library, has_own_key):
    workload, (params, _), _ = built(tmp_path, library, OWN_KEY[library] * has_own_key)
    same, other = (workload.init_model_fn(KEY + n)[0] for n in (0, 1))
    np.testing.assert_array_equal(weight(same, "first"), weight(params, "first"))
    assert (weight(other, "first") != weight(params, "first")).all()
    assert workload.model.warning is None


def test_a_key_from_elsewhere_gets_a_warning(tmp_path):
    extra = "FIXED = jax.random.key(0)\ndef jax_model(): return Net(FIXED)"
    assert "all seeds give the same weights" in built(tmp_path, "equinox", extra)[0].model.warning


@each_library
def test_bf16_covers_it(tmp_path, library):
    workload = own_workloads.build(written(tmp_path, library), "jax", precision="bf16")
    assert precision_check.audit_model(workload)["share_in_mode"] == 1


def test_an_equinox_kernel_has_its_outputs_last(tmp_path):
    extra = """
def jax_model(key):
    layers = (lambda x: x.reshape(2, 3)), eqx.nn.Conv1d(2, 3, 3, key=key), jnp.ravel
    return eqx.nn.Sequential([eqx.nn.Lambda(layers[0]), layers[1], eqx.nn.Lambda(layers[2])])
"""
    workload, (params, state), batch = built(tmp_path, "equinox", extra)
    kernel, bias = leaf(params, "weight"), leaf(params, "bias")
    expected = np.einsum("biw,wio->bo", batch["inputs"].reshape(8, 2, 3), kernel) + bias
    assert (kernel.shape, bias.shape) == ((3, 2, 3), (3,))
    np.testing.assert_allclose(
        own_workloads.outputs(workload, (params, state), batch)[0], expected, atol=1e-6
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("self.drop(x, deterministic=False)", "draws random numbers in eval mode"),
        ("(self.sow(nnx.Intermediate, 'aux_loss', x.mean()), x)[1]", "looks like an extra loss"),
    ],
)
def test_mistakes_are_refused(tmp_path, change, message):
    extra = f"Net.__call__ = lambda self, x: self.a_head((lambda x: {change})(self.first(x)))"
    with pytest.raises(UsageError, match=message):
        built(tmp_path, "nnx", extra)


@pytest.mark.slow
@each_library
@pytest.mark.parametrize(("plugin", "has_objective"), [("muon", False), ("template", True)])
def test_it_resumes_exactly(lab, library, plugin, has_objective):
    loss = {"metric": "task.Metric('loss', False)", "loss": None} if has_objective else {}
    path = written(lab.path, library, NOISY[library] * has_objective, **loss)
    flags = {"workload": path, "submission_path": plugin, "precision": "bf16"}
    resume_kit.assert_resumes_exactly(lab, "jax", from_steps=(5,), **flags)
    assert trials.result(lab.trial("jax"))["non_standard"] == ["tiny is a custom workload"]


@pytest.mark.slow
@each_library
def test_two_hosts_match_one(lab, library):
    flags = {"workload": written(lab.path, library), "submission_path": "template"}
    assert lab.run("jax", experiment_name="one", **flags) == 0
    finished = cluster_kit.jax_hosts(lab.flags("jax", **flags))
    assert [each.returncode for each in finished] == [0, 0], finished[0].stdout
    alone = trials.losses(lab.trial("jax", "one"))
    assert trials.losses(lab.trial("jax")) == pytest.approx(alone, rel=1e-4)
