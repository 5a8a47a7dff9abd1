"""Weights that are complex, have sparse gradients, or are skipped at random."""

import cluster_kit
import jax
import numpy as np
import own_workloads
import plugin_kit
import pytest
import resume_kit
import torch
import trials
from own_workloads import KEY
from trials import FRAMEWORKS

from timetrial.common.errors import UsageError
from timetrial.runners.trials.checks import precision_check
from timetrial.submissions import pytorch_gradients

BASELINES = ["adamw", "nadamw", "muon", "schedule_free_adamw"]
COMPLEX = {
    "pytorch": """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.lift, self.head = nn.Linear(6, 6), nn.Linear(2 * {modes} - 2, 3)
        self.mix = nn.Parameter(torch.randn(4, {modes}, dtype=torch.{dtype}) / 2)

    def forward(self, x):
        return self.head(torch.fft.irfft(torch.fft.rfft(self.lift(x)) @ self.mix))

pytorch_model = Net
""",
    "jax": """
class Net(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x):
        mix = self.param("mix", nn.initializers.normal(0.5), (4, {modes}), jnp.{dtype})
        return nn.Dense(3)(jnp.fft.irfft(jnp.fft.rfft(nn.Dense(6)(x)) @ mix))
""",
}
SPARSE = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag, self.table = nn.EmbeddingBag(12, 3, sparse={0}), nn.Parameter(torch.zeros(12, 3))

    def forward(self, x):
        ids = (x > 0) + 2 * torch.arange(6)
        return self.bag(ids) + nn.functional.embedding(ids, self.table, sparse={0}).sum(1)

pytorch_model = Net
"""
OWN_OPTIMIZER = """
def init_optimizer_state(workload, model, *unused):
    return {{"optimizer": torch.optim.{}(model.parameters(), 0.03)}}
