"""`plan` and `bench` on the families beside the language model, with no data."""

import json

import laid_out
import plans
import pytest
import trials

from timetrial.workloads import families

OFFICIAL = [name for name in families.groups()["algoperf"] if name != "finewebedu_lm"]
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", OFFICIAL)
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


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(
    "name", ["mni_unet", "b3db_gnn", "cmudict_transformer", "digits_deepspeech"]
)
def test_jax_compiles_for_four_a100s(name):
    record, _ = plans.plan(
        "--topology=a100-40gb:4", "--precision=bf16", workload=f'base = "{name}"'
    )
    assert record["metrics"]["fits"] == 1 and record["metrics"]["train_flops"] > 0


@pytest.mark.parametrize("name", ["mnist_vit", "b3db_gnn"])
def test_bench_measures_made_up_batches(name, tmp_path):
    flags = ("--framework=pytorch", "--precision=bf16", "--steps=2", "--repeats=1")
    done = trials.timetrial("bench", f"--workload={name}", *flags, f"--output_dir={tmp_path}")
    assert done.returncode == 0, done.stderr
    (record,) = (json.loads(path.read_text()) for path in tmp_path.glob("*.record.json"))
    assert record["dimensions"]["data"] == "synthetic" and record["unit"] == "examples"
    assert record["metrics"]["tokens_per_sec"] > 0 < record["metrics"]["eval_tokens_per_sec"]


@pytest.mark.parametrize(
    ("name", "multiply_adds"), [("imagenet_resnet", 4.09e9), ("imagenet_vit", 4.57e9)]
)
def test_flops_are_counted_from_the_model(name, multiply_adds):
    """A step is about three forward passes."""
    workload = laid_out.build(name, "jax")
    flops = sum(each.flops for each in workload.operators()) / workload.audited_rows
    assert flops == pytest.approx(6 * multiply_adds, rel=0.02)
