"""What JAX's real GPU compiler makes of the model, with no GPU."""

import json
import re

import own_workloads
import plans
import pytest
from trials import ROOT

from timetrial.benchmarks.plan import costs
from timetrial.workloads.families.lm.config import LmConfig

pytestmark = [pytest.mark.gpu_compiler, pytest.mark.slow]

GIB = 2**30
A100S = "--topology=a100-40gb:4"
OFFICIAL = 'base = "finewebedu_lm"'
ADAMW = (ROOT / "submissions/adamw/jax/submission.py").read_text()
# Compiles a small step as `plan` does, and prints each backend's program.
PROGRAMS = """
import dataclasses, json, sys
from timetrial.benchmarks.plan.topology import Topology
with Topology.parse("a100-40gb:4").attached():
    from timetrial.benchmarks.plan import sizer_jax
    from timetrial.runners.plugins import plugin_source, loading
    from timetrial.workloads import registry
    from timetrial.workloads.execution import Execution
    from timetrial.workloads.families.lm.workload import SOTU_LM
    from timetrial.workloads.families.lm.config import LmConfig
    shape = LmConfig(int(sys.argv[2]), width=256, heads=2, layers=1, mlp_width=256, context=512)
    task = dataclasses.replace(SOTU_LM, config=shape)
    workload = registry.build(task, "jax", Execution(sys.argv[1]))
    plugin = loading.load(plugin_source.locate("adamw", "jax"))
    lowered = sizer_jax.Training(workload, plugin).lower(12)
    options = [{"xla_gpu_enable_triton_gemm": triton} for triton in (True, False)]
    print(json.dumps([lowered.compile(each).as_text() for each in options]))
"""
# A matmul of the model's, and one that a plug-in writes with no precision of its own.
KERNELS = """
import sys
from timetrial.benchmarks.plan.topology import Topology
with Topology.parse("a100-40gb:1").attached():
    import jax
    from timetrial.benchmarks.plan import program
    from timetrial.workloads import jax_devices, registry
    from timetrial.workloads.families.lm.jax import matmul
    workload = registry.get_workload("sotu_lm", "jax", sys.argv[1])
    x = jax.ShapeDtypeStruct((512, 512), "float32", sharding=jax_devices.replicated_sharding())
    def model(a, b): return matmul.dense(a, b, workload.precision)
    def plugin(a, b): return a @ b
    def high(a, b): return jax.numpy.matmul(a, b, precision="high")
    for function in (model, plugin, high):
        print(*program.gpu_details(jax.jit(function).lower(x, x).compile().as_text())["matmuls"])
"""


def official(mode):
    flags = (A100S, f"--precision={mode}", "--submission_path=nadamw", "--batch_size=64")
    return plans.plan(*flags, workload=OFFICIAL)


