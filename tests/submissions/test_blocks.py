"""SOAP's and Shampoo's blocks in narrow formats, and on several devices."""

import collections
import re
import shutil
import sys

import cluster_kit
import jax
import models
import own_workloads
import pytest
import resume_kit
import torch
import trials

from timetrial.benchmarks.plan import sizer_jax
from timetrial.common import trees
from timetrial.runners.plugins import loading, plugin_source
from timetrial.runners.plugins.algorithm import as_namedtuple
from timetrial.submissions import blocks, jax_formats, pytorch_formats
from timetrial.submissions.baseline_settings import SoapSettings
from timetrial.workloads import pytorch_devices
from timetrial.workloads.pytorch import internals

BOTH = ["soap", "shampoo"]


def started(name, framework):
    """The parameters, and the state of an optimizer that decomposes at each step."""
    workload, point = models.build(framework), as_namedtuple({"precondition_frequency": 1})
    params = workload.init_model_fn(models.KEY)[0]
    plugin = loading.load(plugin_source.locate(name, framework)).module
    for p in params.parameters() if framework == "pytorch" else ():
        p.grad = p.detach().clone()
    return params, plugin.init_optimizer_state(workload, params, None, point, None)


class Calls(internals.DispatchMode):
    """The matmul setting of each product, and the number of decomposed matrices by their side."""

    def __init__(self):
        super().__init__()
        self.settings, self.decomposed = set(), collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "mm" in (name := func.overloadpacket.__name__):
            self.settings.add(torch.get_float32_matmul_precision())
        if name in ("_linalg_eigh", "linalg_qr"):
            self.decomposed[args[0].shape[1]] += len(args[0])
        return func(*args, **kwargs or {})


def test_a_huge_table_that_passes_for_a_matrix_has_one_small_factor():
    (tiling,) = blocks.tilings((4_194_304, 128), SoapSettings())
    assert (tiling.block_count, tiling.factor_shapes) == (1, {2: (128, 128)})


@pytest.mark.parametrize("name", BOTH)
def test_pytorchs_factors_stay_in_fp32_under_tf32_and_narrow_state(name):
    model, state = started(name, "pytorch")
    optimizer = state["optimizer"]

    def step():
        return optimizer.step(), model, None

    torch.set_float32_matmul_precision("high")
    try:
        with Calls() as calls:
            for _ in range(2):
                pytorch_formats.OPERATIONS.update(step, model, "bf16", True)
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert calls.settings == {"highest"}
    held = trees.named_leaves([each.get("tilings") for each in optimizer.state.values()])
    wide = {path.split(".")[2] for path, x in held if isinstance(x, torch.Tensor)}
    assert wide == {"kronecker_factors", optimizer.derived}


@pytest.mark.slow
@pytest.mark.parametrize("name", BOTH)
def test_jaxs_factors_stay_in_fp32_under_tf32_and_narrow_state(name):
    params, (state, update) = started(name, "jax")

    def step(state):
        narrow_update, state = jax_formats.with_narrow_state(update, state, "bf16")
        return narrow_update(params, state, params)[1]

    with jax.default_matmul_precision("tensorfloat32"):
        traced = jax.jit(step).trace(state)
    assert set(re.findall(r"Precision\.(\w+)", str(traced.jaxpr))) == {"HIGHEST"}
    # On a CPU, two solvers that each get a batch can deadlock.
    assert set(re.findall(r"f32\[(\d+),[\d,]+\] = (?:eigh|qr)\[", str(traced.jaxpr))) == {"1"}
    held = jax.tree.leaves_with_path(traced.out_info)
    wide = {path[-2].name for path, x in held if x.ndim and x.dtype == "float32"}
    assert wide == {"kronecker_factors", "eigenbases" if name == "soap" else "inverse_roots"}


@pytest.mark.slow
def test_a_jax_plan_sees_that_fsdp_splits_the_blocks():
    plugin = loading.load(plugin_source.locate("soap", "jax"))
    state = sizer_jax.Training(models.build("jax", sharding="fsdp"), plugin).state()
    assert {tuple(x.sharding.spec)[:2] for x in state if x.ndim == 3} == {(None, "batch")}


@pytest.mark.parametrize("name", BOTH)
def test_each_of_two_ranks_decomposes_half_of_the_factors(name, monkeypatch):
    def decomposed(rank, ranks):
        optimizer = started(name, "pytorch")[1]["optimizer"]
        with monkeypatch.context() as patch, Calls() as calls:
            patch.setattr(pytorch_devices, "world_size", lambda: ranks)
            patch.setattr(pytorch_devices, "rank", lambda: rank)
            patch.setattr(torch.distributed, "broadcast", lambda result, owner: None)
            for _ in range(2):
                optimizer.step()
        return calls.decomposed

    first, second = decomposed(0, 2), decomposed(1, 2)
    assert first == second and first + second == decomposed(0, 1) != {}


