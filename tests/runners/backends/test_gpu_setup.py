"""What is settled about GPUs before a trial starts, on a machine that only claims to have them."""

import gc
import os

import jax
import plugin_kit
import pytest
import trials
from trials import SLOW_IN_JAX

from timetrial.benchmarks.bench import launching
from timetrial.common.errors import UsageError
from timetrial.runners import dispatch
from timetrial.runners.backends import jax_gpus
from timetrial.runners.checkpoints import jax_files
from timetrial.runners.trials.checks import idle_gpu
from timetrial.workloads.families.lm.workload import FINEWEBEDU_LM

HOLDERS = ("state", "[state]", "Box(state=state)")


@pytest.mark.parametrize(
    ("cuda", "machine", "message"),
    [
        ("13.0", {}, "its CUDA 13 needs driver 580 or later, and this one is 535.183.01"),
        ("12.8", {}, "needs driver 525 or later. This one is 535.183.01, yet CUDA didn't start"),
        ("13.0", {"failure": "Driver/library version mismatch"}, "580 or later, and nvidia-smi f"),
        (None, {}, "no CUDA. Install torch for CUDA 13, which needs driver 580 or later"),
    ],
)
def test_the_cause_names_the_driver_that_it_takes(nvidia_smi, monkeypatch, cuda, machine, message):
    nvidia_smi(**machine)
    monkeypatch.setattr("torch.version.cuda", cuda)
    assert message in idle_gpu.explain("pytorch")


@pytest.mark.parametrize("hidden", [{"CUDA_VISIBLE_DEVICES": ""}, {"JAX_PLATFORMS": "cpu"}])
def test_a_gpu_that_the_user_hides_is_no_problem(nvidia_smi, monkeypatch, hidden):
    nvidia_smi()
    assert "'jax[cuda13]'" in idle_gpu.explain("jax")
    monkeypatch.setenv(*hidden.popitem())
    assert idle_gpu.explain("jax") is None


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_a_small_workload_gets_a_warning_and_a_mark(lab, nvidia_smi, capsys, framework):
    nvidia_smi()
    assert lab.run(framework, max_global_steps=1) == 0
    assert "can't use this machine's GPU" in capsys.readouterr().err
    assert idle_gpu.MARK in trials.result(lab.trial(framework))["non_standard"]


def test_the_cuda_image_refuses_unless_the_flag_is_given(lab, nvidia_smi, monkeypatch, capsys):
    nvidia_smi()
    monkeypatch.setenv("TIMETRIAL_BUILD_DEVICE", "cuda")
    assert "TIMETRIAL_BUILD_DEVICE=${DEVICE}" in (trials.ROOT / "docker/Dockerfile").read_text()
    assert lab.run("pytorch") == 2
    assert "--allow_cpu" in capsys.readouterr().err
    assert not lab.trial("pytorch").exists()
    assert lab.run("pytorch", allow_cpu=True, max_global_steps=1) == 0
    assert idle_gpu.MARK in trials.result(lab.trial("pytorch"))["non_standard"]


def test_the_official_workload_is_refused():
    with pytest.raises(UsageError, match="--allow_cpu"):
        idle_gpu.refuse_if_needed("No driver.", FINEWEBEDU_LM, allow_cpu=False)


@pytest.mark.slow
def test_bench_refuses_it_too(lab, nvidia_smi, capsys):
    nvidia_smi()
    flags = ["--workload=finewebedu_lm", "--framework=jax", f"--output_dir={lab.path}"]
    assert dispatch.main(["bench", *flags]) == 2
    assert "driver 580" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("variables", "ids"),
    [
        ({}, None),
        (
            {"SLURM_LOCALID": 0, "SLURM_STEP_TASKS_PER_NODE": "1(x2)", "SLURM_NODEID": 1},
            [0, 1, 2, 3],
        ),
        ({"SLURM_LOCALID": 2, "SLURM_STEP_TASKS_PER_NODE": "4(x2)"}, [2]),
        ({"SLURM_LOCALID": 1, "SLURM_STEP_TASKS_PER_NODE": "4(x2),2", "SLURM_NODEID": 2}, [2, 3]),
        ({"SLURM_LOCALID": 1, "SLURM_TASKS_PER_NODE": "2", "SLURM_GPUS_PER_TASK": 4}, [0, 1, 2, 3]),
        ({"SLURM_LOCALID": 0, "SLURM_TASKS_PER_NODE": "1", "JAX_LOCAL_DEVICE_IDS": "2"}, None),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": 0, "OMPI_COMM_WORLD_LOCAL_SIZE": 1}, [0, 1, 2, 3]),
    ],
)
def test_a_launchers_processes_share_all_of_a_hosts_gpus(
    lab, nvidia_smi, monkeypatch, variables, ids
):
    def initialize(address, count, index, local_device_ids=None, **unused):
        raise KeyboardInterrupt(asked.append(local_device_ids))

    asked = []
    nvidia_smi()
    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    lab.run("jax", coordinator_address="127.0.0.1:1", num_processes=2, process_id=0)
    assert asked == [ids]


@pytest.mark.slow
def test_run_bench_and_plan_have_one_pool(lab):
    name = "XLA_PYTHON_CLIENT_MEM_FRACTION"
    plugin = plugin_kit.write(lab.path, "jax", f"import os; seen.append(os.environ['{name}'])")
    assert lab.run("jax", submission_path=plugin, max_global_steps=1) == 0
    assert [float(share) for share in plugin_kit.seen] == [jax_gpus.pool_share()] == [0.9]
    assert name not in launching._environment(None, "tpu", None) | os.environ


@pytest.mark.parametrize(
    "holder", ["{'in': state}", *(pytest.param(h, marks=pytest.mark.slow) for h in HOLDERS)]
)
def test_a_jax_resume_never_holds_two_sets_of_weights_or_state(lab, monkeypatch, holder):
    extra = f"""
        from types import SimpleNamespace as Box

        def init_optimizer_state(workload, model_params, model_state, hyperparameters, rng):
            state = jax.tree.map(jnp.ones_like, model_params)
            return {holder}

        def step(workload, held, params, batch, rng):
            state = jax.tree.map(jnp.negative, params)
            if isinstance(held, Box):
                held.state = state
            elif len(held) == 1:
                held["in" if isinstance(held, dict) else 0] = state
            else:
                held = state
            return held, jax.tree.map(jnp.sin, params)
    """
    flags = {"submission_path": plugin_kit.write(lab.path, "jax", extra), "resume_last_run": True}
    flags["workload"] = lab.workload(model={"vocab_size": 263})
    assert lab.run("jax", max_global_steps=1, **flags) == 0

    def tables():
        return sum(array.shape == (263, 16) for array in jax.live_arrays())

    def put_together(*arguments, original=jax_files._put_together):
        array = original(*arguments)
        counts.append(tables() - left_over)
        return array

    monkeypatch.setattr(jax_files, "_put_together", put_together)
    gc.collect()
    counts, left_over = [], tables()
    assert lab.run("jax", max_global_steps=2, **flags) == 0
    assert max(counts) == 2