def programs(tmp_path, mode, vocabulary):
    done = plans.python("gpu", "-c", PROGRAMS, mode, str(vocabulary), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_official_step_in_bf16_needs_at_most_14_gib_and_reduces_each_gradient_once():
    record, printed = official("bf16")
    metrics = record["metrics"]
    assert 3 * 4 * metrics["parameters"] < metrics["train_memory_bytes"] <= 14 * GIB
    for step in record["train"]["backends"].values():
        (reduction,) = step["fingerprint"]["collectives"]
        assert (reduction["kind"], reduction["dtype"]) == ("all-reduce", "f32")
        assert reduction["bytes"] == pytest.approx(4 * metrics["parameters"], rel=1e-3)
        assert step["matmuls"] == {"bf16": 3 * (4 * 12 + 1)}  # None is repeated.
        assert "cudnn$fmhaSoftmaxBackward" in step["kernels"]
    assert "It fits in JAX's pool of 35.45 GiB" in printed


def test_the_official_step_in_tf32_recomputes_nothing_and_leaves_a_fifth_free():
    record, _ = official("tf32")
    metrics = record["metrics"]
    assert metrics["train_recomputed"] == metrics["eval_recomputed"] == 0
    for name in ("train", "eval", "resume"):
        assert metrics[f"{name}_memory_bytes"] <= 0.8 * metrics["memory_limit_bytes"]
    assert [list(step["matmuls"]) for step in record["train"]["backends"].values()] == [
        ["tf32"]
    ] * 2


@pytest.mark.parametrize(("mode", "expected"), [("tf32", "tf32"), ("fp32", "fp32")])
def test_xlas_own_kernels_have_the_modes_instructions(tmp_path, mode, expected):
    dump = {"XLA_FLAGS": f"--xla_dump_to={tmp_path}"}
    done = plans.python("gpu", "-c", KERNELS, mode, cwd=tmp_path, env=dump)
    assert done.returncode == 0, done.stderr
    found = []
    for name in ("model", "plugin", "high"):
        ptx = "".join(file.read_text() for file in tmp_path.glob(f"*jit_{name}*.ptx"))
        found.append("tf32" if re.search(r"mma\S*tf32", ptx) else "fma.rn.f32" in ptx and "fp32")
    assert found == [expected, expected, "fp32"]
    assert done.stdout.split() == found  # As `plan` reads it from the program.


@pytest.mark.parametrize(("mode", "vocabulary"), [("bf16", 1001), ("tf32", 1024)])
def test_no_program_holds_what_would_fill_a_card(tmp_path, mode, vocabulary):
    shape = LmConfig(vocabulary, width=256, heads=2, layers=1, mlp_width=256, context=512)
    for text in programs(tmp_path, mode, vocabulary):
        entry = text.partition("\nENTRY")[2].partition("\n")[2]
        written = set(re.findall(r"(b?f\d+)\[([\d,]+)\]", entry))
        logits = {dtype for dtype, sizes in written if sizes in ("1536,1024", "1536,1152")}
        assert logits == {"bf16" if mode == "bf16" else "f32"}
        assert not [sizes for _, sizes in written if sizes.endswith(("6,512,512", "2,512,512"))]
        (reduction,) = costs.collectives(text)
        assert reduction["bytes"] == 4 * (shape.param_spec().size + 1)  # And the loss.


def test_a_step_that_is_too_large_gets_a_micro_batch_that_was_compiled_and_fits():
    workload = plans.SMALL.replace("vocab_size = 257", "vocab_size = 262144")
    flags = ("--topology=h100:2", "--batch_size=2048", "--precision=fp32")
    record, printed = plans.plan(*flags, workload=workload)
    assert record["metrics"]["fits"] == 0
    assert record["provenance"]["devices"]["kind"] == "NVIDIA H100 80GB HBM3"
    # A row's logits and their gradient take 256 MiB, of the pool's 71 GiB.
    assert (record["would_fit"]["flag"], record["would_fit"]["value"]) == ("micro_batch_size", 256)
    assert "With --micro_batch_size=256 the step does" in printed


def test_fsdp_splits_the_state_among_gpus_of_several_hosts():
    flags = ("--topology=a100-80gb:16", "--batch_size=16", "--precision=bf16", "--sharding=fsdp")
    record, _ = plans.plan(*flags)
    assert record["train"]["memory"]["arguments"] < 3 * 4 * record["metrics"]["parameters"] / 8
    assert record["metrics"]["fits"] == 1


CNN = """
def split(rows, seed):
    return task.Arrays(inputs=np.ones((rows, 16, 16, 8)), targets=np.zeros(rows, int))

class Net(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x, train):
        for _ in range(2):
            x = nn.relu(nn.BatchNorm(not train)(nn.Conv(64, (3, 3))(x)))
        return nn.Dense(16)(nn.Dropout(0.1, deterministic=not train)(x.mean((1, 2))))
"""


def test_a_users_cnn_is_planned_in_bf16_with_its_gradients_reduced_in_fp32(tmp_path):
    own_workloads.write(tmp_path, "jax", CNN, batch_size=256)
    flags = (A100S, "--precision=bf16", "--submission_path=muon")
    done = plans.run(tmp_path, *flags, workload='base = "tiny.py"')
    assert done.returncode == 0, done.stderr
    (file,) = (tmp_path / "records").iterdir()
    record = json.loads(file.read_text())
    assert record["metrics"]["fits"] and any("cudnn" in name for name in record["train"]["kernels"])
    assert {each["dtype"] for each in record["train"]["fingerprint"]["collectives"]} == {"f32"}
