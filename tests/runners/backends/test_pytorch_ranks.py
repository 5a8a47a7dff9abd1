"""PyTorch on real CPU ranks, under torchrun."""

import json
import re

import cluster_kit
import plugin_kit
import pytest
import resume_kit
import trials

pytestmark = pytest.mark.slow

# The loss as AlgoPerf's baselines reduce it.
ALL_REDUCE = """
import torch.distributed as dist
import torch.distributed.nn as dist_nn

def backward(workload, model, batch, rng):
    model.zero_grad()
    logits, _ = workload.model_fn(model, batch, None, spec.ForwardPassMode.TRAIN, rng, True)
    losses = workload.loss_fn(batch["targets"], logits)
    summed, count = losses["summed"], losses["n_valid_examples"]
    if USE_DDP:
        summed, count = dist_nn.all_reduce(summed), dist_nn.all_reduce(count)
    (summed / count).backward()

def step(workload, state, model, batch, rng):
    assert USE_DDP == dist.is_initialized() and RANK == int(os.environ.get("RANK", 0))
    assert (workload.metrics_logger is None) == (RANK > 0)
    backward(workload, model, batch, rng)
    state["optimizer"].step()
    return state, model
"""
# Each rank keeps the momentum of its own parameters, and draws its own noise.
SHARDED = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, zeros

def init_optimizer_state(workload, model_params, model_state, hyperparameters, rng):
    torch.manual_seed(RANK)
    group, mesh = dist.new_group(), init_device_mesh("cpu", (2,))
    own = list(model_params.parameters())[RANK::2]
    return {"optimizer": torch.optim.Adam(own, 0.01), "group": group, "mesh": mesh,
            "walk": zeros(4, device_mesh=mesh, placements=[Shard(0)])}

def step(workload, state, model, batch, rng):
    backward(workload, model, batch, rng)
    state["walk"].to_local().add_(torch.rand(2))
    state["sum"] = state.get("sum", 0) + state["walk"]
    state["optimizer"].param_groups[0]["lr"] = 0.01 / float(state["sum"].to_local().sum())
    state["optimizer"].step()
    for number, p in enumerate(model.parameters()):
        dist.broadcast(p.detach(), number % 2, group=state["group"])
    return state, model
"""
# By rank 0's clock a step takes 1000 s, and by rank 1's seven times that.
SKEWED = """
import gc
from timetrial.runners.base.clock import Clock

def on_step(workload, global_step):
    for clock in [each for each in gc.get_objects() if type(each) is Clock]:
        clock.add({"training": 1000.0 * (1 + 6 * RANK)})

def prepare_for_eval(optimizer_state, current_param_container, global_step, **unused):
    print(f"<rank {RANK} evaluates at {global_step}>", flush=True)
    return optimizer_state, current_param_container, None
