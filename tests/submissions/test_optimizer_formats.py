"""`--state_precision` and `--weight_precision`, and plug-ins that cast the weights themselves."""

import cluster_kit
import jax
import jax.numpy as jnp
import numpy as np
import optax
import own_workloads
import plugin_kit
import pytest
import resume_kit
import torch
import trials
from trials import SLOW_IN_JAX

from timetrial.runners.commands import run_flags
from timetrial.runners.sweeps import request
from timetrial.submissions import jax_formats, optimizer_formats, pytorch_formats

FUNCTIONS = "get_batch_size, init_optimizer_state, data_selection, update_params, prepare_for_eval"
NARROW = {"state_precision": "8bit", "weight_precision": "bf16_stochastic"}


def spread(shape, is_signed=True):
    """Numbers over ten decades, and a block of zeros."""
    rng = np.random.default_rng(0)
    x = (rng.normal(size=shape) * 10 ** rng.uniform(-10, 0, shape)).astype(np.float32)
    x.flat[256:512] = 0
    return x if is_signed else abs(x)


def through_pytorch(x, name):
    return pytorch_formats.widen(pytorch_formats.narrow(torch.tensor(x), name)).numpy()


@pytest.mark.parametrize("is_signed", [False, True])
def test_the_code_is_torchaos_but_keeps_a_second_moment_above_zero(is_signed):
    theirs = pytest.importorskip("torchao.optim.quant_utils")
    x = spread((64, 256), is_signed)
    levels = torch.tensor(theirs.create_dynamic_map(is_signed))
    shares, scales = theirs.scale_tensor(torch.tensor(x), 256)
    codes = theirs.quantize_8bit_with_qmap(shares, levels)
    lost = (codes == 0) & torch.tensor(x > 0) & (not is_signed)
    assert is_signed or lost.sum() > 1000
    expected = theirs.dequant_with_qmap(codes + lost, levels, scales)
    np.testing.assert_allclose(through_pytorch(x, "8bit"), expected, rtol=1e-6)


@pytest.mark.parametrize("name", ["bf16", "8bit"])
def test_both_frameworks_narrow_alike(name):
    x = np.concatenate([spread((37, 71)), spread((37, 71), is_signed=False)])
    x[-1, -1] = np.nan
    found = jax.jit(lambda x: jax_formats.widen(jax_formats.narrow(x, name)))(x)
    np.testing.assert_array_equal(found, through_pytorch(x, name))
    assert np.isnan(found[-1, -1]) and np.isfinite(found[:-4]).all()


def test_a_channels_last_tensor_keeps_its_strides():
    x = torch.tensor(spread((8, 5, 3, 7))).contiguous(memory_format=torch.channels_last)
    found = pytorch_formats.widen(pytorch_formats.narrow(x, "8bit"))
    assert found.stride() == x.stride()
    np.testing.assert_array_equal(found, through_pytorch(x.contiguous().numpy(), "8bit"))


def adam_in_pytorch(name, gradients):
    model = torch.nn.ParameterList([torch.zeros(gradients.shape[1:])])
    optimizer = torch.optim.Adam(model.parameters(), 1.0, fused=True)
    for gradient in gradients:
        model[0].grad = torch.tensor(gradient)
        pytorch_formats.OPERATIONS.update(lambda: optimizer.step() or (0, model), model, name, True)
    state = optimizer.state[model[0]]
    return model[0].detach().numpy(), [state["exp_avg"], state["exp_avg_sq"]]


def adam_in_jax(name, gradients):
    optimizer, p = optax.adam(1.0), jnp.zeros(gradients.shape[1:])
    update, state = jax_formats.with_narrow_state(optimizer.update, optimizer.init(p), name)
    step = jax.jit(update)
    for gradient in gradients:
        change, state = step(gradient, state)
        p += change
    return np.asarray(p), [state[0].mu, state[0].nu]


@pytest.mark.parametrize(("name", "size"), [("bf16", 2 * 4096), ("8bit", 4096 + 4 * 16)])
def test_adams_state_is_narrow_and_a_stale_small_gradient_takes_no_leap(name, size):
    gradients = np.zeros((5, 4096), np.float32)
    gradients[0] = 1e-4  # Its mean has a code, and its square is below the least one.
    gradients[:, ::2] = np.random.default_rng(0).normal(size=(5, 2048))
    found = [adam(name, gradients) for adam in (adam_in_pytorch, adam_in_jax)]
    for weights, moments in found:
        assert 4 < abs(weights).max() < 5.5  # Five steps of about the learning rate.
        for held in moments:
            assert held.values.nbytes + getattr(held.scales, "nbytes", 0) == size
    assert np.median(abs(found[0][0] - found[1][0])) < 1e-4


