"""What the real TPU compiler makes of a small model."""

import json
from pathlib import Path

import plans
import pytest
from trials import ROOT

pytestmark = [pytest.mark.tpu_compiler, pytest.mark.slow]

V6E_BF16 = ("--topology=v6e:2x2", "--precision=bf16")
HELD = json.loads(Path(__file__).with_name("sharded_step.json").read_text())
ADAMW = (ROOT / "submissions/adamw/jax/submission.py").read_text()
NAIVE_CAST = """
import jax.numpy as jnp
from timetrial.workloads.families.lm.jax import matmul

matmul._mixed_matmul = lambda _, axes, x, w: jnp.tensordot(x, w.astype(jnp.bfloat16), axes)
"""
# In AlgoPerf's style: its own mesh and gradient, a loss read back for the log, nothing donated.
THIRD_PARTY = """
import jax, jax.numpy as jnp
from algoperf import jax_sharding_utils, spec

EVERYWHERE = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("batch",)), jax.P())

def get_batch_size(workload_name):
    return 16

def data_selection(workload, input_queue, *unused):
    return next(input_queue)

def init_optimizer_state(workload, model_params, model_state, hyperparameters, rng):
    rate = jnp.float32(hyperparameters.learning_rate)
    return {"history": jnp.zeros((2**10, 2**12, 2**12)), "name": "sgd"}, lambda: rate

def update_params(workload, current_param_container, batch, optimizer_state, rng, **unused):
    state, rate = optimizer_state

    def loss(params, batch):
        logits, _ = workload.model_fn(params, batch, None, spec.ForwardPassMode.TRAIN, rng, True)
        return workload.loss_fn(batch["targets"], logits)["summed"]

    def step(params, batch):
        value, gradients = jax.value_and_grad(loss)(params, batch)
        return value, jax.tree.map(lambda p, g: p - rate() * g, params, gradients)

    shardings = (EVERYWHERE, jax_sharding_utils.get_batch_dim_sharding())
    value, params = jax.jit(step, in_shardings=shardings)(current_param_container, batch)
    if workload.metrics_logger is not None:
        workload.metrics_logger.append_scalar_metrics({"loss": value.item()}, 0)
    return (state | {"history": state["history"] + value}, rate), params, None
"""


def reduced_bytes(record):
    collectives = record["train"]["fingerprint"]["collectives"]
    sizes = {}
    for each in collectives:
        if each["kind"] in ("all-reduce", "reduce-scatter"):
            sizes[each["dtype"]] = sizes.get(each["dtype"], 0) + each["bytes"]
    return sizes


def assert_gradients_are_reduced_in_fp32(record):
    sizes = reduced_bytes(record)
    assert set(sizes) == {"f32"}
    assert sizes["f32"] >= 4 * record["metrics"]["parameters"]


def assert_is_the_held_step(record):
    found, held = record["train"]["fingerprint"], HELD[record["dimensions"]["precision"]]
    advice = f"If the change is meant, put this in sharded_step.json: {json.dumps(found)}"
    assert found["flops"] == pytest.approx(held["flops"], rel=0.02), advice
    assert found["bytes_accessed"] == pytest.approx(held["bytes_accessed"], rel=0.02), advice
    assert found["collectives"] == held["collectives"], advice


@pytest.mark.parametrize("chip", ["v5e", "v6e"])
@pytest.mark.parametrize(
    ("mode", "precision", "kernel"),
    [("fp32", "highest", "xla"), ("tf32", "high", "xla"), ("bf16", "default", "splash")],
)
def test_each_mode_gets_its_matmuls_its_kernel_and_an_fp32_reduction(chip, mode, precision, kernel):
    record, _ = plans.plan(f"--topology={chip}:2x2", f"--precision={mode}")
    train = record["train"]
    assert record["metrics"]["fits"] == 1
    assert record["provenance"]["precision"]["attention_kernel"] == kernel
    if mode == "bf16":
        assert train["kernels"] == ["splash_mha_dkv_no_residuals", "splash_mha_fwd_residuals"]
    else:
        assert train["kernels"] == []
    assert list(train["matmuls"]) == [precision]
    assert list(record["eval"]["matmuls"]) == ["highest"]
    assert_gradients_are_reduced_in_fp32(record)
    if chip == "v6e":
        assert_is_the_held_step(record)


def test_a_naive_cast_to_bf16_is_caught():
    record, printed = plans.plan(*V6E_BF16, plugin=ADAMW + NAIVE_CAST)
    assert "all-reduce in bf16" in printed
    with pytest.raises(AssertionError):
        assert_gradients_are_reduced_in_fp32(record)


def test_the_record_accounts_for_the_memory():
    record, printed = plans.plan(*V6E_BF16)
    assert (record["kind"], record["dimensions"]["topology"]) == ("plan", "v6e:2x2")
    assert record["provenance"]["devices"]["count"] == 4
    assert "libtpu" in record["provenance"]["packages"]
    assert all(value > 0 for name, value in record["metrics"].items() if "eval_temp" not in name)
    # Weights and two moments go in, and are donated. The moments stay in memory during an eval.
    weights, memory = 4 * record["metrics"]["parameters"], record["train"]["memory"]
    assert memory["arguments"] == pytest.approx(3 * weights, rel=0.05)
    assert memory["outputs"] < 0.01 * weights
    assert record["eval"]["memory"]["resident"] == pytest.approx(2 * weights, rel=0.01)
    assert "It fits" in printed


def test_losing_the_batch_sharding_trips_the_fingerprint():
    plugin = f"""{ADAMW}
from timetrial.workloads import jax_devices

def data_selection(workload, input_queue, *unused):
    return jax_devices.replicate(next(input_queue))
"""
    # In fp32, since in bf16 the attention kernel's shard_map would split the batch again.
    record, _ = plans.plan("--topology=v6e:2x2", "--precision=fp32", plugin=plugin)
    assert record["metrics"]["train_flops"] > 3 * HELD["fp32"]["flops"]
    with pytest.raises(AssertionError, match="sharded_step"):
        assert_is_the_held_step(record)


def test_fsdp_splits_muons_state_and_still_reduces_in_fp32():
    flags = ("--sharding=fsdp", "--remat", "--micro_batch_size=1", "--submission_path=muon")
    record, _ = plans.plan(*V6E_BF16, *flags)
    weights = 4 * record["metrics"]["parameters"]
    assert record["train"]["memory"]["arguments"] < 3 * weights / 4
    assert set(reduced_bytes(record)) == {"f32"}


def test_a_third_party_step_that_is_too_large_is_a_result():
    flags = ("--topology=v5e:2x2", "--tuning_search_space=adamw")
    record, printed = plans.plan(*flags, plugin=THIRD_PARTY)
    assert record["dimensions"]["batch_size"] == 16
    assert record["metrics"]["fits"] == 0
    assert record["metrics"]["train_memory_bytes"] >= 64 * 2**30
    assert not record["eval"]["fits"]
    assert "It doesn't fit in a chip's 15.75 GiB" in printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--topology=v6e:3x3"], "libtpu has no slice v6e:3x3"),
        (["--topology=v4:2x2x1", "--batch_size=6"], "doesn't divide among 4 devices"),
    ],
)
def test_what_the_slice_cant_do_is_refused(tmp_path, flags, message):
    done = plans.run(tmp_path, *flags)
    assert done.returncode == 2
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1