"""


def plugin(lab, extra, name="plugin.py"):
    return plugin_kit.write(lab.path, "pytorch", resume_kit.FAULTS + extra, name)


def assert_same_losses(trial, reference):
    assert trials.losses(trial) == pytest.approx(trials.losses(reference), rel=1e-5)
    for key in ("tokens", "validation/num_examples"):
        assert [r[key] for r in trials.rows(trial)] == [r[key] for r in trials.rows(reference)]


def test_two_nodes_train_as_one_process_does_and_decide_alike(lab):
    """Both ranks have local rank 0. One launch serves four commands."""
    reduces = {"submission_path": plugin(lab, ALL_REDUCE)}
    timed = {
        "submission_path": plugin(lab, SKEWED, "skewed.py"),
        "workload": lab.workload("timed", budget_sec=10**6),
        "eval_period_time_sec": 2900,
    }
    nodes = cluster_kit.torchrun(
        lab.flags("pytorch", **reduces),
        lab.flags("pytorch", experiment_name="micro", micro_batch_size=3),
        lab.flags("pytorch", **timed),
        lab.flags("pytorch", experiment_name="odd", batch_size=7),
        nodes=2,
        per_node=1,
    )
    for node in nodes:
        assert node.returncode != 0
        assert "a batch size of 7 doesn't divide among 2 devices" in node.stdout, node.stdout
    assert not (lab.path / "odd").exists()
    assert "validation ppl" not in nodes[1].stdout

    assert lab.run("pytorch", experiment_name="one", **reduces) == 0
    assert_same_losses(lab.trial("pytorch"), lab.trial("pytorch", "one"))
    assert lab.run("pytorch", experiment_name="whole") == 0
    assert_same_losses(lab.trial("pytorch", "micro"), lab.trial("pytorch", "whole"))
    devices = trials.result(lab.trial("pytorch"))["provenance"]["devices"]
    assert (devices["count"], devices["processes"]) == (2, 2)

    for rank, node in enumerate(nodes):
        assert re.findall(rf"<rank {rank} evaluates at (\d+)>", node.stdout) == [
            "1",
            "4",
            "7",
            "10",
        ]

    # The ranks' weights and moments are alike, and are stored once.
    large = [file.name.partition(".")[2] for file in lab.trial("pytorch").glob("checkpoint_5/*.pt")]
    assert sorted(large) == ["rank0.arrays.pt", "rank0.weights.pt"]


def test_sharded_state_survives_a_kill_and_both_signals_through_torchrun(lab):
    sharded = {"submission_path": plugin(lab, ALL_REDUCE + SHARDED), "resume_last_run": True}
    flags, trial = lab.flags("pytorch", **sharded), lab.trial("pytorch")

    # Rank 0 has written its part of the checkpoint, and rank 1 dies half-way through its own.
    (killed,) = cluster_kit.torchrun(
        lab.flags("pytorch", experiment_name="unbroken", **sharded),
        flags,
        env={"FAULT": "SIGKILL /run/tiny_pytorch/trial_1/checkpoint_5/.*arrays 1"},
    )
    assert killed.returncode != 0
    assert resume_kit.steps(trial) == [1], killed.stdout

    for name, step in (("SIGTERM", 3), ("SIGINT", 8)):
        fault = {"FAULT": f"launcher-{name} {step - 1} 1", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "300"}
        (stopped,) = cluster_kit.torchrun(flags, env=fault)
        assert stopped.returncode != 0
        assert trials.result(trial)["status"] == "interrupted", stopped.stdout
        assert resume_kit.steps(trial)[-1] == step

    (finished,) = cluster_kit.torchrun(flags)
    assert finished.returncode == 0, finished.stdout
    assert resume_kit.ending(trial) == resume_kit.ending(lab.trial("pytorch", "unbroken"))
    assert [row["preemption_count"] for row in trials.rows(trial)] == ["0", "2", "3"]


def test_when_one_rank_raises_the_other_node_ends_too(lab):
    """Rank 0 is stuck for good, as in a GPU collective, and its own launcher sees nothing wrong."""
    stuck = """
plain_on_step = on_step
def on_step(workload, global_step):
    plain_on_step(workload, global_step)
    if global_step == 3:
        time.sleep(10**6)
"""
    flags = lab.flags("pytorch", submission_path=plugin(lab, stuck))
    first, second = cluster_kit.torchrun(flags, nodes=2, per_node=1, env={"FAULT": "raise 3 1"})
    assert first.returncode != 0 and second.returncode != 0
    assert "in strike" in second.stdout
    result = trials.result(lab.trial("pytorch"))
    assert result["status"] == "failed"
    assert result["error"] == "rank 1 failed: RuntimeError: this rank gives up"


def test_a_single_process_under_torchrun_has_a_process_group(lab):
    reduces = {"submission_path": plugin(lab, ALL_REDUCE)}
    (launcher,) = cluster_kit.torchrun(lab.flags("pytorch", **reduces), per_node=1)
    assert launcher.returncode == 0, launcher.stdout
    assert lab.run("pytorch", experiment_name="plain", **reduces) == 0
    assert trials.losses(lab.trial("pytorch")) == trials.losses(lab.trial("pytorch", "plain"))


def test_a_sweep_under_torchrun_agrees_on_its_seed_and_its_folders(lab):
    space = lab.path / "space.json"
    space.write_text(json.dumps({"learning_rate": {"min": 0.01, "max": 0.1, "scaling": "log"}}))
    sweep = {
        "submission_path": plugin(lab, ALL_REDUCE),
        "tuning_ruleset": "external",
        "tuning_search_space": space,
        "num_tuning_trials": 2,
    }
    flags = lab.flags("pytorch", rng_seed=None, append_timestamp=True, **sweep)
    (launcher,) = cluster_kit.torchrun(flags)
    assert launcher.returncode == 0, launcher.stdout
    (experiment,) = lab.path.glob("run_*")
    for number in (1, 2):
        trial = lab.trial("pytorch", experiment.name, number)
        seed = trials.result(trial)["provenance"]["seed"]["rng_seed"]
        alone = {"hparam_start_index": number - 1, "hparam_end_index": number, "rng_seed": seed}
        assert lab.run("pytorch", **sweep, **alone) == 0
        assert_same_losses(trial, lab.trial("pytorch", number=number))