"""


def with_complex(folder, framework, modes=3, dtype="complex64"):
    source = COMPLEX[framework].format(modes=modes, dtype=dtype)
    return own_workloads.write(folder, framework, source)


@pytest.mark.parametrize(
    ("framework", "baseline"),
    [
        ("pytorch", "adamw"),
        *(pytest.param("pytorch", name, marks=pytest.mark.slow) for name in BASELINES[1:]),
        pytest.param("jax", "muon", marks=pytest.mark.slow),
    ],
)
def test_complex_weights_train_and_resume_exactly(lab, framework, baseline):
    flags = {"workload": with_complex(lab.path, framework), "submission_path": baseline}
    resume_kit.assert_resumes_exactly(lab, framework, [5], precision="bf16", **flags)
    trial = lab.trial(framework)
    assert trials.losses(trial)[10] < trials.losses(trial)[1]
    assert trials.result(trial)["non_standard"] == ["tiny is a custom workload"]


@pytest.mark.parametrize("framework", ["pytorch", pytest.param("jax", marks=pytest.mark.slow)])
def test_a_plain_gradient_of_complex_weights_points_uphill_in_both_parts(tmp_path, framework):
    """JAX's gradient of a complex array is the conjugate, which a plug-in wouldn't expect."""
    workload = own_workloads.build(with_complex(tmp_path, framework), framework)
    (params, _), batch = workload.init_model_fn(KEY), workload.to_device(workload.sample(8))

    def loss(params):
        outputs, _ = own_workloads.outputs(workload, (params, None), batch)
        return workload.loss_fn(batch["targets"], outputs)["summed"]

    imaginary = np.repeat(np.float32([0, 1e-2]), 12)
    if framework == "jax":
        before, gradients = jax.jit(jax.value_and_grad(loss))(params)
        step = imaginary * np.asarray(gradients["mix"])
        after = loss(params | {"mix": params["mix"] + step})
    else:
        mix, before = params.parametrizations.mix.original, loss(params)
        step = imaginary * torch.autograd.grad(before, mix)[0].numpy()
        mix.data += torch.tensor(step)
        after = loss(params)
    assert (after - before).item() == pytest.approx(100 * (step**2).sum(), rel=0.1)
    assert step.any()


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_audit_counts_complex_products_and_names_them(tmp_path, capsys, framework):
    path = with_complex(tmp_path, framework, modes=20)
    found = precision_check.audit_model(own_workloads.build(path, framework, precision="bf16"))
    real, in_complex = 2 * 6 * 6 + 3 * 38 * 3, 4 * 3 * 4 * 20
    assert found["share_in_mode"] == pytest.approx(real / (real + in_complex))
    assert "Complex numbers have no bf16 product" in capsys.readouterr().err


def test_double_precision_is_the_reason_to_refuse_complex128(tmp_path):
    with pytest.raises(UsageError, match=r"mix is complex128\. Make it complex64"):
        own_workloads.build(with_complex(tmp_path, "pytorch", dtype="complex128"), "pytorch")


@pytest.mark.slow
def test_a_later_copy_of_a_complex_model_resumes(lab):
    source = """
        import copy
        def prepare_for_eval(optimizer_state, current_param_container, **unused):
            optimizer_state["copy"] = copy.deepcopy(current_param_container)
            return optimizer_state, current_param_container, None
    """
    plugin, path = plugin_kit.write(lab.path, "pytorch", source), with_complex(lab.path, "pytorch")
    resume_kit.assert_resumes_exactly(lab, "pytorch", [5], workload=path, submission_path=plugin)


def test_sparse_gradients_are_the_dense_ones(tmp_path):
    def gradients(is_sparse):
        path = own_workloads.write(tmp_path, "pytorch", SPARSE.format(is_sparse))
        workload = own_workloads.build(path, "pytorch", micro_batch_size=4)
        batch = workload.to_device(workload.sample(8))
        return pytorch_gradients.gradients(workload, *workload.init_model_fn(KEY), batch, KEY)[1]

    torch.testing.assert_close(gradients(True), gradients(False))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*BASELINES, "AdamW", "SparseAdam"])
def test_sparse_embeddings_train(lab, name):
    if name not in BASELINES:
        name = plugin_kit.write(lab.path, "pytorch", OWN_OPTIMIZER.format(name))
    path = own_workloads.write(lab.path, "pytorch", SPARSE.format(True))
    assert lab.run("pytorch", workload=path, submission_path=name) == 0
    assert trials.losses(lab.trial("pytorch"))[10] < trials.losses(lab.trial("pytorch"))[1]


# No trial pass skips a layer, and later each rank skips its own.
SKIPPING = """
from torch.utils.checkpoint import checkpoint

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("passes", torch.zeros(()))
        self.blocks = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
        self.norm, self.head = nn.BatchNorm1d(6), nn.Linear(6, 3)
        self.table = nn.Parameter(torch.zeros(2, 6))

    def forward(self, x):
        self.passes += self.training
        x = x + nn.functional.embedding((x[:, 0] > 0).long(), self.table, sparse=True)
        for block in self.blocks:
            if not self.training or self.passes < 2 or torch.rand(()) > 0.5:
                x = x + checkpoint(block, x, use_reentrant=True).tanh()
        return self.head(self.norm(x))

pytorch_model = Net
"""


@pytest.mark.slow
def test_two_ranks_that_skip_other_layers_stay_together_and_resume(lab):
    common = {"workload": own_workloads.write(lab.path, "pytorch", SKIPPING), "precision": "bf16"}
    averaged = lab.flags(
        "pytorch", submission_path="schedule_free_adamw", micro_batch_size=2, **common
    )
    own = plugin_kit.write(lab.path, "pytorch")
    plain = lab.flags("pytorch", submission_path=own, experiment_name="own", **common)
    cut = [*averaged, "--experiment_name=cut"]
    (done,) = cluster_kit.torchrun(
        averaged, plain, [*cut, "--max_global_steps=5"], [*cut, "--resume_last_run"]
    )
    assert done.returncode == 0, done.stdout
    assert "Resuming at step 5," in done.stdout
    endings = {
        name: resume_kit.ending(lab.trial("pytorch", name)) for name in ("run", "own", "cut")
    }
    assert endings["cut"] == endings["run"]
    for _, (first, second), _ in endings.values():
        assert first == second
    own_losses = trials.losses(lab.trial("pytorch", "own"))
    assert own_losses[10] < own_losses[1]
