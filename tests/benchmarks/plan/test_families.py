"""`plan` and `bench` on the families beside the language model, with no data."""

import json

import built_ins
import plans
import pytest
import trials

from timetrial.workloads import families

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "name", ["criteo1tb", "ogbg", "librispeech_conformer", "librispeech_deepspeech"]
)
def test_pytorch_fits_four_a100s_uncompiled_in_the_mode_that_needs_most(name, tmp_path):
    flags = (
        "--framework=pytorch",
        "--topology=a100-40gb:4",
        "--precision=tf32",
        "--notorch_compile",
    )
    done = trials.timetrial("plan", f"--workload={name}", *flags, f"--output_dir={tmp_path}")
    assert done.returncode == 0, done.stderr
    (record,) = (json.loads(path.read_text()) for path in tmp_path.iterdir())
    assert record["metrics"]["fits"] == 1
    assert record["dimensions"]["batch_size"] == families.built_in()[name].batch_size


@pytest.mark.parametrize(
    "workload",
    ['base = "mnist_resnet"', 'base = "finewebedu_lm"\nname = "shallow"\n[model]\nlayers = 1'],
    ids=["with class labels", "with a padded head"],
)
def test_pytorch_plans_the_backward_pass_of_a_compiled_loss(workload, tmp_path):
    (tmp_path / "w.toml").write_text(workload)
    flags = ("--framework=pytorch", "--topology=a100-40gb:4", "--precision=bf16", "--torch_compile")
    flags += (f"--workload={tmp_path / 'w.toml'}", f"--output_dir={tmp_path / 'plan'}")
    done = trials.timetrial("plan", *flags)
    assert done.returncode == 0 and "autograd kernel" not in done.stderr, done.stderr


@pytest.mark.gpu_compiler
def test_jax_compiles_for_four_a100s_with_cudnns_attention():
    workload = 'base = "digits_conformer"\n[model]\nheads = 2'
    record, _ = plans.plan("--topology=a100-40gb:4", "--precision=bf16", workload=workload)
    assert record["metrics"]["fits"] == 1
    assert record["provenance"]["precision"]["attention_kernel"] == "cudnn"
    assert any("fmha" in kernel for kernel in record["train"]["kernels"])


@pytest.mark.parametrize(
    ("name", "framework"), [("mnist_vit", "pytorch"), ("digits_conformer", "jax")]
)
def test_bench_measures_ours_and_plain_on_made_up_batches(
    name, framework, tmp_path, quick_compiles
):
    flags = (f"--framework={framework}", "--precision=fp32", "--steps=2", "--repeats=1")
    flags += ("--skip_evals", "--contenders=ours,plain", f"--output_dir={tmp_path}")
    done = trials.timetrial("bench", f"--workload={name}", *flags)
    assert done.returncode == 0, done.stderr
    records = [json.loads(path.read_text()) for path in tmp_path.glob("*.record.json")]
    assert [(each["status"], each["reason"]) for each in records] == [("ok", None)] * 2
    assert {(each["dimensions"]["data"], each["unit"]) for each in records} == {
        ("synthetic", "examples")
    }
    (flops,) = {each["samples"][0]["flops_per_token"] for each in records}
    assert flops > 1e6


@pytest.mark.parametrize(
    ("name", "multiply_adds"), [("imagenet_resnet", 4.09e9), ("imagenet_vit", 4.57e9)]
)
def test_flops_are_counted_from_the_model(name, multiply_adds):
    """A step is about three forward passes."""
    workload = built_ins.build(name, "jax")
    flops = sum(each.flops for each in workload.operators()) / workload.audited_rows
    assert flops == pytest.approx(6 * multiply_adds, rel=0.02)
