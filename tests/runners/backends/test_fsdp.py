"""PyTorch's --sharding=fsdp on two real CPU ranks. One launch serves all the tests."""

import json
import shutil

import cluster_kit
import numpy as np
import own_workloads
import pytest
import resume_kit
import trials

from timetrial.benchmarks.infer import trained

pytestmark = pytest.mark.slow

# Odd sizes leave the second rank fewer rows, and three layers fewer of Muon's matrices.
MODEL = {"vocab_size": 257, "mlp_width": 33, "layers": 3}
THREE_LINES = """
import torch
from timetrial.submissions.pytorch_recipe import from_optimizer

class Trusting(torch.optim.SGD):
    '''Each layer's step has a length in proportion to the layer's, which no shard knows alone.'''

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.grad.mul_(p.norm().item() / p.grad.norm().item())
        super().step()

get_batch_size, init_optimizer_state, data_selection, update_params, prepare_for_eval = (
    from_optimizer(Trusting, momentum=0.9)
)
"""
MIXES_TENSORS = THREE_LINES.replace("p.norm().item()", "torch.ones(p.shape)")
# An in-place edit of a block's output, a scalar, and a layer that only one rank's rows may reach.
USERS_MODEL = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 5), nn.ReLU(inplace=True), nn.Flatten(),
                                  nn.BatchNorm1d(10), nn.Dropout(DROPOUT), nn.Linear(10, 3))
        self.scale, self.seldom = nn.Parameter(torch.ones(())), nn.Linear(6, 3)

    def forward(self, x):
        y, rare = self.body(x.view(-1, 2, 3)) * self.scale, x[:, :1] > 1
        return y + self.seldom(x) * rare if rare.any() else y

def pytorch_model():
    return Net()
