"""A resume on another number of devices. test_fsdp.py has those of PyTorch's shards."""

import json
import shutil
import sys
from pathlib import Path

import cluster_kit
import own_workloads
import plugin_kit
import pytest
import resume_kit
import torch
import trials

import timetrial
from timetrial.common.errors import UsageError
from timetrial.runners.checkpoints import pytorch_files
from timetrial.runners.records import documents

pytestmark = pytest.mark.slow

STORED = Path(__file__).parent / "format_version_1"
STORED_FLAGS = {"workload": STORED / "stored.toml", "eval_every_steps": 5}
SHRUNK = "seconds are mixed, as the trial moved from 2 devices to 1 device"

# Each is a change to plugin_kit's PyTorch plug-in, with what its refusal must name.
OWN_STATE = {
    "residual": (
        """
def step(workload, state, model, batch, rng):
    state["residual"] = batch["inputs"].float().mean()
    return plain_step(workload, state, model, batch, rng)
""",
        "optimizer_state['residual'] differs between the devices",
    ),
    "local_sgd": (
        """
def step(workload, state, model, batch, rng):
    with model.no_sync():
        return plain_step(workload, state, model, batch, rng)
""",
        "the parameter embed_tokens.weight differs between the devices",
    ),
    "teacher": (
        """
def step(workload, state, model, batch, rng):
    state["teacher"] = state.get("teacher") or copy.deepcopy(model)
    return plain_step(workload, state, model, batch, rng)
""",
        "optimizer_state['teacher'] is a copy of the model as it was wrapped for 2 devices",
    ),
    "count": (
        """
def init_optimizer_state(*arguments):
    return plain_init(*arguments) | {"share": 1 / world_size()}
""",
        "optimizer_state['share'] starts as 1.0 on these devices, and was 0.5",
    ),
}
PLAIN = """
import copy
from timetrial.workloads.pytorch_devices import world_size
plain_step, plain_init = step, init_optimizer_state
"""
OWN_NOISE = """
def init_optimizer_state(*arguments):
    torch.manual_seed(RANK)
    return plain_init(*arguments)

def on_step(workload, global_step):
    print(f"<step {global_step} draws {torch.rand(()):.6f}>", flush=True)
"""
# A step's gradients wait for the next step's, and only then do the ranks exchange them.
ACCUMULATES = """
import contextlib

def step(workload, state, model, batch, rng):
    state["calls"] = state.get("calls", 0) + 1
    waits = state["calls"] % 2
    with model.no_sync() if waits and USE_DDP else contextlib.nullcontext():
        logits, _ = workload.model_fn(model, batch, None, spec.ForwardPassMode.TRAIN, rng, True)
        workload.loss_fn(batch["targets"], logits)["per_example"].mean().backward()
    if not waits:
        state["optimizer"].step()
        model.zero_grad()
    return state, model
"""
PMAP = """
import functools
from flax import jax_utils

def init_optimizer_state(workload, model_params, model_state, hyperparameters, rng):
    zeros = jax.tree.map(lambda shape: jnp.zeros(shape.shape_tuple), workload.param_shapes)
    optimizer = optax.sgd(0.1, momentum=0.9)
    return jax_utils.replicate(optimizer.init(zeros)), optimizer.update

@functools.partial(jax.pmap, axis_name="batch", static_broadcasted_argnums=(0, 1))
def mapped(workload, update, state, params, batch):
    def loss(params):
        logits, _ = workload.model_fn(params, batch, None, spec.ForwardPassMode.EVAL, None, True)
        return workload.loss_fn(batch["targets"], logits)["per_example"].mean()
    updates, state = update(jax.lax.pmean(jax.grad(loss)(params), "batch"), state, params)
    return state, optax.apply_updates(params, updates)

def update_params(workload, current_param_container, optimizer_state, batch, **unused):
    state, update = optimizer_state
    state, params = mapped(workload, update, state, current_param_container, batch)
    return (state, update), params, None
"""


def files_of(trial):
    return {file: file.read_bytes() for file in trial.rglob("*") if file.is_file()}


def copy_stored(lab, baseline):
    shutil.copytree(STORED / "baselines" / baseline, lab.path / "stored")
    return {"experiment_name": "stored", "submission_path": baseline, "resume_last_run": True}