def test_a_step_within_a_step_sees_wide_state_and_a_copy_of_the_weights_stays_wide():
    class Outer(torch.optim.SGD):
        def step(self):
            super().step()
            for p, state in self.state.items():
                state |= {"z": p.detach().clone(), "list": [2 * state["momentum_buffer"]]}

    model = torch.nn.ParameterList([torch.zeros(9)])
    torch.optim.SGD(model.parameters())  # Now the base class's step calls the hooks too.
    optimizer, model[0].grad = Outer(model.parameters(), momentum=0.5), torch.ones(9)
    for _ in range(2):
        pytorch_formats.OPERATIONS.update(optimizer.step, model, "bf16", True)
    state = optimizer.state[model[0]]
    assert state["z"].dtype == torch.float32
    assert pytorch_formats.widen(state["list"][0]).tolist() == [3] * 9


def test_a_skipped_first_step_is_not_taken_for_a_lack_of_state():
    model = torch.nn.Linear(2, 2)
    assert pytorch_formats.OPERATIONS.update(lambda: (0, model), model, "bf16", False)[1] is None


@pytest.mark.parametrize(
    ("name", "gain"), [("bf16", 0), ("bf16_stochastic", 0.05), ("bf16_kahan", 0.05)]
)
def test_small_updates_are_lost_only_by_rounding_to_the_nearest(name, gain):
    params = [np.ones((40, 50), np.float32)] * 2
    model = torch.nn.ParameterList(map(torch.tensor, params))
    operations = (pytorch_formats.OPERATIONS, jax_formats.OPERATIONS)
    kept = [each.new_remainders(own) for each, own in zip(operations, (model, params), strict=True)]
    for step in range(50):
        key = np.array([2**32 - 1, step], np.uint32)
        torch._foreach_add_([p.data for p in model], 0.001)
        _, kept[0] = operations[0].round_weights(model, kept[0], name, key)
        params = [np.asarray(p) + np.float32(0.001) for p in params]
        params, kept[1] = operations[1].round_weights(params, kept[1], name, key)
    found = torch.stack(list(model)).detach()
    np.testing.assert_array_equal(found, params)
    assert torch.equal(found, found.bfloat16().float())
    whole = found + torch.stack(kept[0])
    assert whole.mean().item() - 1 == pytest.approx(gain, abs=1e-3)
    assert torch.equal(*found) == (name != "bf16_stochastic")


def test_stochastic_rounding_keeps_what_is_exact_or_no_number():
    x = np.array([0, -1.5, np.inf, -np.inf, 0], np.float32)
    x.view(np.uint32)[-1] = 0x7FFFFFFF  # A GPU's NaN, which a carry would turn into a zero.
    stream = optimizer_formats.stream_of(np.array([1, 2], np.int32), 0)
    np.testing.assert_array_equal(pytorch_formats.rounded(torch.tensor(x), stream.item()), x)
    np.testing.assert_array_equal(jax.jit(jax_formats.rounded)(x, stream), x)


def test_each_format_is_an_experiment_of_its_own():
    flags = ["--workload=sotu_lm", "--submission_path=adamw", "--state_precision=fp32,8bit"]
    options = run_flags.parse([*flags, "--weight_precision=fp32,bf16_kahan"])
    assert [each.options.experiment_name for each in request.requests_of(options)] == [
        "adamw_fp32",
        "adamw_fp32_weight_bf16_kahan",
        "adamw_fp32_state_8bit",
        "adamw_fp32_state_8bit_weight_bf16_kahan",
    ]


def from_optimizer(folder, framework, arguments, extra=""):
    path = folder / "mine.py"
    path.write_text(
        f"import {'torch' if framework == 'pytorch' else 'jax, optax'}\n"
        f"from timetrial.submissions.{framework}_recipe import from_optimizer\n"
        f"{FUNCTIONS} = from_optimizer({arguments})\n{extra}"
    )
    return path


