"""Each kind of state that JAX plug-ins hold resumes bit for bit.

Every run compiles, so the kinds share two plug-ins, whose gradients cost nothing.
"""

import plugin_kit
import pytest
import resume_kit
import trials

ARRAYS = """
import collections, functools, random
import flax
import numpy as np

@flax.struct.dataclass
class Moments:
    bf16: object
    decay: float = flax.struct.field(pytree_node=False)

def init_optimizer_state(workload, model_params, model_state, hyperparameters, rng):
    Local = collections.namedtuple("Local", "moments weak key masked frozen")
    zeros = jax.tree.map(lambda p: jnp.zeros(p.shape, jnp.bfloat16), model_params)
    device = Local(Moments(zeros, 0.9), jnp.full((2,), 0.3), jax.random.key(3), optax.MaskedNode(),
                   flax.core.freeze({"count": jnp.int32(0)}))
    host = {"table": np.zeros(3000), "scalar": np.float32(1), "half": np.ones(2, jnp.bfloat16)}
    return {"device": device, "host": host, "sharding": shardings()[0], "backup": None}, None

@functools.partial(jax.jit, donate_argnums=(0, 1))
def advance(state, params, inputs, rate):
    seen.append("traced")
    key, noise = jax.random.split(state.key)
    # The product is rounded to bf16 only while `weak` is weakly typed.
    push = (state.weak * jnp.bfloat16(0.7)).sum() * jax.random.normal(noise) + inputs.mean() / 99
    decay = state.moments.decay
    moments = jax.tree.map(lambda m, p: decay * m + (p * push).astype(m.dtype), state.moments.bf16,
                           params)
    count = state.frozen["count"] + 1
    params = jax.tree.map(lambda p, m: p - rate * m.astype(p.dtype) / count, params, moments)
    return state._replace(moments=Moments(moments, decay), weak=state.weak * 1.01, key=key,
                          frozen=flax.core.freeze({"count": count})), params

def step(workload, optimizer_state, params, batch, rng):
    state, host = optimizer_state[0], optimizer_state[0]["host"]
    if state["backup"] is not None:
        params, state["backup"] = state["backup"], None
    host["table"] += np.random.normal() + random.random()
    host["scalar"] *= np.float32(0.9)
    host["half"] *= jnp.bfloat16(0.99)
    state["donated"] = params
    rate = 0.01 * float(host["table"][-1] + host["scalar"] + host["half"][0])
    state["device"], params = advance(state["device"], params, batch["inputs"], rate)
    return (state, None), params

def prepare_for_eval(current_param_container, optimizer_state, **unused):
    assert optimizer_state[0]["backup"] is None, "called twice"
    optimizer_state[0]["backup"] = current_param_container
    return optimizer_state, jax.tree.map(lambda p: p / 2, current_param_container), None
"""
RESTARTS = """
def init_optimizer_state(workload, model_params, model_state, hyperparameters, rng):
    optimizer = optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.9)
    return optimizer.init(model_params["out_ln"]), optimizer.update

def update_params(current_param_container, optimizer_state, global_step, batch, **unused):
    (state, update), params = optimizer_state, current_param_container
    if global_step % 4 == 3:
        optimizer = optax.sgd(optax.linear_schedule(1 / global_step, 0.0, 9), momentum=0.5)
        state, update = optimizer.init(params["out_ln"]), optimizer.update
    change, state = update({"scale": params["out_ln"]["scale"] * batch["inputs"][0] / 99}, state)
    return (state, update), params | {"out_ln": optax.apply_updates(params["out_ln"], change)}, None
"""


@pytest.mark.slow
def test_every_kind_of_leaf_and_a_tree_that_changes_resume_bit_for_bit(lab):
    plugin = plugin_kit.write(lab.path, "jax", ARRAYS)
    resume_kit.assert_resumes_exactly(lab, "jax", from_steps=[5], submission_path=plugin)
    # Restored arrays are placed as a step leaves them, or the step would be traced again.
    assert plugin_kit.seen == ["traced"] * 2


@pytest.mark.slow
def test_an_optimizer_made_on_the_way_resumes_with_its_own_settings(lab):
    plugin = plugin_kit.write(lab.path, "jax", RESTARTS)
    resume_kit.assert_resumes_exactly(lab, "jax", from_steps=[5], submission_path=plugin)


@pytest.mark.slow
@pytest.mark.parametrize(
    "baseline",
    [
        pytest.param("adamw", marks=pytest.mark.fully_optimized),
        "nadamw",
        "muon",
        "schedule_free_adamw",
    ],
)
def test_each_baseline_resumes_bit_for_bit(lab, baseline):
    resume_kit.assert_resumes_exactly(lab, "jax", from_steps=[5], submission_path=baseline)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_a_gpu_resumes_bit_for_bit_with_deterministic_kernels(lab, precision):
    """In child processes, since XLA reads its flags once."""
    flags = lab.flags("jax", precision=precision, deterministic=True, resume_last_run=True)
    assert trials.timetrial("run", *flags).returncode == 0
    unbroken = resume_kit.ending(lab.trial("jax"))
    resume_kit.rewind(lab.trial("jax"), 5)
    assert "Resuming at step 5" in trials.timetrial("run", *flags).stdout
    assert resume_kit.ending(lab.trial("jax")) == unbroken