def assert_stored_went_on(lab, framework, baseline):
    unbroken = json.loads((STORED / "unbroken_baseline_losses.json").read_text())[baseline]
    trial = lab.trial(framework, "stored", workload="stored")
    expected = {int(step): loss for step, loss in unbroken[framework].items()}
    assert trials.losses(trial) == pytest.approx(expected, rel=1e-5)
    assert [row["preemption_count"] for row in trials.rows(trial)] == ["0", "0", "1"]


def assert_goes_on_alone(lab, framework, name, **flags):
    """From step 5 of a trial that has run to its end on several devices."""
    trial = lab.trial(framework, name)
    unbroken, marks = trials.losses(trial), trials.result(trial)["non_standard"]
    resume_kit.rewind(trial, 5)
    assert lab.run(framework, experiment_name=name, resume_last_run=True, **flags) == 0
    assert trials.losses(trial) == pytest.approx(unbroken, rel=1e-5)
    assert [row["preemption_count"] for row in trials.rows(trial)] == ["0", "0", "1"]
    assert trials.result(trial)["non_standard"] == [*marks, SHRUNK]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, sotu_data):
    """What one launch of two PyTorch ranks leaves. `runs` has each experiment's flags."""
    lab = trials.Lab(tmp_path_factory.mktemp("ranks"), sotu_data)
    texts = {name: text for name, (text, _) in OWN_STATE.items()}
    texts |= {"noise": OWN_NOISE, "accumulates": ACCUMULATES}
    lab.runs = runs = {
        name: {"submission_path": plugin_kit.write(lab.path, "pytorch", PLAIN + text, f"{name}.py")}
        for name, text in texts.items()
    }
    runs["muon"] = {"submission_path": "muon"}
    users = own_workloads.write(lab.path, "pytorch", name="user")
    runs["norms"] = {"workload": users, "submission_path": "schedule_free_adamw"}
    assert lab.run("pytorch", experiment_name="noise", max_global_steps=5, **runs["noise"]) == 0
    assert lab.run("pytorch", experiment_name="ranked", max_global_steps=1, **_ranked(lab)) == 0
    (launcher,) = cluster_kit.torchrun(
        *(lab.flags("pytorch", experiment_name=n, resume_last_run=True, **runs[n]) for n in runs),
        *(lab.flags("pytorch", **_study(number)) for number in range(2)),
        lab.flags("pytorch", **STORED_FLAGS, **copy_stored(lab, "schedule_free_adamw")),
        lab.flags("pytorch", experiment_name="ranked", resume_last_run=True, **_ranked(lab)),
    )
    lab.printed = launcher.stdout
    assert "can't resume" in lab.printed and "ranked" in lab.printed, lab.printed
    return lab


def _study(number):
    return {"experiment_name": f"scored/adamw/study_{number}", "rng_seed": number}


def _ranked(lab):
    text = """
def init_optimizer_state(*arguments):
    return plain_init(*arguments) | {"own": torch.full((3,), RANK)}
"""
    return {"submission_path": plugin_kit.write(lab.path, "pytorch", PLAIN + text, "ranked.py")}


@pytest.mark.parametrize("name", ["muon", "accumulates"])
def test_two_ranks_go_on_as_one(ranks, name):
    assert_goes_on_alone(ranks, "pytorch", name, **ranks.runs[name])


def test_a_stored_trial_of_one_rank_goes_on_as_two(ranks):
    assert_stored_went_on(ranks, "pytorch", "schedule_free_adamw")


@pytest.mark.parametrize("name", OWN_STATE)
def test_state_of_one_rank_is_refused_by_name_and_the_folder_stays(ranks, capsys, name):
    trial = ranks.trial("pytorch", name)
    before, flags = files_of(trial), ranks.runs[name] | {"max_global_steps": 11}
    assert ranks.run("pytorch", experiment_name=name, resume_last_run=True, **flags) == 2
    printed = capsys.readouterr().err
    assert f"on 1 device: {OWN_STATE[name][1]}.\nResume on 2 devices" in printed
    assert files_of(trial) == before


