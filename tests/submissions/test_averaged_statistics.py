"""An average of the weights is evaluated with that average's batch statistics."""

import jax
import numpy as np
import own_workloads
import pytest
import resume_kit
import torch
import trials
from own_workloads import KEY

from timetrial.runners.plugins import loading, plugin_source
from timetrial.runners.plugins.algorithm import as_namedtuple

# The second norm is hand-written and slow, and its statistics change what training computes.
MODELS = {
    "pytorch": """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(6, 4, bias=False), nn.Linear(4, 3)
        self.norm, self.drop = nn.BatchNorm1d(4, momentum=None), nn.Dropout()
        self.register_buffer("moving_mean", torch.zeros(4))
        self.register_buffer("input_mean", torch.ones(6))

    def forward(self, x):
        h = self.first(x.sub_(self.input_mean))
        if self.training:
            self.moving_mean.lerp_(h.detach().mean(0), 0.001)
        return self.head(self.drop(self.norm(h) - self.moving_mean))

pytorch_model = Net
""",
    "jax": """
class Net(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x, train):
        h = nn.Dense(4, name="first")(x - 1)
        mean = self.variable("batch_stats", "moving_mean", jnp.zeros, 4)
        if train:
            mean.value = 0.999 * mean.value + 0.001 * h.mean(0)
        h = nn.BatchNorm(not train, name="norm")(h) - mean.value
        return nn.Dense(3)(nn.Dropout(0.5, deterministic=not train)(h))
""",
}


def trained(workload, framework, evals, name="schedule_free_adamw", **point):
    """After six steps of 64 examples, and `prepare_for_eval` after those that are listed."""
    plugin = loading.load(plugin_source.locate(name, framework)).module
    point = as_namedtuple({"learning_rate": 0.3, "warmup_factor": 0.0} | point)
    params, state = workload.init_model_fn(KEY)
    held = (plugin.init_optimizer_state(workload, params, state, point, KEY), params, state)

    def call(function, label, **arguments):
        workload.begin_call(label)
        names = ("optimizer_state", "current_param_container", "model_state")
        arguments |= dict(zip(names, held, strict=True))
        return function(workload=workload, hyperparameters=point, rng=KEY, **arguments)

    for step, x in enumerate(inputs()):
        batch = workload.to_device({"inputs": x, "targets": x[:, :3].argmax(1)})
        held = call(plugin.update_params, f"step {step}", batch=batch, global_step=step)
        held = call(plugin.prepare_for_eval, f"eval {step}") if step in evals else held
    return held[1:]


def inputs():
    return np.random.default_rng(0).normal(size=(6, 64, 6)).astype(np.float32)


@pytest.mark.parametrize(
    ("size", "plugin"), [(None, {}), (16, {}), (None, {"name": "adamw", "ema_decay": 0.7})]
)
@pytest.mark.parametrize("framework", trials.SLOW_IN_JAX)
@pytest.mark.usefixtures("quick_compiles")
def test_they_are_the_averages_on_the_last_batches(tmp_path, framework, size, plugin):
    path = own_workloads.write(tmp_path, framework, MODELS[framework])
    workload = own_workloads.build(path, framework, micro_batch_size=size)
    params, state = trained(workload, framework, evals=[1, 5], **plugin)
    x = inputs()[-4:].reshape(-1, size or 64, 6) - 1
    if framework == "jax":
        first, statistics = params["first"], state["batch_stats"]
        hidden = np.asarray(x @ first["kernel"] + first["bias"])
        found = (statistics["norm"]["mean"], statistics["norm"]["var"], statistics["moving_mean"])
    else:
        hidden = params.first(torch.tensor(x)).detach().numpy()
        found = (params.norm.running_mean, params.norm.running_var, params.moving_mean)
        assert params.input_mean.tolist() == [1] * 6
    mean, variance = hidden.mean((0, 1)), hidden.var(1, ddof=framework == "pytorch").mean(0)
    np.testing.assert_allclose(np.stack(found), [mean, variance, mean], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("framework", trials.SLOW_IN_JAX)
@pytest.mark.usefixtures("quick_compiles")
def test_measuring_them_leaves_training_as_it_is(tmp_path, framework):
    path = own_workloads.write(tmp_path, framework, MODELS[framework])
    workload = own_workloads.build(path, framework)
    never, often = (trained(workload, framework, evals) for evals in ([], range(5)))
    if framework == "pytorch":
        never, often = (dict(model.state_dict()) for model, _ in (never, often))
    # PyTorch's way from y to x and back rounds the weights.
    close = {"atol": 1e-4 * (framework == "pytorch"), "rtol": 0}
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, **close), never, often)


@pytest.mark.parametrize("framework", trials.SLOW_IN_JAX)
def test_it_resumes_exactly_unmarked_and_draws_no_more(lab, framework):
    flags = {"workload": own_workloads.write(lab.path, framework)}
    flags["submission_path"] = "schedule_free_adamw"
    resume_kit.assert_resumes_exactly(lab, framework, [5], **flags)
    result = trials.result(lab.trial(framework))
    assert (result["tokens"], result["non_standard"]) == (80, ["tiny is a custom workload"])
