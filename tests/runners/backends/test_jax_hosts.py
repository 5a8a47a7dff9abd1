"""JAX on four CPU devices, and on two real processes."""

import shutil
import signal
import sys

import cluster_kit
import numpy as np
import plugin_kit
import pytest
import resume_kit
import trials

from timetrial.runners.checkpoints import jax_files

pytestmark = pytest.mark.slow

# The shipped AdamW, reporting how its arrays are split and what its host reads.
WATCHED = """
from timetrial.datasets.loader import TrainBatches
from timetrial.runners.plugins import plugin_source
from timetrial.submissions import jax_gradients  # The runner looks for this line.

exec(plugin_source.locate("adamw", "jax").read_text())
adamw_update, plain_batch, rows_read = update_params, TrainBatches.batch, set()

def batch(self, number, rows, devices):
    rows_read.update(rows.tolist())
    return plain_batch(self, number, rows, devices)
TrainBatches.batch = batch

def update_params(workload, global_step, **arguments):
    on_step(workload, global_step)
    state, params, _ = adamw_update(workload, global_step=global_step, **arguments)
    if global_step == 9:
        TrainBatches.batch = plain_batch
        arrays = (params["embed"]["embedding"], state[0][0].nu["embed"]["embedding"])
        shapes = [array.addressable_data(0).shape for array in arrays]
        print(f"<{shapes} rows {sorted(rows_read)}>", flush=True)
    return state, params, None
"""


@pytest.fixture
def watched(lab):
    return {"submission_path": plugin_kit.write(lab.path, "jax", resume_kit.FAULTS + WATCHED)}


def weights(trial):
    newest = resume_kit.checkpoints(trial)[0]
    files = [newest.read(rank, only="weights") for rank in range(len(newest.ranks()))]
    return jax_files.read_weights(files)["embed"]["embedding"]


def assert_like_one_device(lab, *names):
    assert lab.run("jax", experiment_name="one") == 0
    one = lab.trial("jax", "one")
    for trial in (lab.trial("jax", name) for name in names):
        assert trials.losses(trial) == pytest.approx(trials.losses(one), rel=1e-5)
        assert {row["validation/num_examples"] for row in trials.rows(trial)} == {"13"}
        np.testing.assert_allclose(weights(trial), weights(one), atol=1e-5)


def test_four_devices_give_one_devices_losses_and_fsdp_splits_the_state(lab, watched):
    fsdp = {"experiment_name": "fsdp", "sharding": "fsdp"} | watched
    commands = cluster_kit.script(
        lab.flags("jax", experiment_name="data", micro_batch_size=1, **watched),
        lab.flags("jax", **fsdp),
        lab.flags("jax", experiment_name="odd", batch_size=6),
    )
    (ran,) = cluster_kit.together([[sys.executable, *commands]], [{"JAX_NUM_CPU_DEVICES": "4"}])
    assert "a batch size of 6 doesn't divide among 4 devices" in ran.stdout, ran.stdout
    assert ran.returncode == 2
    assert ran.stdout.index("<[(256, 16), (256, 16)]") < ran.stdout.index("<[(64, 16), (64, 16)]")
    assert_like_one_device(lab, "data", "fsdp")


def test_two_hosts_read_their_shares_and_resume_exactly_after_a_kill(lab, watched):
    flags = lab.flags("jax", sharding="fsdp", resume_last_run=True, **watched)
    trial = lab.trial("jax")
    hosts = cluster_kit.jax_hosts(flags, devices_each=2)
    for host, rows in zip(hosts, ([0, 1, 2, 3], [4, 5, 6, 7]), strict=True):
        assert host.returncode == 0, host.stdout
        assert f"<[(64, 16), (64, 16)] rows {rows}>" in host.stdout
    assert_like_one_device(lab, "run")
    unbroken = resume_kit.ending(trial)
    assert unbroken[1][0] != unbroken[1][1]

    shutil.copytree(lab.path / "run", lab.path / "moved")
    resume_kit.rewind(moved := lab.trial("jax", "moved"), 5)
    moving = {"sharding": "fsdp", "resume_last_run": True, "experiment_name": "moved"}
    assert lab.run("jax", **moving, **watched) == 0
    assert trials.losses(moved) == pytest.approx(trials.losses(trial), rel=1e-5)
    assert "from 4 devices on 2 hosts to 1 device" in trials.result(moved)["non_standard"][-1]

    resume_kit.rewind(trial, 1)
    fault = {"FAULT": "SIGKILL checkpoint_5/.*arrays 0"}
    hosts = cluster_kit.jax_hosts(flags, devices_each=2, env=fault)
    assert hosts[0].returncode == -signal.SIGKILL and hosts[1].returncode != 0
    assert resume_kit.steps(trial) == [1]

    # The signal reaches one host, in the last step, and so the last eval is given up.
    hosts = cluster_kit.jax_hosts(flags, devices_each=2, env={"FAULT": "SIGTERM 9 1"})
    assert [host.returncode for host in hosts] == [143, 143], hosts[0].stdout
    assert trials.result(trial)["status"] == "interrupted"
    assert "Resuming at step 1," in hosts[0].stdout
    assert resume_kit.ending(trial) == (*unbroken[:2], unbroken[2][:-1])


def test_when_one_host_raises_both_end(lab):
    """The plug-in builds its state off the mesh and its own jit, as AlgoPerf's do."""
    plugin = plugin_kit.write(lab.path, "jax", resume_kit.FAULTS)
    flags = lab.flags("jax", submission_path=plugin)
    hosts = cluster_kit.jax_hosts(flags, env={"FAULT": "raise 2 1"})
    assert [host.returncode for host in hosts] == [1, 1], hosts[1].stdout
    result = trials.result(lab.trial("jax"))
    assert result["error"] == "rank 1 failed: RuntimeError: this rank gives up", hosts[0].stdout


def test_a_compile_cache_that_the_hosts_do_not_share_gets_a_warning(lab):
    flags = lab.flags("jax", reuse_compile_cache=True, max_global_steps=1, skip_evals=True)
    own = "import os; os.environ['JAX_COMPILATION_CACHE_DIR'] += os.environ['RANK']"
    (lab.path / "sitecustomize.py").write_text(own)
    env = {"PYTHONPATH": str(lab.path), "JAX_COMPILATION_CACHE_DIR": f"{lab.path}/cache"}
    hosts = cluster_kit.jax_hosts(flags, env=env)
    assert [host.returncode for host in hosts] == [0, 0]
    assert "to a folder that all hosts share" in hosts[0].stdout
