"""The baselines' optimizers: their arithmetic, and how much work a step of it takes."""

import collections
import json
import os
import subprocess
import sys
from pathlib import Path

import cluster_kit
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import resume_kit
import torch
import trials

from timetrial.runners.plugins import loading, plugin_source
from timetrial.submissions import pytorch_matrices
from timetrial.workloads import pytorch_devices
from timetrial.workloads.pytorch import cpu, internals

SHAPES = [(8, 24)] * 6 + [(24, 8)] * 3 + [(16, 16)] * 4 + [(5, 3)]


def load(name, framework="pytorch"):
    return loading.load(plugin_source.locate(name, framework)).module


def tensors(seed, shapes=SHAPES):
    draws = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=draws) for shape in shapes]


def step(optimizer, seed):
    params = optimizer.param_groups[0]["params"]
    for p, gradient in zip(params, tensors(seed, [p.shape for p in params]), strict=True):
        p.grad = gradient
    group = optimizer.param_groups[0]
    warmed = {"share_of_peak": min(1, group["step"] / group["warmup"])} if "warmup" in group else {}
    optimizer.step(**warmed)


def adam_like(name, beta1=0.9, weight_decay=0.3):
    """The baseline's optimizer, and optax's."""
    settings = {"lr": 0.05, "betas": (beta1, 0.99), "eps": 1e-3, "weight_decay": weight_decay}
    same = {"b1": beta1, "b2": 0.99, "eps": 1e-3, "weight_decay": weight_decay}
    params = tensors(0, [(37,), (4, 9)])
    if name == "nadamw":
        return load(name).NAdamW(params, **settings), optax.nadamw(0.05, **same)
    settings |= {"warmup": 3, "step": 0, "weight_sum": 0.0, "point": "y"}
    theirs = optax.contrib.schedule_free_adamw(0.05, warmup_steps=3, **same)
    return load(name).ScheduleFreeAdamW(params, settings), theirs


def muon(shapes=SHAPES, kind=None):
    options = {"lr": 0.05, "weight_decay": 0.3, "adjust_lr_fn": "match_rms_adamw"}
    return (kind or load("muon").Muon)(tensors(0, shapes), **options)


class Calls(internals.DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append((func.overloadpacket.__name__, args))
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("name", "beta1", "weight_decay"),
    [
        *(("nadamw", beta1, 0.3) for beta1 in (0.0, 0.01, 0.9, 0.999)),
        *(("schedule_free_adamw", *pair) for pair in ((0.5, 0.3), (0.9, 0.0), (0.99, 0.3))),
    ],
)
def test_the_fused_step_is_optaxs(name, beta1, weight_decay):
    ours, theirs = adam_like(name, beta1, weight_decay)
    params = ours.param_groups[0]["params"]
    expected = [jnp.array(p.numpy().copy()) for p in params]
    state, update = theirs.init(expected), jax.jit(theirs.update)
    for seed in range(1, 30):
        step(ours, seed)
        gradients = [each.numpy() for each in tensors(seed, [p.shape for p in params])]
        changes, state = update(gradients, state, expected)
        expected = optax.apply_updates(expected, changes)
    for p, values in zip(params, expected, strict=True):
        np.testing.assert_allclose(p, values, atol=2e-5)


@pytest.mark.parametrize(("name", "passes"), [("nadamw", 2), ("schedule_free_adamw", 4)])
def test_a_step_is_adamws_kernel_and_few_other_passes(name, passes):
    optimizer, _ = adam_like(name)
    step(optimizer, 1)
    with Calls() as calls:
        optimizer.step()
    over_weights = [
        name
        for name, args in calls.seen
        if any(getattr(x, "shape", None) == (37,) for x in internals.tree_leaves(args))
    ]
    assert len(over_weights) == passes and over_weights.count("_fused_adamw_") == 1


def test_muons_step_is_pytorchs(monkeypatch):
    monkeypatch.setattr(cpu, "has_bf16", lambda: True)
    ours, theirs = muon(), muon(kind=torch.optim.Muon)
    for seed in range(1, 4):
        step(ours, seed)
        step(theirs, seed)
    pairs = (each.param_groups[0]["params"] for each in (ours, theirs))
    for start, a, b in zip(tensors(0), *pairs, strict=True):
        assert (a - b).norm() < 0.02 * (b - start).norm()  # They may round to bf16 differently.


def multiplied(calls):
    """The number of matrices in each product, by their shape."""
    return [(len(args[0]), args[0].shape[1:]) for name, args in calls.seen if name == "bmm"]


def test_muon_multiplies_all_matrices_of_a_shape_at_once():
    with Calls() as calls:
        step(muon(), 1)
    products = [name for name, _ in calls.seen if name.endswith("mm")]
    assert len(products) == len(set(SHAPES)) * 5 * 3
    assert sum(count for count, _ in multiplied(calls)) == len(SHAPES) * 5


def test_muons_batches_are_limited_in_memory(monkeypatch):
    monkeypatch.setattr(pytorch_matrices, "BATCH_NUMBERS", 2 * 8 * 24)
    with Calls() as calls:
        step(muon([(8, 24)] * 6), 1)
    assert multiplied(calls) == [(2, (8, 24))] * 3 * 5


def test_each_rank_orthogonalises_its_share_of_muons_matrices(monkeypatch):
    shapes = [(8, 24)] * 8 + [(8, 20 + n) for n in range(4)]
    monkeypatch.setattr(pytorch_devices, "world_size", lambda: 4)
    monkeypatch.setattr(torch.distributed, "broadcast", lambda update, owner: None)
    done = collections.Counter()
    for rank in range(4):
        monkeypatch.setattr(pytorch_devices, "rank", lambda rank=rank: rank)
        with Calls() as calls:
            step(muon(shapes), 1)
        assert sum(count for count, _ in multiplied(calls)) == 3 * 5
        for count, shape in multiplied(calls):
            done[shape] += count
    assert done == collections.Counter(shapes * 5)


@pytest.mark.slow
def test_muon_on_two_ranks_matches_one_and_resumes_exactly(lab):
    assert lab.run("pytorch", submission_path="muon", experiment_name="one") == 0
    flags, trial = lab.flags("pytorch", submission_path="muon"), lab.trial("pytorch")
    (done,) = cluster_kit.torchrun(flags)
    assert done.returncode == 0, done.stdout
    alone = trials.losses(lab.trial("pytorch", "one"))
    assert trials.losses(trial) == pytest.approx(alone, rel=1e-5)
    unbroken = resume_kit.ending(trial)
    resume_kit.rewind(trial, 5)
    (done,) = cluster_kit.torchrun([*flags, "--resume_last_run"])
    assert "Resuming at step 5," in done.stdout
    assert resume_kit.ending(trial) == unbroken


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compiles")
def test_jaxs_muon_is_optaxs_with_its_matrices_batched_and_shared_among_devices():
    env = os.environ | {
        "JAX_NUM_CPU_DEVICES": "4",
        "PYTHONPATH": str(trials.ROOT / "tests/support"),
    }
    script = Path(__file__).with_name("muon_on_devices.py")
    done = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    # Three layers, each with four matrices of 32 by 32, one by 64 and one by 128.
    whole = 3 * 5 * sum(32 * 32 * (4 * long + 2 * 32) for long in (32, 32, 32, 32, 64, 128))
    replicated, split = json.loads(done.stdout)
    for found in (replicated, split):
        assert found["distance"] < 1e-4 and found["is_placed_as_the_weights"]
        assert found["products"] == 3 * 5 * 3
        assert whole / 4 < found["flops"] < 0.4 * whole