# A scalar, and a channels-last kernel that is the only weight of its shape.
USERS_MODEL = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Unflatten(1, (2, 3, 1)), nn.Conv2d(2, 5, (2, 1)), nn.Tanh(),
                                  nn.Flatten(), nn.Linear(10, 3))
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.body(x) * self.scale

def pytorch_model():
    return Net().to(memory_format=torch.channels_last)
"""
#: SOAP's first factors have full rank, or rounding would choose their bases.
POINTS = {
    "soap": "precondition_frequency=3,max_side=16,epsilon=1e-5",
    "shampoo": "precondition_frequency=3,block_size=3,ridge=1e-3,ema_decay=0.5",
    "ademamix": "alpha_warmup_steps=8",
    "lion": "schedule=wsd",
}


@pytest.mark.slow
def test_two_ranks_train_as_one_does_and_resume(lab):
    lm = lab.workload(model={"layers": 3})
    own = own_workloads.write(lab.path, "pytorch", USERS_MODEL)

    def settings(name, run, **changes):
        return {
            "workload": lm if name == "soap" else own,
            "submission_path": name,
            "tuning_ruleset": "external",
            "hparams": POINTS[name],
            "experiment_name": f"{run}/{name}",
            "resume_last_run": True,
            "sharding": "data" if run == "ddp" else "fsdp",
        } | changes

    def trial(name, run):
        return lab.trial("pytorch", f"{run}/{name}")

    for name in POINTS:
        assert lab.run("pytorch", **settings(name, "one")) == 0
    assert lab.run("pytorch", **settings("soap", "grown", max_global_steps=5)) == 0
    runs = [(name, "fsdp") for name in POINTS] + [(name, "ddp") for name in BOTH]
    runs += [("soap", "grown"), ("shampoo", "resumed")]
    (done,) = cluster_kit.torchrun(
        lab.flags("pytorch", **settings("shampoo", "resumed", max_global_steps=5)),
        *(lab.flags("pytorch", **settings(*run)) for run in runs),
    )
    assert done.returncode == 0, done.stdout
    assert resume_kit.ending(trial("shampoo", "resumed")) == resume_kit.ending(
        trial("shampoo", "fsdp")
    )
    for name in BOTH:
        first_rank, second_rank = resume_kit.ending(trial(name, "ddp"))[1]
        assert first_rank == second_rank
    sizes = [trials.result(trial("soap", run))["optimizer_state_bytes"] for run in ("fsdp", "one")]
    assert sizes[0] < 0.67 * sizes[1]  # The first rank has two of the three layers.

    for run in ("ddp", "fsdp"):  # On to one process, which refuses state that differs by rank.
        shutil.copytree(lab.path / run / "soap", lab.path / f"from_{run}/soap")
        resume_kit.rewind(trial("soap", f"from_{run}"), 5)
        assert lab.run("pytorch", **settings("soap", run, experiment_name=f"from_{run}/soap")) == 0
        runs.append(("soap", f"from_{run}"))
    for name, run in runs:
        alone = trials.losses(trial(name, "one"))
        assert trials.losses(trial(name, run)) == pytest.approx(alone, rel=1e-5), (name, run)


@pytest.mark.slow
def test_two_jax_devices_train_as_one_pytorch_process_does(lab):
    points = {"soap": POINTS["soap"], "shampoo": "precondition_frequency=3,ridge=1e-3"}
    commands = []
    for name, sharding in zip(BOTH, ("fsdp", "data"), strict=True):
        flags = {"submission_path": name, "experiment_name": name, "hparams": points[name]}
        flags |= {"tuning_ruleset": "external", "save_checkpoints": False}
        assert lab.run("pytorch", **flags) == 0
        commands.append(lab.flags("jax", sharding=sharding, **flags))
    line = [sys.executable, *cluster_kit.script(*commands)]
    (done,) = cluster_kit.together([line], [{"JAX_NUM_CPU_DEVICES": "2"}])
    assert done.returncode == 0, done.stdout
    for name in BOTH:
        expected, found = (trials.losses(lab.trial(each, name)) for each in trials.FRAMEWORKS)
        assert found == pytest.approx(expected, rel=1e-5)
        assert found[10] < found[1]
