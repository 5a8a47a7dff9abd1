"""What only an NVIDIA GPU can show. `make test-gpu` runs these."""

import dataclasses
import subprocess
import sys

import models
import pytest
import trials
from trials import FRAMEWORKS

from timetrial.runners.trials.checks import precision_check
from timetrial.workloads.precision import EVAL_MODES

pytestmark = pytest.mark.gpu
SHAPE = dataclasses.replace(models.SMALL, width=256, heads=2, mlp_width=512, context=128)


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return request.param


def gradients(framework, **execution):
    is_tuned = execution.get("attention") != "reference"
    workload = models.build(framework, SHAPE, torch_compile=is_tuned, **execution)
    params = workload.with_weights(models.reference_weights(SHAPE, 0))[0]
    batch = workload.to_device(models.batch(SHAPE, 8, 0))
    _, logits, by_name = models.forward_and_backward(workload, params, batch)
    assert logits.shape == (8, 128, 251)  # The head's padding doesn't show.
    return by_name


@pytest.mark.parametrize("mode", EVAL_MODES)
def test_the_measured_error_is_in_the_modes_band(framework, mode):
    workload = models.build(framework, SHAPE, precision=mode)
    precision_check.audit_model(workload)
    measured = precision_check.measure(workload)
    assert measured["in_band"], measured
    if mode == "bf16":
        assert measured["attention_kernel"] in ("sdpa_flash", "sdpa_cudnn", "cudnn")


@pytest.mark.parametrize(("mode", "tolerance"), [("fp32", 1e-4), ("tf32", 5e-3), ("bf16", 5e-2)])
def test_the_tuned_path_gives_the_reference_paths_gradients(framework, mode, tolerance):
    exact = gradients(framework, precision="fp32", attention="reference")
    assert models.distance(gradients(framework, precision=mode), exact) < tolerance


@pytest.mark.slow
@pytest.mark.parametrize("mode", EVAL_MODES)
def test_the_baseline_reaches_the_target_compiled(lab, sotu_data, framework, mode):
    flags = {"workload": "sotu_lm", "batch_size": None, "max_global_steps": None}
    flags |= {"data_dir": sotu_data, "torch_compile": True}
    assert lab.run(framework, precision=mode, eval_every_steps=20, **flags) == 0
    result = trials.result(lab.trial(framework, workload="sotu_lm"))
    assert result["status"] == "reached"
    assert result["provenance"]["execution"]["compile"] is True


def test_tf32_turned_off_behind_the_frameworks_back_is_noticed(lab):
    flags = lab.flags("pytorch", precision="tf32", torch_compile=False)
    ran = trials.timetrial("run", *flags, env={"NVIDIA_TF32_OVERRIDE": "0"})
    assert "a tf32 matmul (tf32) has a relative error" in ran.stderr


@pytest.mark.slow
def test_a_deterministic_run_resumes_exactly(lab, framework):
    def run(name, steps):
        flags = {"experiment_name": name, "max_global_steps": steps, "precision": "bf16"}
        flags = lab.flags(framework, deterministic=True, resume_last_run=True, **flags)
        assert trials.timetrial("run", *flags).returncode == 0
        return trials.losses(lab.trial(framework, name))

    run("resumed", 5)
    assert run("resumed", 15) == run("whole", 15)


@pytest.mark.parametrize("baseline", ["adamw", "muon", "shampoo"])
def test_ddp_over_nccl_gives_one_gpus_losses(lab, baseline):
    import torch

    ranks = min(2, torch.cuda.device_count())
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}"]
    torchrun += ["--standalone", "--local-addr=127.0.0.1"]
    script = trials.ROOT / "runners" / "submission_runner.py"
    flags = lab.flags("pytorch", submission_path=baseline, experiment_name="ddp")
    subprocess.run([*torchrun, script, *flags], check=True)
    assert lab.run("pytorch", submission_path=baseline) == 0
    alone = trials.losses(lab.trial("pytorch"))
    assert trials.losses(lab.trial("pytorch", "ddp")) == pytest.approx(alone, abs=1e-3)