"""
RESUMED = ("adamw", "muon", "schedule_free_adamw")
RUNS = (*RESUMED, "nadamw", "three_lines")
#: Each is compared with DDP on the same two ranks, whose rounding is the same.
LIKE_DDP = {
    "user": {},
    "fp8": {"precision": "fp8"},
    "fp16": {"precision": "fp16"},
    "narrow": {"state_precision": "bf16", "weight_precision": "bf16_stochastic"},
}


def settings(lab, run):
    tuned = {"tuning_ruleset": "external", "hparams": "grad_clip=0.5,ema_decay=0.9"}
    return {
        "workload": lab.path / "tiny.toml",
        "submission_path": run,
        "resume_last_run": True,
        "sharding": "fsdp",
    } | {
        "adamw": tuned | {"micro_batch_size": 3, "remat": True},
        "three_lines": {"submission_path": lab.path / "three_lines.py"},
        "mixes": {"submission_path": lab.path / "mixes.py"},
        "user": {"submission_path": "schedule_free_adamw", "workload": lab.path / "user.py"},
    }.get(run, {"submission_path": "adamw"} | LIKE_DDP[run] if run in LIKE_DDP else {})


def flags(lab, run, name, **changes):
    return lab.flags("pytorch", experiment_name=f"{name}/{run}", **settings(lab, run) | changes)


def alone(lab, run, name, **changes):
    assert lab.run("pytorch", experiment_name=f"{name}/{run}", **settings(lab, run) | changes) == 0
    return folder(lab, run, name)


def folder(lab, run, name):
    return lab.trial("pytorch", f"{name}/{run}", workload="user" if run == "user" else "tiny")


def weights(trial):
    """As `timetrial infer` reads them."""
    return trained.read_weights(trained.find(str(trial), None))


def measured(trial):
    layers = json.loads((trial / "diagnostics.json").read_text())["measurements"][0]["layers"]
    return {(name, key): x for name in layers for key, x in layers[name].items() if x is not None}


def assert_trained_alike(trial, reference):
    assert trials.losses(trial) == pytest.approx(trials.losses(reference), rel=1e-5)
    assert len(set(trials.losses(trial).values())) == 3


@pytest.fixture(scope="module")
def ran(tmp_path_factory, sotu_data):
    lab = trials.Lab(tmp_path_factory.mktemp("fsdp"), sotu_data)
    lab.workload(model=MODEL)
    own_workloads.write(lab.path, "pytorch", USERS_MODEL, name="user")
    (lab.path / "three_lines.py").write_text(THREE_LINES)
    (lab.path / "mixes.py").write_text(MIXES_TENSORS)
    for run in RUNS:
        alone(lab, run, "one", sharding="data")
    for run in ("adamw", "muon"):
        alone(lab, run, "grown", max_global_steps=5)
    (launcher,) = cluster_kit.torchrun(
        *(flags(lab, run, "two") for run in (*RUNS, *LIKE_DDP)),
        *(flags(lab, run, "ddp", sharding="data") for run in LIKE_DDP),
        *(flags(lab, run, "resumed", max_global_steps=n) for run in RESUMED for n in (5, 10)),
        *(flags(lab, run, "grown") for run in ("adamw", "muon")),
        flags(lab, "mixes", "two"),
    )
    assert folder(lab, "mixes", "two").exists(), launcher.stdout
    lab.printed = launcher.stdout
    return lab


@pytest.mark.parametrize("run", RUNS)
def test_two_ranks_train_as_one_does_and_each_holds_half_of_the_state(ran, run):
    two, one = folder(ran, run, "two"), folder(ran, run, "one")
    assert_trained_alike(two, one)
    found, expected = trials.result(two), trials.result(one)
    assert found["non_standard"] == expected["non_standard"]
    assert 0.5 <= found["optimizer_state_bytes"] / expected["optimizer_state_bytes"] < 0.53
    assert 0 < found["optimizer_share"] < 1


def test_the_shards_make_the_whole_model_and_the_diagnostics_measure_that(ran):
    two, one = folder(ran, "adamw", "two"), folder(ran, "adamw", "one")
    found, expected = weights(two), weights(one)
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-5)
    assert measured(two) == pytest.approx(measured(one), rel=1e-3)
    assert measured(two)["embed_tokens.weight", "gradient_rms"] > 0


@pytest.mark.parametrize("run", LIKE_DDP)
def test_a_users_model_and_the_narrow_formats_train_as_under_ddp(ran, run):
    pair = folder(ran, run, "two"), folder(ran, run, "ddp")
    assert_trained_alike(*pair)
    assert measured(pair[0]) == pytest.approx(measured(pair[1]), rel=1e-3)
    sharded, whole = (trials.result(trial)["optimizer_state_bytes"] for trial in pair)
    assert sharded < 0.8 * whole


@pytest.mark.parametrize("run", RESUMED)
def test_a_resume_is_exact(ran, run):
    resumed = folder(ran, run, "resumed")
    assert resume_kit.ending(resumed) == resume_kit.ending(folder(ran, run, "two"))
    assert trials.result(resumed)["preemption_count"] == 1
    assert (
        trials.result(resumed)["non_standard"]
        == trials.result(folder(ran, run, "two"))["non_standard"]
    )


@pytest.mark.parametrize("run", RESUMED)
def test_two_ranks_shards_resume_on_one(ran, run):
    shutil.copytree(ran.path / "two" / run, ran.path / "shrunk" / run)
    resume_kit.rewind(folder(ran, run, "shrunk"), 5)
    assert_trained_alike(alone(ran, run, "shrunk"), folder(ran, run, "one"))
    assert (
        "from 2 devices to 1 device"
        in trials.result(folder(ran, run, "shrunk"))["non_standard"][-1]
    )


@pytest.mark.parametrize("run", ["adamw", "muon"])
def test_one_ranks_state_is_split_for_two(ran, run):
    grown, two = folder(ran, run, "grown"), folder(ran, run, "two")
    assert_trained_alike(grown, folder(ran, run, "one"))
    sizes = [trials.result(trial)["optimizer_state_bytes"] for trial in (grown, two)]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.01)


def test_an_optimizer_that_cant_take_shards_gets_a_message(ran):
    assert "error: the plug-in can't work on sharded parameters" in ran.printed
    assert not resume_kit.steps(folder(ran, "mixes", "two"))