def test_so_is_state_that_only_the_new_ranks_show_to_be_their_own(ranks):
    assert "on 2 devices: optimizer_state['own']" in ranks.printed
    assert not (ranks.trial("pytorch", "ranked") / "owner_1.json").exists()


def test_ranks_with_generators_of_their_own_still_draw_different_numbers(ranks):
    draws = [line.split(">")[0] for line in ranks.printed.split("<step 5 draws ")[1:]]
    torch.manual_seed(0)
    assert len(set(draws)) == 2 and f"{[torch.rand(()) for _ in range(6)][-1]:.6f}" in draws


def test_batch_statistics_go_on_and_the_kept_batches_become_whole(ranks):
    flags = {"experiment_name": "norms", "resume_last_run": True, "max_global_steps": 11}
    assert ranks.run("pytorch", **flags, **ranks.runs["norms"]) == 0
    trial = ranks.trial("pytorch", "norms", workload="user")
    assert trials.result(trial)["non_standard"][-2:] == [
        SHRUNK,
        "another number of devices changed the model's batch statistics",
    ]

    def kept_inputs(checkpoint, rank):
        storages = pytorch_files.from_bytes(checkpoint.read(rank)["arrays.pt"])
        size = 8 * 6 * 4 // len(checkpoint.ranks())
        return [bytes(x.numpy()) for x in storages if len(x) == size]

    after, before = resume_kit.checkpoints(trial)[:2]
    joined = {a + b for a, b in zip(kept_inputs(before, 0), kept_inputs(before, 1), strict=True)}
    assert len(joined & set(kept_inputs(after, 0))) == 7  # The eighth is of step 11.


def test_the_moved_trial_stays_in_its_entry_with_only_its_seconds_marked(ranks):
    moved = sorted((ranks.path / "scored").rglob("trial_1"))[0]
    resume_kit.rewind(moved, 5)
    assert ranks.run("pytorch", resume_last_run=True, **_study(0)) == 0
    table = timetrial.load(ranks.path / "scored").trials
    assert len(table) == 2 and table.entry.nunique() == 1
    assert list(table.non_standard) == [
        f"tiny is a custom workload; {SHRUNK}",
        "tiny is a custom workload",
    ]
    with pytest.raises(UsageError, match="on one number of devices"):
        documents.check_same_hardware([trials.result(moved)], "the baseline's runs")


def test_jax_goes_on_with_replicated_sharded_and_mapped_state(lab):
    mapped = plugin_kit.write(lab.path, "jax", PMAP, "mapped.py")
    local = PMAP.replace('jax.lax.pmean(jax.grad(loss)(params), "batch")', "jax.grad(loss)(params)")
    runs = {
        "fsdp": {"sharding": "fsdp"},
        "mapped": {"submission_path": mapped},
        "local": {"submission_path": plugin_kit.write(lab.path, "jax", local, "local.py")},
    }
    assert lab.run("jax", experiment_name="grown", max_global_steps=5, sharding="fsdp") == 0
    assert lab.run("jax", experiment_name="odd", max_global_steps=1, batch_size=3) == 0
    commands = cluster_kit.script(
        *(lab.flags("jax", experiment_name=name, **flags) for name, flags in runs.items()),
        lab.flags("jax", experiment_name="grown", resume_last_run=True, sharding="fsdp"),
        lab.flags("jax", **STORED_FLAGS, **copy_stored(lab, "muon")),
        lab.flags("jax", experiment_name="odd", resume_last_run=True, batch_size=3),
    )
    (ran,) = cluster_kit.together([[sys.executable, *commands]], [{"JAX_NUM_CPU_DEVICES": "2"}])
    assert "its batch of 3 doesn't divide among them" in ran.stdout, ran.stdout
    assert_stored_went_on(lab, "jax", "muon")
    grown, two = lab.trial("jax", "grown"), lab.trial("jax", "fsdp")
    assert trials.losses(grown) == pytest.approx(trials.losses(two), rel=1e-5)
    assert len({trials.result(trial)["optimizer_state_bytes"] for trial in (grown, two)}) == 1

    for name in ("fsdp", "mapped"):
        assert_goes_on_alone(lab, "jax", name, **runs[name])
    flags = runs["local"] | {"resume_last_run": True, "max_global_steps": 11}
    assert lab.run("jax", experiment_name="local", **flags) == 2