def test_what_would_not_be_applied_is_refused(lab, capsys):
    by_hand = plugin_kit.write(lab.path, "pytorch")
    stateless = from_optimizer(lab.path, "pytorch", "torch.optim.SGD")
    for flags, message in (
        ({"state_precision": "4bit"}, "Choose from: fp32, bf16, 8bit"),
        ({"hparams": "state_precision=bf16", "tuning_ruleset": None}, "Pass --state_precision"),
        ({"submission_path": by_hand, "weight_precision": "bf16"}, "use --weight_precision"),
        ({"submission_path": stateless, "state_precision": "bf16"}, "has no state for"),
    ):
        assert lab.run("pytorch", overwrite=True, **flags) == 2
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_jax_step_without_state_is_refused(lab, capsys):
    plugin = from_optimizer(lab.path, "jax", "optax.sgd")
    assert lab.run("jax", submission_path=plugin, state_precision="bf16") == 2
    assert "has no state for --state_precision=bf16" in capsys.readouterr().err


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("framework", "baseline", "state", "weights"),
    [
        ("pytorch", "muon", "8bit", "bf16_stochastic"),
        slow("pytorch", "adamw", "bf16", "bf16_kahan"),
        slow("pytorch", "nadamw", "8bit", "bf16"),
        slow("pytorch", "schedule_free_adamw", "8bit", "bf16_kahan"),
        slow("pytorch", "shampoo", "bf16", "bf16_kahan"),
        slow("pytorch", "ademamix", "8bit", "bf16"),
        slow("jax", "soap", "bf16", "bf16"),
        slow("jax", "muon", "bf16", "bf16_stochastic"),
        slow("jax", "schedule_free_adamw", "8bit", "bf16_kahan"),
    ],
)
def test_a_baseline_trains_in_the_formats_and_resumes(lab, framework, baseline, state, weights):
    workload = lab.workload(model={"mlp_width": 128})
    flags = {"submission_path": baseline, "workload": workload}
    formats = {"state_precision": state, "weight_precision": weights}
    resume_kit.assert_resumes_exactly(lab, framework, from_steps=[5], **flags, **formats)
    result = trials.result(lab.trial(framework))
    assert result["provenance"]["execution"].items() >= formats.items()
    assert result["non_standard"] == ["tiny is a custom workload"]
    for other in ({}, formats | {"state_precision": "fp32"}):
        assert lab.run(framework, resume_last_run=True, **flags, **other) == 2
    if framework == "pytorch":
        assert lab.run(framework, experiment_name="wide", **flags) == 0
        found, wide = (trials.losses(lab.trial(framework, name)) for name in ("run", "wide"))
        assert found[10] != wide[10]
        assert found[1] - found[10] == pytest.approx(wide[1] - wide[10], rel=0.1)


CASTS = {
    "pytorch": (
        "lambda model, lr: torch.optim.Adam(model.bfloat16().parameters(), lr), lr=0.05",
        "",
    ),
    "jax": (
        "optax.adam, learning_rate=0.05",
        """
plain = update_params
def update_params(current_param_container, **rest):
    params = jax.tree.map(lambda p: p.astype("bfloat16"), current_param_container)
    return plain(current_param_container=params, **rest)
""",
    ),
}


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
@pytest.mark.parametrize("is_own", [False, slow(True)])
def test_a_plug_in_that_casts_the_weights_runs_and_is_labelled(lab, framework, is_own):
    flags = {"submission_path": from_optimizer(lab.path, framework, *CASTS[framework])}
    flags |= {"workload": own_workloads.write(lab.path, framework)} if is_own else {"remat": True}
    resume_kit.assert_resumes_exactly(lab, framework, from_steps=[5], **flags)
    result, losses = trials.result(lab.trial(framework)), trials.losses(lab.trial(framework))
    assert result["non_standard"] == ["tiny is a custom workload"]
    assert result["provenance"]["precision"]["own_bf16_weights"]
    assert losses[10] < losses[1]


def test_a_cast_does_not_excuse_other_changes_before_the_clock(lab):
    cast = "model.bfloat16().embed_tokens.weight.data.mul_(2)"
    arguments = f"lambda model, lr: ({cast}, torch.optim.SGD(model.parameters(), lr))[1]"
    plugin = from_optimizer(lab.path, "pytorch", arguments)
    assert lab.run("pytorch", submission_path=plugin, max_global_steps=1) == 0
    marks = trials.result(lab.trial("pytorch"))["non_standard"]
    assert "the weights changed before the clock started" in marks


@pytest.mark.slow
def test_two_ranks_keep_the_same_weights(lab):
    casts = from_optimizer(lab.path, "pytorch", *CASTS["pytorch"])
    (launcher,) = cluster_kit.torchrun(
        lab.flags("pytorch", **NARROW),
        lab.flags("pytorch", experiment_name="cast", submission_path=casts),
    )
    assert launcher.returncode == 0, launcher.stdout
    for name in ("run", "cast"):
        _, (first, second), evals = resume_kit.ending(lab.trial("pytorch", name))
        assert first == second and float(evals[-1][-1]) < float(evals[0][-1])


@pytest.mark.slow
def test_fsdp_on_two_devices_trains_in_the_formats_as_one_device_does(lab):
    flags = {"workload": lab.workload(model={"mlp_width": 128}), "max_global_steps": 5, **NARROW}
    split = lab.flags("jax", experiment_name="split", sharding="fsdp", **flags)
    env = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_LOG_COMPILES": "1"}
    ran = trials.timetrial("run", *split, env=env)
    assert ran.returncode == 0, ran.stderr[-2000:]
    for program in ("_update", "_round_weights"):  # A second compilation would be on the clock.
        assert ran.stderr.count(f"Compiling jit({program})") == 1
    assert lab.run("jax", **flags) == 0
    found, expected = (trials.losses(lab.trial("jax", name)) for name in ("split", "run"))
    assert found == pytest.approx(expected, rel=1e-4)
