"""The families as they are arranged for GPUs, on two CPU devices and in the GPU's compiler."""

import json
import os
import subprocess
import sys

import plans
import pytest
import trials

pytestmark = pytest.mark.slow

#: Prints a gradient's errors against the CPU's in fp32, as arranged for a GPU and for a CPU.
ON_TWO_DEVICES = """
import json, sys
import jax, built_ins, models

def gradients(name, mode, for_gpu):
    shape = {"features": 0, "samples": 4000} if "speech" in name else {}
    workload = built_ins.build(name, "jax", shape, precision=mode)
    workload.platform = "gpu" if for_gpu else "cpu"
    model = workload.with_weights(built_ins.reference_weights(workload, 0))
    batch = workload.to_device(workload.sample(4, devices=2))

    def loss(params, state, batch):
        model = (params, state)
        outputs = built_ins.outputs_of(workload, model, batch, built_ins.TRAIN, dropout_rate=0.1)
        return built_ins.mean_loss(workload, outputs, batch)

    step = jax.jit(jax.grad(loss)).lower(*model, batch).compile()
    return jax.device_get(built_ins.flat(step(*model, batch))), step.as_text()

name, mode = sys.argv[1:]
(found, text), (exact, _) = gradients(name, mode, True), gradients(name, "fp32", False)
on_cpu = exact if mode == "fp32" else gradients(name, mode, False)[0]
errors = [float(models.distance(each, exact)) for each in (found, on_cpu)]
print(json.dumps({"errors": errors, "gathers": "all-gather" in text}))
"""


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("mnist_vit", "fp32"),
        ("digits_deepspeech", "fp32"),
        ("b3db_gnn", "fp32"),
        ("mni_unet", "bf16"),
    ],
)
@pytest.mark.usefixtures("quick_compiles")
def test_the_gpus_arrangement_has_the_same_gradients_and_gathers_nothing(name, mode):
    support = str(trials.ROOT / "tests" / "support")
    path = os.pathsep.join(filter(None, (support, os.environ.get("PYTHONPATH"))))
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": path}
    command = [sys.executable, "-P", "-c", ON_TWO_DEVICES, name, mode]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    for_gpu, for_cpu = found["errors"]
    assert for_gpu < 1e-5 + 1.5 * for_cpu and not found["gathers"]


def planned(workload, *flags):
    record, _ = plans.plan("--topology=a100-40gb:4", "--precision=bf16", *flags, workload=workload)
    return record


@pytest.mark.gpu_compiler
def test_cudnn_gets_bf16_for_every_convolution_and_the_devices_add_in_fp32():
    step = planned('base = "mnist_resnet"')["train"]
    assert step["convolutions"].keys() == {"bf16"}
    assert {"cudnn$convBackwardFilter", "cudnn$convBackwardInput"} <= set(step["kernels"])
    assert {each["dtype"] for each in step["fingerprint"]["collectives"]} == {"f32"}


@pytest.mark.gpu_compiler
def test_the_vits_step_writes_bf16_and_takes_about_pytorchs_memory(tmp_path):
    workload = 'base = "imagenet_vit"\nname = "shallow"\n[model]\nlayers = 3'
    record = planned(workload)
    with_cublas = record["train"]["backends"]["cublas"]
    # Only the gradients of the weights: six in a block, and three around the blocks.
    assert with_cublas["matmul_results"]["f32"] == 6 * 3 + 3
    assert with_cublas["matmuls"].keys() == {"bf16"}

    (tmp_path / "vit.toml").write_text(workload)
    flags = ("--framework=pytorch", "--topology=a100-40gb:4", "--precision=bf16")
    flags += (f"--workload={tmp_path / 'vit.toml'}", f"--output_dir={tmp_path / 'plan'}")
    assert trials.timetrial("plan", *flags).returncode == 0
    (theirs,) = (json.loads(path.read_text()) for path in (tmp_path / "plan").iterdir())
    ours, theirs = (each["metrics"]["train_memory_bytes"] for each in (record, theirs))
    assert ours <= 1.2 * theirs
